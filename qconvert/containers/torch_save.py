"""Files of `torch.save`, opened with `weights_only`, and described as a safetensors header would describe them.

Most tensors lie in such a file as plain rows, and are streamed from where they are. The others are unpacked into a
temporary file. This is the one module of its package that needs torch, so it is imported late.
"""

import itertools
import os
import pickle
import re
import struct
import tempfile
import warnings
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from qconvert import _os
from qconvert.containers import dtypes, limits
from qconvert.containers.safetensors import ZIP_MARK, Header, TensorLocation, file_stamp
from qconvert.errors import QConvertError, first_line

_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network", "params")
"""Where trainers put the weights, beside the optimizer's state and the like. The first that holds tensors is taken."""
_BOOKKEEPING = re.compile(
    r"argparse\.Namespace|pathlib\.[\w.]*Path|datetime\.\w+|numpy\.(dtype|ndarray|_?core\.multiarray\.\w+)"
    r"|(pytorch_lightning|lightning\.pytorch)\.callbacks\.[\w.]+"
)
"""Objects that trainers save beside the weights. Each is replaced by an inert one, and its class is never imported."""
_MOST_INERT = 32
_MOST_REPEATED_BYTES = 2**30
"""Of a tensor that `expand` made larger than its storage."""
_SCRATCH = "qconvert-unpacked-"
_RESAVE = "If you trust it, load it yourself and save its state_dict() with safetensors."


@dataclass(frozen=True)
class Unpickled(Header):
    unpacked: IO[bytes] | None = None
    """Keeps the temporary file, which goes when this does."""


class _Inert:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_pickle(file: Path) -> Unpickled:
    stamp, records = file_stamp(file), _plain_records(file)
    tensors, left_out = _weights(_load(file, "meta" if records else "cpu"), file)
    offsets = {name: _offset(tensor, records) for name, tensor in tensors.items()}
    placed, views, unpacked = {}, dict[object, int](), None
    if None in offsets.values():
        values = _weights(_load(file, "cpu", mmap=True), file)[0] if records else tensors
        unpacked = _scratch_for(file)
    for name, tensor in tensors.items():
        home, offset = file, offsets[name]
        if offset is None:
            assert unpacked
            value = values[name]
            view = value.data_ptr(), value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
            if view not in views:  # tied tensors keep one place
                views[view] = _unpack(name, value, file, unpacked)
            home, offset = Path(unpacked.name), views[view]
        placed[name] = TensorLocation(name, dtypes.from_torch(tensor.dtype), tuple(tensor.shape), home, offset)
    return Unpickled(file, placed, {}, tuple(left_out), stamp, unpacked)


def _scratch_for(file: Path) -> IO[bytes]:
    """A temporary file, locked while it is in use. Those that killed runs left behind are removed."""
    for stale in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
        with suppress(OSError):
            if stale.stat().st_size and stale.suffix != ".lock":  # an empty one may be about to be locked
                with _os.try_lock(Path(f"{stale}.lock"), if_unsupported=False) as abandoned:
                    if abandoned:
                        stale.unlink()
    scratch = tempfile.NamedTemporaryFile(prefix=_SCRATCH, suffix=f"-{file.name[-64:]}")  # noqa: SIM115
    lock = ExitStack()
    lock.enter_context(_os.try_lock(Path(f"{scratch.name}.lock")))
    weakref.finalize(scratch, lock.close)
    return scratch


def _plain_records(file: Path) -> dict[int, int]:
    """The size of each member of the archive, by where its bytes start. Nothing unless all can be read in place."""
    with file.open("rb") as stream:
        if stream.read(4) != ZIP_MARK:  # the format of before torch 1.6
            return {}
        try:
            archive = zipfile.ZipFile(stream)
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if "constants.pkl" in members:
                raise QConvertError(f"{file} is a TorchScript program, which qconvert does not run. {_RESAVE}")
            if "data.pkl" not in members:
                raise QConvertError(f"{file} is a zip archive, but not one of torch.save. Unpack it first.")
            if (size := members["data.pkl"].file_size) > limits.MAX_HEADER_BYTES:
                raise QConvertError(f"{file} has a pickle of {size:,} bytes; the limit is {limits.MAX_HEADER_BYTES:,}.")
            if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
                return {}
            if members["data.pkl"].CRC:  # torch can be told to write none
                archive.read(members["data.pkl"])  # checks it
            records = {}
            for name, member in members.items():
                archive.open(member).close()  # checks the member's own header
                stream.seek(member.header_offset + 26)  # the lengths of the name and of the padding that follow
                start = stream.seek(sum(struct.unpack("<HH", stream.read(4))), os.SEEK_CUR)
                if name == "byteorder" and stream.read(6) != b"little":
                    return {}
                records[start] = member.file_size
            following = [*sorted(member.header_offset for member in members.values())[1:], archive.start_dir]
            if any(start + records[start] > end for start, end in zip(sorted(records), following, strict=True)):
                raise ValueError("its members overlap")
        except (zipfile.BadZipFile, struct.error, ValueError, RuntimeError, EOFError, OverflowError, OSError):
            raise QConvertError(f"{file} is cut off or damaged. Download or copy it again.") from None
    return records


