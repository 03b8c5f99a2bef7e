"""Which of a model folder's files are its weights, and which travel with them."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from qconvert.checkpoint.manifest import FOLDER_MANIFEST, MANIFEST_SUFFIX, written_by_qconvert
from qconvert.containers.files import contained, json_bytes, read_json
from qconvert.containers.limits import MAX_TENSORS, TOO_MANY_TENSORS
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.formatting import short_list

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
USUAL_ENTRIES = tuple(
    stem + suffix for stem in ("model", "diffusion_pytorch_model") for suffix in (INDEX_SUFFIX, SUFFIX)
)
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
USUAL_PICKLES = tuple(
    stem + suffix for stem in ("pytorch_model", "diffusion_pytorch_model") for suffix in (".bin.index.json", ".bin")
)
PIPELINE_INDEX = "model_index.json"
_INDEX = re.compile(r"(.+\.(?:safetensors|bin|pt|pth|ckpt))\.index(\.\w+)?\.json")
"""Also that of a variant, as in `model.safetensors.index.fp16.json`."""
_SHARD = re.compile(r"(.+)-\d+-of-0*([2-9]|[1-9]\d+)(\..+)")
_WHOLE_MODELS = (".ckpt", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite")
_TENSOR_FILES = (SUFFIX, ".bin", ".pt", ".pth")
_WORDS_FOR_THE_WHOLE = re.compile(
    r"model|weights|consolidated|checkpoint|ckpt|state|dict|pytorch|torch|diffusion|tf|flax|rust|openvino|quantized"
    r"|[bf]?f|fp|float|bfloat|q?u?int|half|full|non|ema|pruned|best|final|last|latest|old|orig(inal)?|backup|copy"
    r"|epoch|step|iter|v"
)
_TRAINING_STATE = re.compile(r"optimizer|rng_state|^scheduler")
_NO_WEIGHTS = re.compile(rf"{_TRAINING_STATE.pattern}|^(training_args|scaler|tokenizer|openvino_\w+)\.")
_OTHER_COPIES = re.compile(r"(onnx|openvino|coreml|original|metal|checkpoint-\d+)/")


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def shard_count(name: str) -> int:
    """Of how many shards a weights file is one, by its name."""
    return int(match[2]) if (match := _SHARD.fullmatch(name)) else 1


def _names_the_whole(file: str) -> bool:
    """Whether a tensor file's name says that it is the model, or a shard. Any other word may name a part of it."""
    words = re.findall("[a-z]+", file.rpartition(".")[0].lower())
    whole = all(map(_WORDS_FOR_THE_WHOLE.fullmatch, words)) and re.search("model|weights|consolidated|checkpoint", file)
    return bool(whole or re.search(r"\d-of-\d", file))


def _indexed(name: str) -> str:
    """The weights file that an index stands in for; any other name as it is."""
    return match[1] if (match := _INDEX.fullmatch(name)) else name


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def holds_tensors(name: str) -> bool:
    return name.endswith((SUFFIX, *PICKLE_SUFFIXES))


def as_safetensors(name: str) -> str:
    """What a weights file or an index is called in an output: the name that libraries look for."""
    file = _indexed(name)
    if not file.endswith(PICKLE_SUFFIXES):
        return name
    return re.sub(r"(^|/)pytorch_model", r"\1model", file.rpartition(".")[0]) + SUFFIX + name.removeprefix(file)


def entry_candidates(names: Collection[str]) -> list[str]:
    """The files that could each be the checkpoint. Safetensors go before pickles, and an index before its shards."""
    top = sorted(name for name in names if "/" not in name and not name.startswith("."))
    safe = [name for name in top if _indexed(name).endswith(SUFFIX)]
    pickles = [name for name in top if _indexed(name).endswith(PICKLE_SUFFIXES) and not _NO_WEIGHTS.search(name)]
    usual = USUAL_ENTRIES + (() if any(map(_names_the_whole, safe)) else USUAL_PICKLES)
    found = safe or pickles
    return [name for name in usual if name in top][:1] or list(filter(is_index, found)) or found


