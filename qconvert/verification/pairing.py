"""Matching each tensor of a quantized checkpoint to its tensor in the original."""

import re
from collections.abc import Iterable
from dataclasses import replace

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.checkpoint.source import Checkpoint
from qconvert.containers.dtypes import FLOAT_DTYPES
from qconvert.containers.files import read_bytes
from qconvert.containers.safetensors import TensorLocation, TensorSpec
from qconvert.layouts.third_party import Importer
from qconvert.models.architectures import OBSOLETE_BUFFERS
from qconvert.models.roles import ModelInfo, rule_for
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.reports.report import Problem


def match_tensors(
    checkpoint: QuantizedCheckpoint, source: Checkpoint
) -> tuple[dict[str, TensorLocation], list[Problem]]:
    """Other tools save a loaded model, so their tensor names may have a prefix and their float dtypes may differ."""
    pairs, problems = {}, []
    original_names = _original_names(checkpoint, source) if checkpoint.third_party else {}
    for name, entry in checkpoint.model_entries.items():
        if (tensor := source.tensors.get(original_names.get(name, name))) is None:
            if not (checkpoint.third_party and _is_unused(checkpoint.third_party.tensors[name])):
                problems.append(Problem("extra", f"{name} is in the output, but not in the original.", name))
        elif is_trimmed(entry, checkpoint, source):
            pairs[name] = replace(tensor, shape=entry.source.shape)
        elif _signature(tensor, checkpoint) != _signature(entry.source, checkpoint):
            have, want = (f"{spec.dtype} {list(spec.shape)}" for spec in (tensor, entry.source))
            problems.append(
                Problem("original", f"{name} is {have} in the original, but was converted from {want}.", name)
            )
        else:
            pairs[name] = tensor
    accounted_for = {*checkpoint.entries, *checkpoint.dropped}
    absent = [name for name in source.tensors if name not in accounted_for]
    if checkpoint.third_party and not checkpoint.gguf:  # `dropped` has all that a GGUF file may lack
        expected_absent = {*original_names.values(), *_tied_heads(source.tensors.values(), source)}
        absent = [name for name in absent if name not in expected_absent and not OBSOLETE_BUFFERS.search(name)]
    if isinstance(checkpoint.layout, Importer) and (reason_to_drop := checkpoint.layout.reason_to_drop):
        model = ModelInfo(source.tensors, source.config)
        absent = [name for name in absent if not reason_to_drop(name, model)]
    if not checkpoint.problems:  # otherwise the missing tensors have already been reported
        problems += [Problem("missing", f"{name} is in the original, but not in the output.", name) for name in absent]
    return pairs, problems


def is_trimmed(entry: ManifestEntry, checkpoint: QuantizedCheckpoint, source: Checkpoint) -> bool:
    """Whether this is an embedding or a head without the original's last rows. llama.cpp's script trims Gemma 3's.

    Comparing the tokenizers shows whether those rows were only padding.
    """
    if not (checkpoint.gguf and checkpoint.third_party) or entry.role not in ("embedding", "head"):
        return False
    tensor, shape = source.tensors.get(entry.name), entry.source.shape
    return type(tensor) is TensorLocation and shape[1:] == tensor.shape[1:] and shape[0] < tensor.shape[0]


def is_head(name: str) -> bool:
    return bool(re.search(r"(^|\.)lm_head\.weight$", name))


def _is_unused(tensor: TensorLocation) -> bool:
    """Whether this is an obsolete buffer, or the zero bias that older GPTQ tools add to every layer."""
    return bool(OBSOLETE_BUFFERS.search(tensor.name)) or (tensor.name.endswith(".bias") and not any(read_bytes(tensor)))


def _signature(tensor: TensorSpec, checkpoint: QuantizedCheckpoint) -> tuple[str, tuple[int, ...]]:
    is_float = tensor.dtype in FLOAT_DTYPES or tensor.dtype.startswith("F8")
    return "float" if checkpoint.third_party and is_float else tensor.dtype, tensor.shape


def _tied_heads(tensors: Iterable[TensorSpec], source: Checkpoint) -> list[str]:
    tied = ModelInfo(source.tensors, source.config).setting("tie_word_embeddings") is not False
    return [tensor.name for tensor in tensors if tied and is_head(tensor.name)]


def _original_names(checkpoint: QuantizedCheckpoint, source: Checkpoint) -> dict[str, str]:
    """The original name of each tensor that has gained a prefix, or that is a copy of a tied embedding."""
    model, unmatched = ModelInfo(source.tensors, source.config), checkpoint.entries.keys() - source.tensors.keys()
    original_names = {name: name.partition(".")[2] for name in unmatched}
    for head in _tied_heads((checkpoint.entries[name].source for name in unmatched), source):
        fitting = (t for t in source.tensors.values() if t.shape == checkpoint.entries[head].source.shape)
        original_names[head] = next((t.name for t in fitting if rule_for(t, model).role == "embedding"), head)
    return original_names
