"""Which of a model folder's files are its weights, and which travel with them. Works on names alone."""

from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from qconvert.checkpoint.files import contained, json_bytes, read_json
from qconvert.checkpoint.header import Spec
from qconvert.errors import QConvertError

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_TORCH_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt")
_WEIGHTS = (SUFFIX, *_TORCH_WEIGHTS, ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite")
_OTHER_COPIES = ("onnx", "openvino", "coreml", "original", "metal")


def entry_file(names: Collection[str], where: object) -> str:
    """The index, or the one weights file, that says what the checkpoint is."""
    top = sorted(name for name in names if "/" not in name)
    for stem in _USUAL_STEMS:
        for name in (stem + INDEX_SUFFIX, stem + SUFFIX):
            if name in top:
                return name
    found = [name for name in top if name.endswith(INDEX_SUFFIX)] or [name for name in top if name.endswith(SUFFIX)]
    if len(found) == 1:
        return found[0]
    if found:
        raise QConvertError(f"{where} holds {', '.join(found[:4])}, and no index joins them. Give one of the files.")
    if parts := sorted({name.partition("/")[0] for name in names if name.endswith(SUFFIX)}):
        raise QConvertError(f"{where} has no weights of its own. Give one of its folders: {', '.join(parts[:6])}.")
    other = next((name for name in top if name.endswith(_WEIGHTS)), None)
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


def is_side_file(name: str) -> bool:
    """Whether a file is carried over: all but old weights, their indexes, and training leftovers.

    Safetensors in a subfolder belong to another component of the model, and are carried too.
    """
    path = PurePosixPath(name)
    if any(part.startswith(".") for part in path.parts):
        return False
    if len(path.parts) > 1:
        if path.parts[0] in _OTHER_COPIES or path.parts[0].startswith("checkpoint-"):
            return False
        if name.endswith((SUFFIX, INDEX_SUFFIX)):
            return True
    return not name.removesuffix(".index.json").endswith(_WEIGHTS) and ".index." not in path.name


def list_files(folder: Path, skip_marker: str) -> list[str]:
    """Relative paths of a folder's files, leaving out hidden folders and those that hold `skip_marker`."""
    names: list[str] = []
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            names.append(entry.name)
        elif not (entry.name.startswith(".") or entry.is_symlink() or (entry / skip_marker).exists()):
            names += [f"{entry.name}/{name}" for name in list_files(entry, skip_marker)]
    return names
