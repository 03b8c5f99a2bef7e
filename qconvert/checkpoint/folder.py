"""Classifying a model folder's files as weights, side files to copy, or redundant copies of the weights."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from qconvert.checkpoint.manifest import FOLDER_MANIFEST, GGUF_SUFFIX, MANIFEST_SUFFIX, written_by_qconvert
from qconvert.containers.files import json_bytes, read_json, safe_relative_path
from qconvert.containers.limits import MAX_TENSORS, TOO_MANY_TENSORS
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.formatting import short_list

CARD = "README.md"
"""The model card. People edit it before they upload a model, so its checksum is never checked."""
SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
STANDARD_WEIGHT_FILES = tuple(
    stem + suffix for stem in ("model", "diffusion_pytorch_model") for suffix in (INDEX_SUFFIX, SUFFIX)
)
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
STANDARD_PICKLE_FILES = tuple(
    stem + suffix for stem in ("pytorch_model", "diffusion_pytorch_model") for suffix in (".bin.index.json", ".bin")
)
PIPELINE_INDEX = "model_index.json"
_INDEX = re.compile(r"(.+\.(?:safetensors|bin|pt|pth|ckpt))\.index(\.\w+)?\.json")
"""Also matches the index of a variant, such as `model.safetensors.index.fp16.json`."""
_SHARD = re.compile(r"(.+)-\d+-of-0*([2-9]|[1-9]\d+)(\..+)")
_OTHER_MODEL_SUFFIXES = (
    ".ckpt", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".tflite", GGUF_SUFFIX, GGUF_SUFFIX + MANIFEST_SUFFIX,
)  # fmt: skip
_TENSOR_SUFFIXES = (SUFFIX, ".bin", ".pt", ".pth")
_GENERIC_MODEL_WORDS = re.compile(
    r"model|weights|consolidated|checkpoint|ckpt|state|dict|pytorch|torch|diffusion|tf|flax|rust|openvino|quantized"
    r"|[bf]?f|fp|float|bfloat|q?u?int|half|full|non|ema|pruned|best|final|last|latest|old|orig(inal)?|backup|copy"
    r"|epoch|step|iter|v"
)
_TRAINING_STATE = re.compile(r"optimizer|rng_state|^scheduler")
_NOT_WEIGHTS = re.compile(rf"{_TRAINING_STATE.pattern}|^(training_args|scaler|tokenizer|openvino_\w+)\.")
_REDUNDANT_FOLDERS = re.compile(r"(onnx|openvino|coreml|original|metal|checkpoint-\d+)/")


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def shard_count(name: str) -> int:
    """The total number of shards, from a name such as `model-00001-of-00003.safetensors`."""
    return int(match[2]) if (match := _SHARD.fullmatch(name)) else 1


def _is_whole_model_name(file: str) -> bool:
    """Whether a name suggests the whole model or a shard. An unknown word may mean a part, such as an extra head."""
    words = re.findall("[a-z]+", file.rpartition(".")[0].lower())
    whole = all(map(_GENERIC_MODEL_WORDS.fullmatch, words)) and re.search("model|weights|consolidated|checkpoint", file)
    return bool(whole or re.search(r"\d-of-\d", file))


def _strip_index_suffix(name: str) -> str:
    """For an index, the name without `.index.json`. Any other name is returned unchanged."""
    return match[1] if (match := _INDEX.fullmatch(name)) else name


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def holds_tensors(name: str) -> bool:
    return name.endswith((SUFFIX, *PICKLE_SUFFIXES))


def as_safetensors(name: str) -> str:
    """The name of a weights file or an index in the output, which is the name that loaders look for."""
    file = _strip_index_suffix(name)
    if not file.endswith(PICKLE_SUFFIXES):
        return name
    return re.sub(r"(^|/)pytorch_model", r"\1model", file.rpartition(".")[0]) + SUFFIX + name.removeprefix(file)


def entry_candidates(names: Collection[str]) -> list[str]:
    """The candidates for `entry_file`. Safetensors are preferred to pickles, and an index to its shards."""
    top = sorted(name for name in names if "/" not in name and not name.startswith("."))
    safe = [name for name in top if _strip_index_suffix(name).endswith(SUFFIX)]
    pickles = [
        name for name in top if _strip_index_suffix(name).endswith(PICKLE_SUFFIXES) and not _NOT_WEIGHTS.search(name)
    ]
    standard = STANDARD_WEIGHT_FILES + (() if any(map(_is_whole_model_name, safe)) else STANDARD_PICKLE_FILES)
    found = safe or pickles
    return [name for name in standard if name in top][:1] or list(filter(is_index, found)) or found


def entry_file(names: Collection[str], where: object) -> str:
    """The file to open first: the index, or the only weights file."""
    if PIPELINE_INDEX in names:
        parts = sorted({name.partition("/")[0] for name in names if name.endswith("/config.json")})
        raise QConvertError(f"{where} is a pipeline of several models. Give one of its folders: {', '.join(parts)}.")
    found = entry_candidates(names)
    if found and all(map(_SHARD.fullmatch, found)):
        index = _SHARD.sub(r"\1\3.index.json", found[0])
        raise QConvertError(
            f"{where} has {len(found)} of {shard_count(found[0])} shards, but their index {index} is missing. "
            "Download or copy the model again, or give one of the files."
        )
    if len(found) == 1:
        return found[0]
    if found:
        raise QConvertError(f"{where} holds {', '.join(found[:4])}, but no index for them. Give one of the files.")
    if parts := sorted({name.partition("/")[0] for name in names if "/" in name and name.endswith(_TENSOR_SUFFIXES)}):
        raise QConvertError(f"{where} has no weights of its own. Give one of its folders: {', '.join(parts[:6])}.")
    other = next((name for name in names if name.endswith(_OTHER_MODEL_SUFFIXES)), None)
    if other and other.endswith(GGUF_SUFFIX):
        raise QConvertError(f"{where} holds only GGUF files, such as {other}. Give the path of one of them.")
    only = f", only {other}. Use the model's original checkpoint" if other else ""
    raise QConvertError(f"{where} holds no weights in safetensors or from torch.save{only}.")


def weight_map(index: Path) -> dict[str, str]:
    """Read an index, which maps each tensor name to its shard."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(name, str) for name in shards.values()):
        raise QConvertError(f"{index} has no 'weight_map' from tensor names to files.")
    if len(shards) > MAX_TENSORS:
        raise QConvertError(f"{index} cannot be used: {TOO_MANY_TENSORS}.")
    for name in set(shards.values()):
        safe_relative_path(name, index)
    return shards


