"""AutoAWQ's GEMM layout, which vLLM, SGLang and transformers load: int4, transposed, packed along the outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.layouts import adapter, packing
from qconvert.layouts.base import Layout
from qconvert.models import module_names
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels.quantize import Kernels
    from qconvert.weights.quantized import QuantizedWeight

UINT4 = IntGrid(4, signed=False)
_SCALED_ACTIVATIONS = ("bloom", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2")


def _to_words(packed: Tensor, columns: int, kernels: Kernels) -> Tensor:
    """[out, columns] codes as int32 [columns, out / 8]. From its low nibble up a word holds 0 2 4 6 1 3 5 7."""
    codes = kernels.unpack(packed, columns, 4).view(-1, 4, 2, columns).permute(3, 0, 2, 1)
    return packing.viewed(kernels.pack(codes.contiguous().view(columns, -1), 4), "I32")


def _from_words(words: Tensor, kernels: Kernels) -> Tensor:
    columns, count = words.shape
    codes = kernels.unpack(packing.viewed(words, "U8"), count * 8, 4).view(columns, count, 2, 4).permute(1, 3, 2, 0)
    return kernels.pack(codes.contiguous().view(-1, columns), 4)


class Awq(Layout):
    name = "awq"
    default_scheme = "int4"
    group_sizes: tuple[int, ...] = (128, 64, 32)
    adapter_folder: str | None = "adapter"
    fuses = True
    version = "gemm"

    def refusal(self, scheme: Scheme) -> str | None:
        return None if scheme.grid == UINT4 and scheme.grouped else "it holds only grouped int4"

    def adapt(self, scheme: Scheme, matrices: Sequence[Shape2]) -> Scheme:
        return replace(scheme, scale="F16")

    def model_wide(self, scheme: Scheme) -> Mapping[str, object]:
        return {"group size": scheme.block}

    def multiples(self, scheme: Scheme) -> Shape2:
        return 8, min(self.group_sizes)

    def leaves(self, tensor: TensorSpec, role: str, view: str, scheme: Scheme) -> str | None:
        return module_names.stays_float32(tensor.name) or super().leaves(tensor, role, view, scheme)

    def objection(self, model: Json, role: str, scheme: Scheme) -> str | None:
        if (model_type := model.get("model_type")) in _SCALED_ACTIVATIONS:
            return f"its runtimes look for scaled activation functions in {model_type}. Use --layout compressed-tensors"
        return super().objection(model, role, scheme)

    def parts(self, name: str, qspec: QuantSpec) -> dict[str, TensorSpec]:
        module, (rows, columns) = module_names.module_of(name), qspec.shape
        groups = qspec.scheme.scale_shape(qspec.shape)[1]
        return {
            "qweight": TensorSpec(f"{module}.qweight", "I32", (columns, rows // 8)),
            "qzeros": TensorSpec(f"{module}.qzeros", "I32", (groups, rows // 8)),
            "scales": TensorSpec(f"{module}.scales", "F16", (groups, rows)),
        }

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        scales, _ = packing.stored_scales(weight)
        assert weight.zero is not None
        return {
            "qweight": _to_words(weight.codes, weight.shape[1], kernels),
            "qzeros": _to_words(weight.zero, scales.shape[1], kernels),
            "scales": scales.T.contiguous(),
        }

    def read(self, qspec: QuantSpec, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        codes, zero = (_from_words(parts[key], kernels) for key in ("qweight", "qzeros"))
        return packing.assembled(qspec, codes, parts["scales"].T, zero)

    def config(self, entries: Sequence[ManifestEntry]) -> Json:
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": next(entry.qspec.scheme.block[1] for entry in entries if entry.qspec),
            "zero_point": True,
            "version": self.version,
            "modules_to_not_convert": module_names.skip_list(entries),
        }

    def misreading(self, entries: Sequence[ManifestEntry]) -> str | None:
        return module_names.expert_warning(self.name) if module_names.has_experts(entries) else None

    def loading(self, path: str, entries: Sequence[ManifestEntry], model: Json) -> list[str]:
        lines = [module_names.vllm_line(path, entries, self.adapter_folder)]
        if not self.misreading(entries):
            lines += [module_names.pretrained_line(path, model, "gptqmodel"), *adapter.loading(path, entries, self)]
        return lines
