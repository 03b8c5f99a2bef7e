"""Comparing a config with the original's as their library reads them, since tools save it in their own spelling."""

import copy
import importlib.util
import inspect
import re
import reprlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from qconvert.checkpoint.source import CONFIG, Checkpoint, read_config
from qconvert.errors import QConvertError, transformers_errors
from qconvert.fields import Json
from qconvert.readers.detection import unquantized
from qconvert.reports.report import Problem
from qconvert.verification.pairing import is_head

_NO_EFFECT = re.compile(
    r"^_(?!class_name)|dtype$|dropout|pdrop$|layerdrop$|^initializer_|_aux_loss_coef$|processor_(class|type)$"
    r"|^output_(attentions|hidden_states|router_logits|past)$"
    r"|^(transformers_version|use_cache|auto_map|gradient_checkpointing|return_dict|pretraining_tp|label2id)$"
)
_SMALL_EFFECT = re.compile(r"^(architectures|max_position_embeddings|n_ctx|(bos|eos|pad)_token_id)$")
"""These limit the length of a text, or matter only to generation, so a difference is a warning."""
ABSENT: Any = object()


class Difference(NamedTuple):
    message: str
    matters: bool = True
    """Whether it changes the model's output, and so fails the verification."""


def problems_and_notes(differences: Collection[tuple[str, bool]]) -> tuple[list[Problem], list[str]]:
    problems = [Problem("config", message) for message, matters in differences if matters]
    return problems, [f"WARNING: {message}" for message, matters in differences if not matters]


def config_differences(
    path: Path, source: Checkpoint, has_head: bool = False, text_only: bool = False
) -> Iterator[Difference]:
    if source.config is None:
        return
    try:
        config = read_config(path)
    except QConvertError as error:
        yield Difference(str(error))
        return
    if config is None:
        yield Difference(f"{path} has no {CONFIG}, and the original has one.")
        return
    have, want = unquantized(config), unquantized(source.config)
    if text_only:  # mlx-lm drops the vision tower
        have, want = ({key: value for key, value in c.items() if key != "vision_config"} for c in (have, want))
    if any(changed_settings(have, want)) or any(changed_settings(want, have)):
        with suppress(QConvertError):  # otherwise they are compared as they are written
            have, want = _with_defaults(have), _with_defaults(want)
    for key, found, wanted in changed_settings(have, want):
        name = key.rpartition(".")[2]
        # A stored head works untied, and a model whose original has none works tied.
        if name == "tie_word_embeddings" and (not any(map(is_head, source.tensors)) if found else has_head):
            continue
        matters = found is not ABSENT and not (key.startswith("id2label") or _SMALL_EFFECT.match(name))
        yield setting_difference(key, CONFIG, found, wanted, matters)


def _with_defaults(config: Json) -> Json:
    """The config as its library reads it, with defaults and under today's keys."""
    if "_class_name" in config and importlib.util.find_spec("diffusers"):
        import diffusers

        parameters = inspect.signature(getattr(diffusers, str(config["_class_name"]), object).__init__).parameters
        return {name: p.default for name, p in parameters.items() if p.default is not p.empty} | config
    if "model_type" in config and importlib.util.find_spec("transformers"):
        import transformers

        with transformers_errors("The config is invalid"):
            return dict(transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_dict())
    return config


def changed_settings(have: Json, want: Json, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The settings of `want` that `have` lacks or changes. A key that only `have` has is taken as a tool's own."""
    for key, wanted in want.items():
        found = have.get(key, ABSENT)
        if _NO_EFFECT.search(str(key)) or (found is ABSENT and wanted is None):
            continue
        if isinstance(found, dict) and isinstance(wanted, dict):
            yield from changed_settings(found, wanted, f"{prefix}{key}.")
        elif _as_json(found) != _as_json(wanted):
            yield f"{prefix}{key}", found, wanted


def _as_json(value: object) -> object:
    return [*map(_as_json, value)] if isinstance(value, list | tuple) else value


def setting_difference(key: str, file: str, found: object, wanted: object, matters: bool) -> Difference:
    have, want = ("not set" if value in (None, ABSENT) else reprlib.repr(value) for value in (found, wanted))
    return Difference(f"{key} is {have} in {file}, but {want} in the original.", matters)
