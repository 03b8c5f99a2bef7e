"""AutoAWQ's GEMM layout, which vLLM, SGLang and transformers load: int4, transposed, packed along the outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.header import Spec
from qconvert.checkpoint.record import ROWS_FIRST, Record
from qconvert.fields import Json
from qconvert.layouts.base import Layout
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import Form, Scheme

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels import Kernels
    from qconvert.weight import QuantizedWeight


def _to_words(packed: Tensor, columns: int, kernels: Kernels) -> Tensor:
    """[out, columns] codes as int32 [columns, out / 8]. From its low nibble up a word holds 0 2 4 6 1 3 5 7."""
    import torch

    codes = kernels.unpack(packed, columns, 4).view(-1, 4, 2, columns).permute(3, 0, 2, 1)
    return kernels.pack(codes.contiguous().view(columns, -1), 4).view(torch.int32)


def _from_words(words: Tensor, kernels: Kernels) -> Tensor:
    import torch

    columns, count = words.shape
    codes = kernels.unpack(words.view(torch.uint8), count * 8, 4).view(columns, count, 2, 4).permute(1, 3, 2, 0)
    return kernels.pack(codes.contiguous().view(-1, columns), 4)


class Awq(Layout):
    name = "awq"
    default_scheme = "int4"
    holds_extras = False
    group_sizes = (128, 64, 32)
    load_example = "transformers.AutoModelForCausalLM.from_pretrained({path!r})  # needs gptqmodel; vLLM loads it too"

    def refusal(self, scheme: Scheme) -> str | None:
        return None if scheme.grid == IntGrid(4, signed=False) and scheme.grouped else "it holds only grouped int4"

    def adapt(self, scheme: Scheme) -> Scheme:
        return replace(scheme, scale="F16")

    def leaves(self, tensor: Spec, role: str, view: str) -> str | None:
        linear = len(tensor.shape) == 2 and view == ROWS_FIRST and tensor.name.endswith(".weight")
        if not linear or role not in ("linear", "expert", "vision"):
            return "AWQ runtimes quantize only a model's inner nn.Linear layers"
        if tensor.shape[0] % 8 or tensor.shape[1] % min(self.group_sizes):
            return "AWQ needs outputs in multiples of 8, and inputs in multiples of 32"
        return None

    def parts(self, name: str, form: Form) -> dict[str, Spec]:
        module, (rows, columns) = name.removesuffix(".weight"), form.shape
        groups = form.scheme.scale_shape(form.shape)[1]
        return {
            "qweight": Spec(f"{module}.qweight", "I32", (columns, rows // 8)),
            "qzeros": Spec(f"{module}.qzeros", "I32", (groups, rows // 8)),
            "scales": Spec(f"{module}.scales", "F16", (groups, rows)),
        }

    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        scales = weight.scales(kernels).half()
        assert weight.zero is not None
        return {
            "qweight": _to_words(weight.codes, weight.shape[1], kernels),
            "qzeros": _to_words(weight.zero, scales.shape[1], kernels),
            "scales": scales.T.contiguous(),
        }

    def read(self, form: Form, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        from qconvert.weight import QuantizedWeight

        codes, zero = (_from_words(parts[key], kernels) for key in ("qweight", "qzeros"))
        return QuantizedWeight(form.scheme, form.shape, codes, parts["scales"].T.contiguous(), zero)

    def config(self, records: Sequence[Record]) -> Json:
        kept = {
            record.name.removesuffix(".weight")
            for record in records
            if record.kept and len(record.source.shape) == 2 and record.name.endswith(".weight")
        }
        kept |= {r.name.rpartition(".")[0] for r in records if r.role == "expert" and len(r.source.shape) == 3}
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": next(record.form.scheme.block[1] for record in records if record.form),
            "zero_point": True,
            "version": "gemm",
            # A tied head is a Linear too, though no tensor bears its name.
            "modules_to_not_convert": sorted(kept | {"lm_head"}),
        }
