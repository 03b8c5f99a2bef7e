"""Any checkpoint as a source of ordinary tensors, whether it is quantized or not. Free of torch."""

from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry
from qconvert.checkpoint.manifest import KEY
from qconvert.checkpoint.source import Checkpoint, PathLike, open_checkpoint
from qconvert.containers.files import ChecksummedLocation
from qconvert.containers.safetensors import TensorLocation
from qconvert.layouts.quantized_tensor import KnownFormat, QuantizedTensor
from qconvert.readers.checkpoint import QuantizedCheckpoint, open_quantized
from qconvert.readers.detection import detect_third_party, with_tensors
from qconvert.targets import Target


def open_source(where: PathLike) -> Checkpoint:
    """Its quantized tensors are QuantizedTensor. Folds stay in, since the stored tensors together are the same
    model."""
    checkpoint = open_checkpoint(where)
    if KEY not in checkpoint.shards[0].metadata:
        found = detect_third_party(checkpoint)
        return found[1] if found else checkpoint
    converted = open_quantized(checkpoint.path)
    converted.require_intact()
    tensors = {name: _stored(converted, entry) for name, entry in converted.entries.items()}
    return with_tensors(open_checkpoint(converted.path), tensors, converted.own_files)


def _stored(converted: QuantizedCheckpoint, entry: ManifestEntry) -> TensorLocation:
    parts = {
        key: ChecksummedLocation(**vars(part), checksum=entry.parts[key].checksum)
        for key, part in converted.parts[entry.name].items()
    }
    if entry.qspec is None:
        return parts[KEPT_PART]
    assert isinstance(converted.layout, Target)
    source, file = entry.source, converted.headers[entry.shard].file
    coding = KnownFormat(entry.qspec, converted.layout.codec.read_with_low_rank)
    return QuantizedTensor(source.name, source.dtype, source.shape, file, -1, parts, coding, entry.view)
