"""A peft adapter's folder: its config, and where its base model is."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from qconvert.checkpoint import folder
from qconvert.checkpoint.hub_cache import origin
from qconvert.checkpoint.manifest import ADAPTER_KEY
from qconvert.checkpoint.source import PathLike, local_path, locate, open_checkpoint
from qconvert.containers.files import read_json
from qconvert.containers.safetensors import Header
from qconvert.errors import QConvertError
from qconvert.fields import validate
from qconvert.targets.adapter import CONFIG, WEIGHTS

_WEIGHT_FILES = WEIGHTS, "adapter_model.bin"
_UNMERGEABLE = {
    "alora_invocation_tokens": "Activated LoRA (aLoRA)",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "use_bdlora": "block-diagonal LoRA (BD-LoRA)",
    "use_qalora": "QA-LoRA",
}
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_MERGE_IN_PEFT = "If peft can merge it, save the result of merge_and_unload() and give that folder."


class AdapterConfig(Struct):
    """The keys of adapter_config.json that qconvert uses, with peft's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    peft_version: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False
    fan_in_fan_out: bool | None = False
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool | None = False


def adapter_folder(path: Path) -> Path | None:
    """The adapter that a folder or file is, or None. A folder that also has a model's own weights is that model."""
    if not path.is_dir():
        return path.parent if path.name in (*_WEIGHT_FILES, CONFIG) and (path.parent / CONFIG).is_file() else None
    if not (path / CONFIG).is_file():
        return None
    weights = folder.entry_candidates([entry.name for entry in path.iterdir()])
    return path if all(name in _WEIGHT_FILES or name.endswith("adapters.safetensors") for name in weights) else None


def needs_peft(model: Path) -> bool:
    """Whether a model's folder has an adapter with parts that transformers' own `from_pretrained` leaves out."""
    config = read_json(model / CONFIG) if (model / CONFIG).is_file() else {}
    return any(map(config.get, ("use_dora", "modules_to_save", "trainable_token_indices")))


@dataclass(frozen=True)
class Adapter:
    path: Path
    config: AdapterConfig
    weights: Header
    unmergeable: str | None
    """Why qconvert cannot merge it, as the rest of a sentence that starts with its path."""

    @property
    def recorded_base(self) -> str | None:
        """A folder in another machine's Hub cache stands for that model and commit."""
        name = self.config.base_model_name_or_path or ""
        cached = None if local_path(name).exists() else origin(Path(name.replace("\\", "/")))
        return f"{cached.repo}@{cached.commit}" if cached else name or None

    def locate_base(self, given: PathLike | None, **download_options: Any) -> Path:
        if given is not None:
            path = locate(given, **download_options)
        elif not (name := self.recorded_base):
            raise QConvertError(f"{self.path / CONFIG} does not name the adapter's base model. Give it with --base.")
        else:
            revision: dict[str, Any] = {"revision": self.config.revision} if self.config.revision else {}
            try:
                path = locate(name, **download_options | revision)
            except QConvertError as error:
                raise QConvertError(
                    f"{self.path} is an adapter, and its base model cannot be opened: {error} "
                    "Give the base model's folder or Hub id with --base."
                ) from None
        if adapter_folder(path):
            raise QConvertError(f"The base of {self.path} must be a whole model, but {path} is an adapter.")
        return path

    def scaling(self, target: str, rank: int) -> float:
        """The factor of the low-rank product for a module, or for a parameter in `target_parameters`."""
        alphas = self.config.alpha_pattern or {}
        matching = (alpha for pattern, alpha in self._alpha_patterns if pattern.match(target))
        alpha = next(matching, alphas.get(target, self.config.lora_alpha))
        return alpha / (math.sqrt(rank) if self.config.use_rslora else rank)

    @cached_property
    def _alpha_patterns(self) -> list[tuple[re.Pattern[str], float]]:
        try:
            return [(re.compile(rf"(.*\.)?({key})$"), a) for key, a in (self.config.alpha_pattern or {}).items()]
        except re.error as error:
            raise QConvertError(f"{self.path / CONFIG} has an invalid key in alpha_pattern: {error}.") from None


def open_adapter(path: Path) -> Adapter:
    """Read the config and the header of an adapter of any peft type."""
    document = read_json(path / CONFIG)
    if "peft_type" not in document:
        what = "an mlx-lm adapter. Merge it with `mlx_lm.fuse`" if "lora_parameters" in document else "not peft's"
        raise QConvertError(f"{path / CONFIG} has no peft_type: it is {what}.")
    try:
        config = validate(document, AdapterConfig, "the config")
    except ValueError as error:
        raise QConvertError(f"{path / CONFIG} is not valid: {error}.") from None
    if not (file := next((path / name for name in _WEIGHT_FILES if (path / name).is_file()), None)):
        raise QConvertError(f"{path} has an adapter's config, but not its weights ({WEIGHTS}).")
    weights = open_checkpoint(file).shards[0]
    if ADAPTER_KEY in weights.metadata:
        raise QConvertError(f"{file} is the --rank correction of a quantized model. Give that model's folder.")
    return Adapter(path, config, weights, _unmergeable(document))


def _unmergeable(document: dict[str, Any]) -> str | None:
    if (kind := document["peft_type"]) != "LORA":
        return f"is an adapter of type {kind}, and qconvert merges only LoRA. {_MERGE_IN_PEFT}"
    for key, name in _UNMERGEABLE.items():
        if document.get(key):
            return f"uses {name}, which qconvert cannot merge. {_MERGE_IN_PEFT}"
    if (init := str(document.get("init_lora_weights")).lower()).startswith(_INITS_THAT_CHANGE_THE_BASE):
        return f"was initialized with {init}, which changes the base model's weights. {_MERGE_IN_PEFT}"
    return None