def entry_file(names: Collection[str], where: object) -> str:
    """The index, or the one weights file, that says what the checkpoint is."""
    if PIPELINE_INDEX in names:
        parts = sorted({name.partition("/")[0] for name in names if name.endswith("/config.json")})
        raise QConvertError(f"{where} is a pipeline of several models. Give one of its folders: {', '.join(parts)}.")
    found = entry_candidates(names)
    if found and all(map(_SHARD.fullmatch, found)):
        index = _SHARD.sub(r"\1\3.index.json", found[0])
        raise QConvertError(
            f"{where} has {len(found)} of {shard_count(found[0])} shards, and no index joins them: {index} is missing. "
            "Download or copy the model again, or give one of the files."
        )
    if len(found) == 1:
        return found[0]
    if found:
        raise QConvertError(f"{where} holds {', '.join(found[:4])}, and no index joins them. Give one of the files.")
    if parts := sorted({name.partition("/")[0] for name in names if "/" in name and name.endswith(_TENSOR_FILES)}):
        raise QConvertError(f"{where} has no weights of its own. Give one of its folders: {', '.join(parts[:6])}.")
    other = next((name for name in names if name.endswith(_WHOLE_MODELS)), None)
    only = f", only {other}. Use the model's original checkpoint" if other else ""
    raise QConvertError(f"{where} holds no weights in safetensors or from torch.save{only}.")


def weight_map(index: Path) -> dict[str, str]:
    """For each tensor, the shard that an index puts it in."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(name, str) for name in shards.values()):
        raise QConvertError(f"{index} has no 'weight_map' from tensor names to files.")
    if len(shards) > MAX_TENSORS:
        raise QConvertError(f"{index} cannot be used: {TOO_MANY_TENSORS}.")
    for name in set(shards.values()):
        contained(name, index)
    return shards


def index_bytes(shards: Mapping[Path, Collection[TensorSpec]]) -> bytes:
    homes = {spec.name: file.as_posix() for file, specs in shards.items() for spec in specs}
    total = sum(spec.nbytes for specs in shards.values() for spec in specs)
    return json_bytes({"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))})


def is_old_weights(name: str, names: Collection[str]) -> bool:
    """Whether a file, unless it is the checkpoint itself, is another copy of its weights or a training leftover.

    Other tensor files, such as an extra head or the only weights of a component's folder, are part of the model.
    """
    parent, _, file = _indexed(name).rpartition("/")
    if _OTHER_COPIES.match(name) or file.endswith(_WHOLE_MODELS):
        return True
    if not file.endswith(_TENSOR_FILES):
        return False
    if not parent:
        return (
            _names_the_whole(file)
            or bool(_TRAINING_STATE.search(file))
            or file != name
            or (not file.endswith(SUFFIX) and f"{file.rpartition('.')[0]}{SUFFIX}" in names)
        )
    return not file.endswith(SUFFIX) and any(
        other.startswith(f"{parent}/") and other.endswith(SUFFIX) for other in names
    )


def split_others(names: Collection[str], weights: Collection[str]) -> tuple[list[str], list[str]]:
    """Of a folder's files but its `weights`: those that are carried over, and the old weights that are not."""
    weights = set(weights)
    others = [name for name in names if name not in weights and not is_hidden(name)]
    old = [name for name in others if is_old_weights(name, names)]
    return [name for name in others if name not in old and name != FOLDER_MANIFEST], old


def left_behind(old: Sequence[str]) -> list[str]:
    return [f"Not carried over, as other copies of the weights: {short_list(old, 5)}."] if old else []


def list_files(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """Relative paths of a folder's files, without hidden folders and without those that qconvert wrote."""
    names: list[str] = []
    above = (*above, folder.resolve())
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            if entry.is_file() or not entry.exists():  # no pipe or socket; a broken link is a file that is missing
                names.append(entry.name)
            continue
        loops = any(place.is_relative_to(entry.resolve()) for place in above)
        if not (entry.name.startswith(".") or loops or any(map(written_by_qconvert, entry.glob("*" + SUFFIX)))):
            names += [f"{entry.name}/{name}" for name in list_files(entry, above)]
    return names


def side_files(folder: Path, weights: Collection[str]) -> tuple[list[str], list[str]]:
    """`split_others` for a local folder, in which outputs of earlier runs may lie."""
    names = list_files(folder)
    others = (name for name in names if name.endswith(SUFFIX) and name not in weights)
    outputs = [name.removesuffix(SUFFIX) for name in others if written_by_qconvert(folder / name)]
    return split_others(names, {*weights, *(stem + suffix for stem in outputs for suffix in (SUFFIX, MANIFEST_SUFFIX))})
