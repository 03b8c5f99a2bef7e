"""Opening any checkpoint, quantized or not, or an adapter with its base, as a source of tensors."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.manifest import KEY
from qconvert.checkpoint.merged import MergedCheckpoint, config_folder
from qconvert.checkpoint.source import Checkpoint, PathLike, locate, open_checkpoint
from qconvert.containers.files import ChecksummedLocation, stream
from qconvert.containers.gguf import is_gguf
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import IntegrityError, QConvertError
from qconvert.layouts.placement import kept_source_tensor
from qconvert.layouts.quantized_tensor import KnownFormat, QuantizedTensor
from qconvert.readers.checkpoint import open_quantized
from qconvert.readers.detection import detect_third_party, with_tensors
from qconvert.readers.gguf import GgufContents, read_contents, transformers_files
from qconvert.readers.lora.adapter import Adapter, adapter_folder, open_adapter
from qconvert.readers.lora.folds import foreign_folds, without_folds
from qconvert.readers.lora.merge import merge_adapter
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.targets import Target


def open_source(where: PathLike, base: PathLike | None = None) -> Checkpoint:
    """Quantized weights appear as `QuantizedTensor`. Folded scales are not undone, since they cancel in the model.

    A LoRA adapter opens as a `MergedCheckpoint`. `base` replaces the base model that the adapter records.
    """
    path = locate(where)
    if folder := adapter_folder(path):
        return _open_merged(open_adapter(folder), base)
    require_no_base(path, base)
    return _open_model(path)


def require_no_base(path: Path, base: PathLike | None) -> None:
    """Refuse `--base` for a source that is not an adapter."""
    if base is not None:
        raise QConvertError(f"--base names the base model of an adapter, but {path} is a whole model.")


def _open_merged(adapter: Adapter, given: PathLike | None) -> MergedCheckpoint:
    if adapter.unmergeable:
        raise QConvertError(f"{adapter.path} {adapter.unmergeable}")
    path, notes = adapter.locate_base(given), []
    base = _open_model(path)
    if folded := foreign_folds(adapter, given, path):
        base = without_folds(base, folded)
        notes.append(
            "The base's folded scales were undone, as an adapter of the original model needs. If it was trained on "
            "this quantized model instead, name that as base_model_name_or_path in adapter_config.json."
        )
    return merge_adapter(adapter, base, str(given or adapter.recorded_base), notes)


def _open_model(path: Path) -> Checkpoint:
    if is_gguf(path):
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
    """A folder with the source's config and tokenizer, for transformers to open. It may be temporary."""
    if source.gguf is None:
        with config_folder(source) as folder:
            yield folder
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
