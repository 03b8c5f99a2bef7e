"""Any checkpoint as a source of ordinary tensors, whether it is quantized or not. Free of torch."""

from qconvert.checkpoint.entry import KEPT_PART, Record
from qconvert.checkpoint.manifest import KEY
from qconvert.checkpoint.source import Checkpoint, PathLike, open_checkpoint
from qconvert.containers.files import Checked
from qconvert.containers.safetensors import Placed
from qconvert.layouts import Layout
from qconvert.layouts.quantized_tensor import Encoded, Formed
from qconvert.readers.checkpoint import Converted, open_converted
from qconvert.readers.detection import adopted, with_tensors


def open_source(where: PathLike) -> Checkpoint:
    """Its quantized tensors are Encoded. Folds stay in, since the stored tensors together are the same model."""
    checkpoint = open_checkpoint(where)
    if KEY not in checkpoint.shards[0].metadata:
        found = adopted(checkpoint)
        return found[1] if found else checkpoint
    converted = open_converted(checkpoint.path)
    converted.require_sound()
    tensors = {name: _stored(converted, record) for name, record in converted.records.items()}
    return with_tensors(open_checkpoint(converted.path), tensors, converted.own_files)


def _stored(converted: Converted, record: Record) -> Placed:
    parts = {
        key: Checked(**vars(part), checksum=record.parts[key].checksum)
        for key, part in converted.parts[record.name].items()
    }
    if record.form is None:
        return parts[KEPT_PART]
    assert isinstance(converted.layout, Layout)
    source, file = record.source, converted.headers[record.shard].file
    coding = Formed(record.form, converted.layout.read_corrected)
    return Encoded(source.name, source.dtype, source.shape, file, -1, parts, coding, record.view)
