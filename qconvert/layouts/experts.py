"""Stores a 3-D stack of experts as one layer per expert and projection, which is how vLLM and SGLang load them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ROWS_FIRST, ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.layouts.base import Codec, Constant
from qconvert.layouts.stacks import row_axes
from qconvert.schemes.scheme import QuantSpec

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

_LAYER = "layer."


@dataclass(frozen=True)
class SplitExperts(Codec):
    """The stack is quantized as one matrix, and each of `codec`'s parts is then cut into the layers' rows.

    A part that all rows share, such as a per-tensor scale, is repeated. Keys look like `3.gate_proj.weight_scale`.
    """

    codec: Codec
    entry: ManifestEntry
    first_row: int = 0
    """The row of the whole matrix at which the weight given to `write` starts, if that is a chunk."""

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        return dict(self._repeated(self.codec.parts(f"{_LAYER}weight", self._layer_qspec())))

    def constants(self, entry: ManifestEntry, qspec: QuantSpec) -> dict[str, Constant]:
        if not entry.split[0].endswith("."):  # vLLM's loader for gpt-oss has no place for them
            return {}
        layer = self._layer_qspec()
        source = TensorSpec(f"{_LAYER}weight", entry.source.dtype, layer.shape)
        constants = self.codec.constants(replace(entry, source=source, qspec=layer, view=ROWS_FIRST, split=()), layer)
        return {key: spec for key, spec in self._repeated(constants) if isinstance(spec, Constant)}

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        whole, rows = self.codec.write(weight, kernels), self.entry.layer_shape[0]
        prefixes = self._prefixes()[self.first_row // rows :][: weight.shape[0] // rows]
        parts: dict[str, Tensor] = {}
        for key, axis in row_axes(self.codec, self._layer_qspec()).items():
            pieces = [whole[key]] * len(prefixes) if axis is None else whole[key].chunk(len(prefixes), axis)
            parts |= {prefix + key: piece.contiguous() for prefix, piece in zip(prefixes, pieces, strict=True)}
        return parts

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        import torch

        whole, prefixes = {}, self._prefixes()
        for key, axis in row_axes(self.codec, self._layer_qspec()).items():
            pieces = [parts[prefix + key] for prefix in prefixes]
            whole[key] = pieces[0] if axis is None else torch.cat(pieces, axis)
        return self.codec.read(qspec, whole, kernels)

    def _prefixes(self) -> list[str]:
        """In the order of the rows."""
        return [f"{expert}.{prefix}" for expert in range(self.entry.source.shape[0]) for prefix in self.entry.split]

    def _layer_qspec(self) -> QuantSpec:
        assert self.entry.qspec
        return self.entry.qspec.with_rows(self.entry.layer_shape[0])

    def _repeated(self, specs: Mapping[str, TensorSpec]) -> Iterator[tuple[str, TensorSpec]]:
        parent = self.entry.name.rpartition(".")[0]
        for prefix in self._prefixes():
            for key, spec in specs.items():
                yield prefix + key, replace(spec, name=f"{parent}.{prefix}{spec.name.removeprefix(_LAYER)}")
