"""Opening any checkpoint, quantized or not, as a source of tensors."""

from dataclasses import replace

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.manifest import KEY
from qconvert.checkpoint.source import Checkpoint, PathLike, locate, open_checkpoint
from qconvert.containers.files import ChecksummedLocation
from qconvert.containers.gguf import is_gguf, read_gguf
from qconvert.containers.safetensors import TensorLocation
from qconvert.layouts.placement import kept_source_tensor
from qconvert.layouts.quantized_tensor import KnownFormat, QuantizedTensor
from qconvert.readers.checkpoint import QuantizedCheckpoint, open_quantized
from qconvert.readers.detection import detect_third_party, with_tensors
from qconvert.readers.gguf import read_contents
from qconvert.targets import Target


def open_source(where: PathLike) -> Checkpoint:
    """Quantized weights appear as `QuantizedTensor`. Folded scales are not undone, since they cancel in the model."""
    if is_gguf(path := locate(where)):
        return read_contents(read_gguf(path)).checkpoint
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
