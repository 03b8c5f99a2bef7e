"""Comparing what a folder holds besides its weights with the original: config, tokenizer, processor and adapter."""

import importlib.util
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from qconvert.checkpoint.folder import PIPELINE_INDEX, STANDARD_WEIGHT_FILES, list_files
from qconvert.checkpoint.pipeline import Pipeline, component_names
from qconvert.checkpoint.source import CONFIG, Checkpoint
from qconvert.containers.files import read_json
from qconvert.errors import QConvertError, transformers_errors
from qconvert.models.roles import ModelInfo
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.readers.source import model_folder
from qconvert.targets import adapter
from qconvert.verification.config_differences import (
    ABSENT,
    Difference,
    changed_settings,
    config_differences,
    setting_difference,
)
from qconvert.verification.pairing import is_head

_TOKENIZER = re.compile(r"tokenizer[^/]*|(vocab|chat_template)\.\w+|merges\.txt|[^/]*piece[^/]*\.model|tekken\.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_OTHER_SETTINGS = re.compile(r"\w+_(Pooling|Dense)/config\.json|scheduler_config\.json")
_PROBE = " Hello, World! It's 2048.\n\n\tdef f(x):  return x**2  # naïve Straße 你好 🙂"


def own_folder(checkpoint: QuantizedCheckpoint) -> Path | None:
    """The folder from which a runtime would load it. A single file has none, unless it is another tool's main file."""
    if checkpoint.path.is_dir():
        return checkpoint.path
    return checkpoint.path.parent if checkpoint.third_party and checkpoint.path.name in STANDARD_WEIGHT_FILES else None


def folder_differences(checkpoint: QuantizedCheckpoint, source: Checkpoint | None) -> Iterator[Difference]:
    """Without a `source`, only what a folder from another tool shows by itself."""
    if (path := own_folder(checkpoint)) is None:
        return
    files = list_files(path)
    if source and source.is_folder:
        has_head = any(map(is_head, checkpoint.entries))
        yield from config_differences(path, source, has_head, checkpoint.layout.name == "mlx")
        with model_folder(source) as original:
            yield from file_differences(path, original, files, list_files(original))
    elif checkpoint.third_party:
        yield from _inconsistencies(checkpoint.third_party, files)
    if not checkpoint.adapter:
        added, expected = adapter.CONFIG in files, bool(source and adapter.CONFIG in source.side_files)
        recorded = adapter.CONFIG in (checkpoint.manifest_json or {}).get("side_files", ())
        if added and not expected and not recorded:
            message = f"{path} holds a LoRA adapter, which transformers would apply and verify does not."
            yield Difference(message, matters=source is not None or not checkpoint.third_party)
        elif expected and not added:
            yield Difference("The original holds a LoRA adapter, which the output lacks.")


def pipeline_differences(path: Path, original: Pipeline) -> Iterator[Difference]:
    """The components that have no weights, such as the tokenizers and the scheduler."""
    for name in sorted({*component_names(original.path / PIPELINE_INDEX)} - {*original.models, *original.absent}):
        files = list_files(path / name) if (path / name).is_dir() else []
        yield from file_differences(path / name, original.path / name, files, list_files(original.path / name))


def _inconsistencies(model: Checkpoint, files: Collection[str]) -> Iterator[Difference]:
    info = ModelInfo(model.tensors, model.config)
    layer = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.")
    stored = max((int(match[1]) + 1 for match in map(layer.match, model.tensors) if match), default=0)
    stated, spare = info.setting("num_hidden_layers"), info.setting("num_nextn_predict_layers", "num_mtp_layers")
    if stored and isinstance(stated, int) and not stated <= stored <= stated + (spare if isinstance(spare, int) else 0):
        yield Difference(f"num_hidden_layers is {stated} in {CONFIG}, but the weights hold {stored}.")
    if info.setting("vocab_size") and not _vocabulary_files(files):
        yield Difference(f"{model.path} has no tokenizer.", matters=False)


def file_differences(
    path: Path, original: Path, files: Collection[str], originals: Collection[str]
) -> Iterator[Difference]:
    """The tokenizer, the processor, and the settings for pooling, generation and a scheduler."""

    def same(name: str) -> bool:
        return name in files and name in originals and (path / name).read_bytes() == (original / name).read_bytes()

    if _vocabulary_files(originals) and not _vocabulary_files(files):
        yield Difference(f"{path} has no tokenizer, and the original has one.")
    elif _vocabulary_files(originals) and not all(map(same, filter(_TOKENIZER.fullmatch, {*files, *originals}))):
        yield from _tokenizer_differences(path, original)
    if any(name in originals for name in _PROCESSORS) and not any(name in files for name in _PROCESSORS):
        yield Difference(f"{path} has no processor config, and the original has one.")
    for name in originals:
        needed = bool(_OTHER_SETTINGS.fullmatch(name))
        if (needed or name == "modules.json") and name not in files:  # it lists sentence-transformers' modules
            yield Difference(f"{path} has no {name}, and the original has one.")
        elif (needed or name in (*_PROCESSORS, "generation_config.json")) and name in files and not same(name):
            try:
                changed = list(changed_settings(read_json(path / name), read_json(original / name)))
            except QConvertError as error:
                yield Difference(str(error))
                continue
            for key, found, wanted in changed:
                if found is not ABSENT:
                    comparable = isinstance(found, dict) == isinstance(wanted, dict)  # a size may have been a number
                    yield setting_difference(key, name, found, wanted, comparable and name != "generation_config.json")


def _vocabulary_files(files: Collection[str]) -> list[str]:
    return [name for name in files if _TOKENIZER.fullmatch(name) and name not in _TOKENIZER_SETTINGS]


def _tokenizer_differences(path: Path, original: Path) -> Iterator[Difference]:
    if not importlib.util.find_spec("transformers"):
        yield Difference("The tokenizer's files differ from the original's. Comparing them needs transformers.", False)
        return
    import transformers

    def read(folder: Path) -> tuple[dict[str, int], list[int], object]:
        with transformers_errors(f"transformers cannot open the tokenizer of {folder}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return tokenizer.get_vocab(), tokenizer(_PROBE).input_ids, tokenizer.chat_template

    wanted = None
    try:
        wanted = read(original)
        vocabulary, ids, template = read(path)
    except QConvertError as error:
        yield Difference(str(error), matters=wanted is not None)
        return
    if changed := [token for token, index in wanted[0].items() if vocabulary.get(token) != index]:
        yield Difference(f"The tokenizer lacks the token {min(changed)!r}, or gives it another id than the original's.")
    elif ids != wanted[1]:
        yield Difference("The tokenizer turns a text into other tokens than the original's does.")
    if template != wanted[2]:
        yield Difference("The chat template differs from the original's.", matters=False)
