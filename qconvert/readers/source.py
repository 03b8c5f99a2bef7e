"""Opening any checkpoint, quantized or not, as a source of tensors."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.manifest import KEY
from qconvert.checkpoint.source import Checkpoint, PathLike, locate, open_checkpoint
from qconvert.containers.files import ChecksummedLocation, stream
from qconvert.containers.gguf import is_gguf
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import IntegrityError
from qconvert.layouts.placement import kept_source_tensor
from qconvert.layouts.quantized_tensor import KnownFormat, QuantizedTensor
from qconvert.readers.checkpoint import QuantizedCheckpoint, open_quantized
from qconvert.readers.detection import detect_third_party, with_tensors
from qconvert.readers.gguf import GgufContents, read_contents, transformers_files
from qconvert.targets import Target


def open_source(where: PathLike) -> Checkpoint:
    """Quantized weights appear as `QuantizedTensor`. Folded scales are not undone, since they cancel in the model."""
    if is_gguf(path := locate(where)):
        return checked_gguf_contents(open_quantized(path)).checkpoint
    checkpoint = open_checkpoint(path)
    if KEY not in checkpoint.shards[0].metadata:
        found = detect_third_party(checkpoint)
        return found[1] if found else checkpoint
    quantized = open_quantized(checkpoint.path)
    quantized.require_intact()
    tensors = {name: _as_source_tensor(quantized, entry) for name, entry in quantized.model_entries.items()}
    scales = {
        name: _as_source_tensor(quantized, entry) for name, entry in quantized.entries.items() if name not in tensors
    }
    return replace(with_tensors(open_checkpoint(quantized.path), tensors, quantized.own_files), runtime_scales=scales)


def checked_gguf_contents(stored: QuantizedCheckpoint) -> GgufContents:
    """A GGUF file's tensors as transformers has them. Checksums may cover other ranges, so they are checked first."""
    stored.require_intact()
    assert stored.gguf is not None
    for name, parts in () if stored.third_party else stored.parts.items():
        for key, part in parts.items():
            if problem := stored.checksum_problem(stored.entries[name], key, stream(part)):
                raise IntegrityError(problem.message)
    return read_contents(stored.gguf)


@contextmanager
def model_folder(source: Checkpoint) -> Iterator[Path]:
    """A folder with the source's config and tokenizer, for transformers to open. A GGUF's is temporary."""
    if source.gguf is None:
        yield source.path if source.is_folder else source.path.parent
        return
    with tempfile.TemporaryDirectory(prefix="qconvert-") as scratch:
        for name, data in transformers_files(source)[0].items():
            (Path(scratch) / name).write_bytes(data)
        yield Path(scratch)


def _as_source_tensor(quantized: QuantizedCheckpoint, entry: ManifestEntry) -> TensorLocation:
    parts = {
        key: ChecksummedLocation(**vars(part), checksum=entry.parts[key].checksum)
        for key, part in quantized.parts[entry.name].items()
    }
    source, file = entry.source, quantized.headers[entry.shard].file
    if entry.qspec is None:
        return kept_source_tensor(entry, parts)
    assert isinstance(quantized.layout, Target)
    storage_format = KnownFormat(entry.qspec, quantized.layout.codec_for(entry).read_with_low_rank)
    return QuantizedTensor(source.name, source.dtype, source.shape, file, -1, parts, storage_format, entry.view)