def _load(file: Path, device: str, mmap: bool = False, inert: tuple[str, ...] = ()) -> object:
    """`inert` names the bookkeeping classes that earlier tries have met."""
    stand_ins: list[Any] = [(_Inert, name) for name in inert]
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(stand_ins):
            return torch.load(file, map_location=device, weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            if _BOOKKEEPING.fullmatch(named[1]) and len(inert) < _MOST_INERT:
                return _load(file, device, mmap, (*inert, named[1]))
            raise QConvertError(
                f"{file} holds more than tensors: it needs {named[1]}, and code in a checkpoint never runs. {_RESAVE}"
            ) from None
        why = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise QConvertError(f"{file} is damaged, or cannot be loaded safely ({why}). {_RESAVE}") from None
    except Exception as error:  # a damaged pickle can raise anything
        if device == "meta":  # which some kinds of tensor cannot be built on
            return _load(file, "cpu", True, inert)
        raise QConvertError(f"{file} is cut off or damaged ({first_line(error)}). Download or copy it again.") from None


def _weights(saved: object, file: Path) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors of the state dict in what was saved, and the names of what else there was."""
    left_out: list[str] = []
    tensors: dict[str, Tensor] = {}
    try:
        entries = list(_entries(saved, (), itertools.count(1)))
        prefix: tuple[str, ...] = ()
        while True:
            inner = (path[len(prefix) :] for path, value in entries if isinstance(value, Tensor))
            below = {path[0] for path in inner if path[1:]}
            if (key := next((key for key in _WEIGHTS_KEYS if key in below), None)) is None:
                break
            left_out += (".".join(path[: len(prefix) + 1]) for path, _ in entries if path[len(prefix)] != key)
            prefix += (key,)
            entries = [(path, value) for path, value in entries if path[: len(prefix)] == prefix]
        for path, value in entries:
            name = ".".join(path[len(prefix) :])
            if not isinstance(value, Tensor):
                left_out.append(".".join(path))
            elif name in tensors or name == "__metadata__":
                raise ValueError(f"the name {name} is taken")
            elif not dtypes.from_torch(value.dtype) or value.layout != torch.strided or value.is_nested:
                kind = value.layout if dtypes.from_torch(value.dtype) else value.dtype
                raise ValueError(f"{name} is a tensor of {kind}, which safetensors cannot hold")
            elif value.dim() > limits.MAX_AXES:
                raise ValueError(f"{name} has more than {limits.MAX_AXES} axes, which is the limit")
            else:
                tensors[name] = value
        "".join(tensors).encode()  # lone surrogates are no text
        if not tensors or "" in tensors:
            raise ValueError("it holds no state dict, which is a dict from names to tensors")
    except ValueError as error:
        raise QConvertError(f"{file} cannot be used: {error}.") from None
    return tensors, list(dict.fromkeys(left_out))


def _entries(value: object, path: tuple[str, ...], visits: Iterator[int]) -> Iterator[tuple[tuple[str, ...], object]]:
    """What nested dicts hold, each with the keys that lead to it."""
    if not isinstance(value, Mapping):
        yield path, value
        return
    if len(path) >= limits.MAX_NESTING:
        raise ValueError(limits.TOO_DEEP)
    for key, inner in value.items():
        if next(visits) > limits.MAX_TENSORS:  # a small pickle can hold one dict any number of times
            raise ValueError(limits.TOO_MANY_TENSORS)
        yield from _entries(inner, (*path, str(key)), visits)


def _offset(tensor: Tensor, records: Mapping[int, int]) -> int | None:
    """Where in the file a tensor's rows start, if they lie there one after the other."""
    start: int | None = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if start is None or start not in records or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    within = int(tensor.storage_offset()) * tensor.itemsize
    return start + within if within + tensor.nbytes <= records[start] == tensor.untyped_storage().nbytes() else None


def _unpack(name: str, tensor: Tensor, file: Path, unpacked: IO[bytes]) -> int:
    if tensor.is_meta:
        raise QConvertError(f"{file} has no values for {name}: it was saved from the meta device.")
    if tensor.nbytes > max(_MOST_REPEATED_BYTES, tensor.untyped_storage().nbytes()):
        raise QConvertError(f"{file} cannot be used: {name} repeats a few values into {tensor.nbytes:,} bytes.")
    offset = unpacked.tell()
    rows = tensor.detach().resolve_conj().resolve_neg().contiguous()
    try:
        unpacked.write(rows.as_strided((rows.numel(),), (1,)).view(torch.uint8).numpy().data)
        unpacked.flush()
    except OSError as error:
        raise QConvertError(
            f"{file} could not be unpacked in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another folder."
        ) from None
    return offset
