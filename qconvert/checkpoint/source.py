"""Opening a source checkpoint from a file, a folder or a Hub id. Only headers are read."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from qconvert.checkpoint import folder, hub
from qconvert.checkpoint.hub_cache import origin
from qconvert.containers.files import is_lfs_pointer, read_json
from qconvert.containers.gguf import GgufFile
from qconvert.containers.limits import MAX_TENSORS, TOO_MANY_TENSORS
from qconvert.containers.safetensors import Header, TensorLocation, is_pickle, read_header
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.formatting import short_list

PathLike = str | os.PathLike[str]
CONFIG = "config.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    name: str
    """The base of the default output name."""
    shards: tuple[Header, ...]
    config: Json | None
    is_folder: bool = False
    index: str | None = None
    """The name of the index file in the output, if the checkpoint is sharded."""
    side_files: tuple[str, ...] = ()
    redundant_weights: tuple[str, ...] = ()
    runtime_scales: Mapping[str, TensorLocation] = field(default_factory=dict)
    """A quantized checkpoint's scales for activations and the KV cache. They are not among the model's `tensors`."""
    has_fp8_kv_cache: bool = True
    """Whether its KV-cache scales, if it has any, are those of a symmetric FP8 cache."""
    gguf: GgufFile | None = None
    """The header of a GGUF source, whose `tensors` have transformers' names."""

    @property
    def is_whole(self) -> bool:
        """Whether it is known to hold the whole model. A single safetensors file may be one shard."""
        return self.is_folder or self.gguf is not None

    @cached_property
    def tensors(self) -> dict[str, TensorLocation]:
        return {name: tensor for shard in self.shards for name, tensor in shard.tensors.items()}

    def shard_names(self) -> tuple[str, ...]:
        """The shards' relative paths in an output folder. Empty for a single file."""
        files = (shard.file.relative_to(self.path).as_posix() for shard in self.shards if self.is_folder)
        return tuple(map(folder.as_safetensors, files))

    @property
    def files(self) -> set[Path]:
        """The files that its tensors are read from."""
        return {tensor.file for shard in self.shards for tensor in shard.tensors.values()}

    @property
    def side_paths(self) -> list[Path]:
        """The other files that a command reads: the config, the index and the side files."""
        if not self.is_folder:
            return [self.path.parent / CONFIG]
        return [*(self.path / name for name in self.side_files), *self.path.glob("*.index*.json")]

    @property
    def notes(self) -> list[str]:
        notes = pointer_warnings(self.path, self.side_files)
        if not self.is_whole and (count := folder.shard_count(self.path.name)) > 1:
            notes.append(f"{self.path.name} is one shard of {count}. For the whole model, give its folder.")
        if self.index and (single := self.index.removesuffix(".index.json")) in self.redundant_weights:
            notes.append(
                f"WARNING: qconvert read the shards in the index, but transformers would load {single} instead."
            )
        if names := list(dict.fromkeys(name for shard in self.shards for name in shard.left_out)):
            notes.append(f"Skipped entries that are not part of the state dict: {short_list(names, 8)}.")
        return notes


def pointer_warnings(root: Path, side_files: Iterable[str]) -> list[str]:
    """Warn of side files that are Git LFS pointers. This is not an error, since they may be only pictures."""
    pointers = [name for name in side_files if (root / name).is_file() and is_lfs_pointer(root / name)]
    warning = f"WARNING: these files are Git LFS pointers: {short_list(pointers, 5)}. Fetch them with `git lfs pull`."
    return [warning] if pointers else []


def local_path(where: PathLike) -> Path:
    return Path(os.path.expanduser(where))  # noqa: PTH111 (Path's own method raises for an unknown user)


def locate(where: PathLike, subfolder: PathLike = "", **download_options: object) -> Path:
    """The local path of a file, a folder, or a Hub id or URL, which is downloaded with `hub.DOWNLOAD_OPTIONS`."""
    text = os.fspath(where)
    path = local_path(text)
    if text and path.exists():
        return path / subfolder
    if hub.looks_like_id(text) or hub.looks_like_url(text):
        return hub.fetch(text, PurePosixPath(Path(subfolder).as_posix()), download_options)
    raise QConvertError(f"'{text}' does not exist.")


def open_checkpoint(where: PathLike) -> Checkpoint:
    path = locate(where)
    if not path.is_dir():
        return Checkpoint(path, path.stem, (_read_weights(path),), read_config(path.parent))

    entry = folder.entry_file(folder.list_files(path), path)
    index = folder.as_safetensors(entry) if folder.is_index(entry) else None
    shards = _indexed_shards(path / entry) if index else (_read_weights(path / entry),)
    side, old = folder.side_files(path, [entry, *(shard.file.relative_to(path).as_posix() for shard in shards)])
    return Checkpoint(path, folder_name(path), shards, read_config(path), True, index, tuple(side), tuple(old))


def _read_weights(file: Path) -> Header:
    if not is_pickle(file):
        return read_header(file)
    from qconvert.containers.torch_save import read_pickle

    return read_pickle(file)


def read_config(root: Path) -> Json | None:
    return read_json(root / CONFIG) if (root / CONFIG).is_file() else None


def folder_name(path: Path) -> str:
    whole = Path(os.path.normpath(path.absolute()))
    if (cached := origin(whole)) and cached.snapshot == whole:
        return cached.repo.rpartition("/")[2]
    return whole.name or "model"


def _indexed_shards(index: Path) -> tuple[Header, ...]:
    """Read the shards in an index. The index decides between duplicates, and tensors that it omits are included."""
    shard_of = folder.weight_map(index)
    files = sorted(set(shard_of.values()))
    if missing := [name for name in files if not (index.parent / name).is_file()]:
        raise QConvertError(f"{index} names shards that are missing: {', '.join(missing)}.")
    if len({PurePosixPath(folder.as_safetensors(name)) for name in files}) < len(files):
        raise QConvertError(f"{index} has two different names for one shard.")
    headers, count = {}, 0
    for name in files:
        headers[name] = _read_weights(index.parent / name)
        if (count := count + len(headers[name].tensors)) > MAX_TENSORS:
            raise QConvertError(f"{index.parent} cannot be used: {TOO_MANY_TENSORS}.")
    for tensor, file in shard_of.items():
        if tensor not in headers[file].tensors:
            raise QConvertError(f"{index} puts {tensor} in {file}, which does not hold it.")
    return tuple(
        replace(header, tensors={n: t for n, t in header.tensors.items() if shard_of.setdefault(n, file) == file})
        for file, header in headers.items()
    )
