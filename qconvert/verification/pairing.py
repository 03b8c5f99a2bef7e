"""Finding each of a converted checkpoint's tensors in the original. Free of torch."""

import re
from collections.abc import Iterable

from qconvert.checkpoint.source import Checkpoint
from qconvert.containers.dtypes import FLOAT_DTYPES
from qconvert.containers.files import read_bytes
from qconvert.containers.safetensors import TensorLocation, TensorSpec
from qconvert.models.architectures import OBSOLETE_BUFFERS
from qconvert.models.roles import ModelInfo, rule_for
from qconvert.readers.checkpoint import QuantizedCheckpoint
from qconvert.reports.report import Problem


def pair_up(converted: QuantizedCheckpoint, source: Checkpoint) -> tuple[dict[str, TensorLocation], list[Problem]]:
    """Another tool saves a model that it has loaded. So names may gain a prefix, and floats change their type."""
    pairs, problems = {}, []
    others = _counterparts(converted, source) if converted.third_party else {}
    for name, entry in converted.entries.items():
        if (tensor := source.tensors.get(others.get(name, name))) is None:
            if not (converted.third_party and _idle(converted.third_party.tensors[name])):
                problems.append(Problem("extra", f"{name} is in the output, but not in the original.", name))
        elif _kind(tensor, converted) != _kind(entry.source, converted):
            have, want = (f"{spec.dtype} {list(spec.shape)}" for spec in (tensor, entry.source))
            problems.append(
                Problem("original", f"{name} is {have} in the original, but was converted from {want}.", name)
            )
        else:
            pairs[name] = tensor
    absent = [name for name in source.tensors if name not in converted.entries]
    if converted.third_party:
        excused = {*others.values(), *_tied_heads(source.tensors.values(), source)}
        absent = [name for name in absent if name not in excused and not OBSOLETE_BUFFERS.search(name)]
    if not converted.problems:  # else what is absent has been named already
        problems += [Problem("missing", f"{name} is in the original, but not in the output.", name) for name in absent]
    return pairs, problems


def _idle(tensor: TensorLocation) -> bool:
    """A buffer, or the bias of zeros that older GPTQ tools give every layer."""
    return bool(OBSOLETE_BUFFERS.search(tensor.name)) or (tensor.name.endswith(".bias") and not any(read_bytes(tensor)))


def _kind(tensor: TensorSpec, converted: QuantizedCheckpoint) -> tuple[str, tuple[int, ...]]:
    is_float = tensor.dtype in FLOAT_DTYPES or tensor.dtype.startswith("F8")
    return "float" if converted.third_party and is_float else tensor.dtype, tensor.shape


def _tied_heads(tensors: Iterable[TensorSpec], source: Checkpoint) -> list[str]:
    tied = ModelInfo(source.tensors, source.config).setting("tie_word_embeddings") is not False
    return [tensor.name for tensor in tensors if tied and re.search(r"(^|\.)lm_head\.weight$", tensor.name)]


def _counterparts(converted: QuantizedCheckpoint, source: Checkpoint) -> dict[str, str]:
    """The original's names for the tensors that it does not have under their own."""
    model, strangers = ModelInfo(source.tensors, source.config), converted.entries.keys() - source.tensors.keys()
    others = {name: name.partition(".")[2] for name in strangers}
    for head in _tied_heads((converted.entries[name].source for name in strangers), source):
        fitting = (t for t in source.tensors.values() if t.shape == converted.entries[head].source.shape)
        others[head] = next((t.name for t in fitting if rule_for(t, model).role == "embedding"), head)
    return others
