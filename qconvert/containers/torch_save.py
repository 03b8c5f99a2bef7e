"""Reading `torch.save` files with `weights_only`, and describing them as a safetensors header would.

Most tensors are contiguous and uncompressed, and are streamed directly from the file. The others are unpacked into a
temporary file. A tensor that is a whole zip member has its CRC checked as it is streamed, and other members are checked
when the file is opened. This module imports torch, so it is imported only when needed.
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
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from qconvert import _os
from qconvert.containers import dtypes, limits
from qconvert.containers.files import CHUNK_BYTES, failed_crc
from qconvert.containers.safetensors import ZIP_MAGIC, Header, TensorLocation, ZipMember, file_stamp
from qconvert.errors import QConvertError, first_line

_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network", "params")
"""The keys under which training checkpoints store the weights. The first that holds tensors is used."""
_TRAINER_CLASSES = re.compile(
    r"argparse\.Namespace|pathlib\.[\w.]*Path|datetime\.\w+|numpy\.(dtype|ndarray|_?core\.multiarray\.\w+)"
    r"|(pytorch_lightning|lightning\.pytorch)\.callbacks\.[\w.]+"
)
"""Classes of objects that trainers save with the weights. Each is replaced by a stub, and is never imported."""
_MAX_STUBS = 32
_MAX_EXPANDED_BYTES = 2**30
"""The size limit for a tensor that `expand` made larger than its storage."""
_TEMP_PREFIX = "qconvert-unpacked-"
_RESAVE_ADVICE = "If you trust it, load it yourself and save its state_dict() with safetensors."


@dataclass(frozen=True)
class PickleHeader(Header):
    unpacked: IO[bytes] | None = None
    """Keeps the temporary file alive for as long as this header."""


class _Stub:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_pickle(file: Path) -> PickleHeader:
    stamp, records = file_stamp(file), _uncompressed_members(file)
    tensors, left_out = _find_state_dict(_load(file, "meta" if records else "cpu"), file)
    locations = {name: _location(name, tensor, file, records) for name, tensor in tensors.items()}
    others = {_storage_offset(tensors[name]) for name, at in locations.items() if not (at and at.crc)}
    if records and others:
        _check_crcs(file, [member for start, member in records.items() if start in others or None in others])
    located, views, unpacked = {name: at for name, at in locations.items() if at}, dict[object, int](), None
    if len(located) < len(tensors):
        values = _find_state_dict(_load(file, "cpu", mmap=True), file)[0] if records else tensors
        unpacked = _temporary_file(file)
        for name in (name for name in tensors if name not in located):
            value = values[name]
            view = value.data_ptr(), value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
            if view not in views:  # tied tensors share one location
                views[view] = _unpack(name, value, file, unpacked)
            dtype, shape = dtypes.from_torch(value.dtype), tuple(value.shape)
            located[name] = TensorLocation(name, dtype, shape, Path(unpacked.name), views[view])
        unpacked.close()
    return PickleHeader(file, {name: located[name] for name in tensors}, {}, tuple(left_out), stamp, unpacked)


def _temporary_file(file: Path) -> IO[bytes]:
    """A temporary file, locked while it is in use. Those that killed runs left behind are removed."""
    for stale in Path(tempfile.gettempdir()).glob(f"{_TEMP_PREFIX}*"):
        with suppress(OSError):
            if stale.stat().st_size and stale.suffix != ".lock":  # an empty one may be about to be locked
                with _os.try_lock(Path(f"{stale}.lock"), if_unsupported=False) as abandoned:
                    if abandoned:
                        stale.unlink()
    # On Windows, a file that is deleted when it is closed cannot be opened a second time.
    scratch = tempfile.NamedTemporaryFile(prefix=_TEMP_PREFIX, suffix=f"-{file.name[-64:]}", delete=False)  # noqa: SIM115
    cleanup = ExitStack()
    weakref.finalize(scratch, cleanup.close)
    cleanup.enter_context(_os.try_lock(Path(f"{scratch.name}.lock")))
    cleanup.callback(Path(scratch.name).unlink, missing_ok=True)
    cleanup.callback(scratch.file.close)
    return scratch


def _uncompressed_members(file: Path) -> dict[int, zipfile.ZipInfo]:
    """The zip members by the offset of their data. If any cannot be read in place, all are checked and left out."""
    with file.open("rb") as stream:
        if stream.read(4) != ZIP_MAGIC:  # the format before torch 1.6
            return {}
        try:
            archive = zipfile.ZipFile(stream)
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if "constants.pkl" in members:
                raise QConvertError(f"{file} is a TorchScript module, which qconvert does not run. {_RESAVE_ADVICE}")
            if "data.pkl" not in members:
                raise QConvertError(f"{file} is a zip archive, but torch.save did not write it. Unpack it first.")
            if (size := members["data.pkl"].file_size) > limits.MAX_HEADER_BYTES:
                raise QConvertError(f"{file} has a pickle of {size:,} bytes; the limit is {limits.MAX_HEADER_BYTES:,}.")
            if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
                _check_crcs(file, members.values())
                return {}
            if members["data.pkl"].CRC:  # torch can be configured to omit the CRC
                archive.read(members["data.pkl"])  # verifies the CRC
            records = {}
            for name, member in members.items():
                archive.open(member).close()  # verifies the member's local header
                stream.seek(member.header_offset + 26)  # the lengths of the name and of the extra field
                start = stream.seek(sum(struct.unpack("<HH", stream.read(4))), os.SEEK_CUR)
                if name == "byteorder" and stream.read(6) != b"little":
                    _check_crcs(file, members.values())
                    return {}
                records[start] = member
            following = [*sorted(member.header_offset for member in members.values())[1:], archive.start_dir]
            if any(at + records[at].file_size > end for at, end in zip(sorted(records), following, strict=True)):
                raise ValueError("its members overlap")
        except (zipfile.BadZipFile, struct.error, ValueError, RuntimeError, EOFError, OverflowError, OSError):
            raise QConvertError(f"{file} is cut off or damaged. Download or copy it again.") from None
    return records


def _check_crcs(file: Path, members: Iterable[zipfile.ZipInfo]) -> None:
    """Read members of an archive to their end, where zipfile checks the CRC. torch checks none."""
    with zipfile.ZipFile(file) as archive:
        for member in filter(lambda member: member.CRC, members):
            try:
                with archive.open(member) as data:
                    while data.read(CHUNK_BYTES):
                        pass
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
                raise failed_crc(file, member.filename) from None


def _load(file: Path, device: str, mmap: bool = False, stubbed: tuple[str, ...] = ()) -> object:
    """`stubbed` names the trainer classes that earlier attempts found in the file."""
    stubs: list[Any] = [(_Stub, name) for name in stubbed]
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(stubs):
            return torch.load(file, map_location=device, weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            if _TRAINER_CLASSES.fullmatch(named[1]) and len(stubbed) < _MAX_STUBS:
                return _load(file, device, mmap, (*stubbed, named[1]))
            raise QConvertError(
                f"{file} holds more than tensors: it needs {named[1]}, which qconvert never runs. {_RESAVE_ADVICE}"
            ) from None
        why = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise QConvertError(f"{file} is damaged, or cannot be loaded safely ({why}). {_RESAVE_ADVICE}") from None
    except Exception as error:  # a damaged pickle can raise anything
        if device == "meta":  # some kinds of tensor cannot be created on the meta device
            return _load(file, "cpu", True, stubbed)
        raise QConvertError(f"{file} is cut off or damaged ({first_line(error)}). Download or copy it again.") from None


def _find_state_dict(saved: object, file: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Return the state dict within a saved object, and the keys of everything else."""
    left_out: list[str] = []
    tensors: dict[str, Tensor] = {}
    try:
        entries = list(_flatten(saved, (), itertools.count(1)))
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
                raise ValueError(f"{name} has more than {limits.MAX_AXES} dimensions, which is the limit")
            else:
                tensors[name] = value
        "".join(tensors).encode()  # raises for unpaired surrogates
        if not tensors or "" in tensors:
            raise ValueError("it holds no state dict, which is a dict from names to tensors")
    except ValueError as error:
        raise QConvertError(f"{file} cannot be used: {error}.") from None
    return tensors, list(dict.fromkeys(left_out))


