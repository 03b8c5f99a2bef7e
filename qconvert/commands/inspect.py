"""`inspect`: list what a checkpoint holds, from its headers alone. Does not import torch."""

from pathlib import Path

from qconvert.checkpoint.pipeline import is_pipeline
from qconvert.checkpoint.source import PathLike, locate, open_checkpoint
from qconvert.commands.hub_notes import with_hub_notes
from qconvert.commands.pipelines.reading import inspect_pipeline
from qconvert.containers.dtypes import DTYPE_BITS
from qconvert.containers.gguf import read_gguf
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import explained_os_errors
from qconvert.layouts.third_party.gguf import UnknownModelError
from qconvert.models.roles import ModelInfo, rule_for
from qconvert.planning.collector import collector_paused
from qconvert.readers.checkpoint import NotQuantizedError, open_quantized
from qconvert.readers.detection import UnreadableError
from qconvert.reports.report import Report, TensorReport


@with_hub_notes
@collector_paused()
def inspect_checkpoint(path: PathLike) -> Report:
    with explained_os_errors():
        if is_pipeline(path := locate(path)):
            return inspect_pipeline(path, inspect_checkpoint)
        try:
            checkpoint = open_quantized(path)
        except NotQuantizedError:
            return _as_stored(path, [])
        except UnreadableError as error:
            return _as_stored(path, [f"{error} Its tensors are listed as they are stored."])
        except UnknownModelError as error:
            return _gguf_as_stored(path, [f"{error} Its tensors are listed as they are stored."])
    checkpoint.require_intact()
    tensors = [checkpoint.tensor_report(r, checkpoint.recorded_error(name)) for name, r in checkpoint.entries.items()]
    notes = [] if checkpoint.manifest_json else ["There is no manifest, so the measured errors are not known."]
    if checkpoint.third_party:
        notes = ["Another tool wrote it. `qconvert verify` measures its errors against the original."]
    return Report(
        path=checkpoint.path, layout=checkpoint.layout.name, tensors=tensors, notes=[*notes, *checkpoint.notes]
    )


def _as_stored(path: PathLike, notes: list[str]) -> Report:
    source = open_checkpoint(path)
    model = ModelInfo(source.tensors, source.config)
    rules = {name: rule_for(tensor, model) for name, tensor in source.tensors.items()}
    tensors = [TensorReport(t, rules[name].role, t.nbytes, kept=rules[name].kept) for name, t in source.tensors.items()]
    return Report(path=source.path, layout=None, tensors=tensors, notes=[*notes, *source.notes])


def _gguf_as_stored(path: Path, notes: list[str]) -> Report:
    tensors = []
    for stored in read_gguf(path).tensors.values():
        scheme = None if stored.dtype in DTYPE_BITS else stored.dtype
        source = TensorSpec(stored.name, "F16" if scheme else stored.dtype, stored.shape)
        role = rule_for(source, ModelInfo({}, None)).role
        tensors.append(TensorReport(source, role, stored.nbytes, scheme, None if scheme else "not quantized"))
    return Report(path=path, layout="gguf", tensors=tensors, notes=notes)
