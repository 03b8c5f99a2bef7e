"""Which of a model folder's files are its weights, and which travel with them."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from qconvert.checkpoint.files import contained, json_bytes, read_json
from qconvert.checkpoint.header import Spec
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, MANIFEST_SUFFIX, written_by_us
from qconvert.errors import QConvertError

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
USUAL_ENTRIES = tuple(
    stem + suffix for stem in ("model", "diffusion_pytorch_model") for suffix in (INDEX_SUFFIX, SUFFIX)
)
_WHOLE_MODELS = (".ckpt", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite")
_TENSOR_FILES = (SUFFIX, ".bin", ".pt", ".pth")
_MAIN_WEIGHTS = re.compile(
    r"(?<!adapter_)model|weights|consolidated|checkpoint|\d-of-\d|optimizer|rng_state|^scheduler"
)
_OTHER_COPIES = re.compile(r"(onnx|openvino|coreml|original|metal|checkpoint-\d+)/")


def entry_file(names: Collection[str], where: object) -> str:
    """The index, or the one weights file, that says what the checkpoint is."""
    top = sorted(name for name in names if "/" not in name)
    if usual := [name for name in USUAL_ENTRIES if name in top]:
        return usual[0]
    found = [name for name in top if name.endswith(INDEX_SUFFIX)] or [name for name in top if name.endswith(SUFFIX)]
    if len(found) == 1:
        return found[0]
    if found:
        raise QConvertError(f"{where} holds {', '.join(found[:4])}, and no index joins them. Give one of the files.")
    if parts := sorted({name.partition("/")[0] for name in names if name.endswith(SUFFIX)}):
        raise QConvertError(f"{where} has no weights of its own. Give one of its folders: {', '.join(parts[:6])}.")
    other = next((name for name in top if name.endswith(_TENSOR_FILES + _WHOLE_MODELS)), None)
    raise QConvertError(f"{where} holds no .safetensors file" + (f", only {other}." if other else "."))


def weight_map(index: Path) -> dict[str, str]:
    """For each tensor, the shard that an index puts it in."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(name, str) for name in shards.values()):
        raise QConvertError(f"{index} has no 'weight_map' from tensor names to files.")
    for name in set(shards.values()):
        contained(name, index)
    return shards


def index_bytes(shards: Mapping[Path, Collection[Spec]]) -> bytes:
    homes = {spec.name: file.as_posix() for file, specs in shards.items() for spec in specs}
    total = sum(spec.nbytes for specs in shards.values() for spec in specs)
    return json_bytes({"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))})


def is_old_weights(name: str, names: Collection[str]) -> bool:
    """Whether a file, unless it is the checkpoint itself, is another copy of its weights or a training leftover.

    Other tensor files, such as an extra head or the only weights of a component's folder, are part of the model.
    """
    parent, _, file = name.removesuffix(".index.json").rpartition("/")
    if _OTHER_COPIES.match(name) or file.endswith(_WHOLE_MODELS):
        return True
    if not file.endswith(_TENSOR_FILES):
        return False
    if not parent:
        return (
            bool(_MAIN_WEIGHTS.search(file))
            or file != name
            or f"{file.rpartition('.')[0]}{SUFFIX}" in set(names) - {name}
        )
    return not file.endswith(SUFFIX) and any(
        other.startswith(f"{parent}/") and other.endswith(SUFFIX) for other in names
    )


def split_others(names: Collection[str], weights: Collection[str]) -> tuple[list[str], list[str]]:
    """Of a folder's files but its `weights`: those that are carried over, and the old weights that are not."""
    others = [name for name in names if name not in weights and not re.search(r"(^|/)\.", name)]
    old = [name for name in others if is_old_weights(name, names)]
    return [name for name in others if name not in old and name != FOLDER_MANIFEST], old


def list_files(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """Relative paths of a folder's files, without hidden folders and without those that qconvert wrote."""
    names: list[str] = []
    above = (*above, folder.resolve())
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            names.append(entry.name)
            continue
        loops = any(place.is_relative_to(entry.resolve()) for place in above)
        if not (entry.name.startswith(".") or loops or any(map(written_by_us, entry.glob("*" + SUFFIX)))):
            names += [f"{entry.name}/{name}" for name in list_files(entry, above)]
    return names


def side_files(folder: Path, weights: Collection[str]) -> tuple[list[str], list[str]]:
    """`split_others` for a local folder, in which outputs of earlier runs may lie."""
    names = list_files(folder)
    others = (name for name in names if name.endswith(SUFFIX) and name not in weights)
    outputs = [name.removesuffix(SUFFIX) for name in others if written_by_us(folder / name)]
    return split_others(names, {*weights, *(stem + suffix for stem in outputs for suffix in (SUFFIX, MANIFEST_SUFFIX))})