def _flatten(value: object, path: tuple[str, ...], visits: Iterator[int]) -> Iterator[tuple[tuple[str, ...], object]]:
    """Yield the leaves of nested dicts, each with its path of keys."""
    if not isinstance(value, Mapping):
        yield path, value
        return
    if len(path) >= limits.MAX_NESTING:
        raise ValueError(limits.TOO_DEEP)
    for key, inner in value.items():
        if next(visits) > limits.MAX_TENSORS:  # a small pickle can refer to one dict any number of times
            raise ValueError(limits.TOO_MANY_TENSORS)
        yield from _flatten(inner, (*path, str(key)), visits)


def _storage_offset(tensor: Tensor) -> int | None:
    """The byte offset in the file of a tensor's storage. torch knows it for tensors that it loaded as meta tensors."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def _location(name: str, tensor: Tensor, file: Path, records: Mapping[int, zipfile.ZipInfo]) -> TensorLocation | None:
    """None if the tensor is not stored contiguously in the file."""
    start = _storage_offset(tensor)
    if start is None or start not in records or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    member, within = records[start], int(tensor.storage_offset()) * tensor.itemsize
    if not within + tensor.nbytes <= member.file_size == tensor.untyped_storage().nbytes():
        return None
    dtype, whole = dtypes.from_torch(tensor.dtype), ZipMember(start, member.file_size, member.CRC)
    return TensorLocation(name, dtype, tuple(tensor.shape), file, start + within, member=whole)


def _unpack(name: str, tensor: Tensor, file: Path, unpacked: IO[bytes]) -> int:
    if tensor.is_meta:
        raise QConvertError(f"{file} has no values for {name}: it was saved from the meta device.")
    if tensor.nbytes > max(_MAX_EXPANDED_BYTES, tensor.untyped_storage().nbytes()):
        raise QConvertError(f"{file} cannot be used: {name} is an expanded view of {tensor.nbytes:,} bytes.")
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