def index_bytes(shards: Mapping[Path, Collection[TensorSpec]]) -> bytes:
    shard_of = {spec.name: file.as_posix() for file, specs in shards.items() for spec in specs}
    total = sum(spec.nbytes for specs in shards.values() for spec in specs)
    return json_bytes({"metadata": {"total_size": total}, "weight_map": dict(sorted(shard_of.items()))})


def is_redundant_weights(name: str, names: Collection[str]) -> bool:
    """Whether a file other than the checkpoint itself is another copy of its weights, or training state.

    Other tensor files, such as an extra head or the only weights in a component's folder, are part of the model.
    """
    parent, _, file = _strip_index_suffix(name).rpartition("/")
    if _REDUNDANT_FOLDERS.match(name) or file.endswith(_OTHER_MODEL_SUFFIXES):
        return True
    if not file.endswith(_TENSOR_SUFFIXES):
        return False
    if not parent:
        return (
            _is_whole_model_name(file)
            or bool(_TRAINING_STATE.search(file))
            or file != name
            or (not file.endswith(SUFFIX) and f"{file.rpartition('.')[0]}{SUFFIX}" in names)
        )
    return not file.endswith(SUFFIX) and any(
        other.startswith(f"{parent}/") and other.endswith(SUFFIX) for other in names
    )


def split_others(names: Collection[str], weights: Collection[str]) -> tuple[list[str], list[str]]:
    """Split the files other than `weights` into side files to copy, and redundant weights to skip."""
    weights = set(weights)
    others = [name for name in names if name not in weights and not is_hidden(name)]
    redundant = [name for name in others if is_redundant_weights(name, names)]
    return [name for name in others if name not in redundant and name != FOLDER_MANIFEST], redundant


def skipped_weights_notes(redundant: Sequence[str]) -> list[str]:
    return [f"Skipped other copies of the weights: {short_list(redundant, 5)}."] if redundant else []


def list_files(folder: Path, ancestors: tuple[Path, ...] = ()) -> list[str]:
    """Relative paths of a folder's files, without hidden folders and without those that qconvert wrote."""
    names: list[str] = []
    ancestors = (*ancestors, folder.resolve())
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            if entry.is_file() or not entry.exists():  # skips pipes and sockets, but lists a broken link
                names.append(entry.name)
            continue
        loops = any(directory.is_relative_to(entry.resolve()) for directory in ancestors)
        if not (entry.name.startswith(".") or loops or any(map(written_by_qconvert, entry.glob("*" + SUFFIX)))):
            names += [f"{entry.name}/{name}" for name in list_files(entry, ancestors)]
    return names


def side_files(folder: Path, weights: Collection[str]) -> tuple[list[str], list[str]]:
    """`split_others` for a local folder, ignoring any outputs of earlier runs in it."""
    names = list_files(folder)
    others = (name for name in names if name.endswith(SUFFIX) and name not in weights)
    outputs = [name.removesuffix(SUFFIX) for name in others if written_by_qconvert(folder / name)]
    return split_others(names, {*weights, *(stem + suffix for stem in outputs for suffix in (SUFFIX, MANIFEST_SUFFIX))})
