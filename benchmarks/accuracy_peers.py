"""Other libraries' data-free methods. Each function quantizes and dequantizes one [out, in] matrix."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def _bitsandbytes(weight: Tensor, kind: str) -> Tensor:
    import bitsandbytes.functional as bnb

    decoded: Tensor = bnb.dequantize_4bit(
        *bnb.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type=kind)
    )
    return decoded


def _hqq(weight: Tensor, bits: int) -> Tensor:
    from hqq.core.quantize import Quantizer

    options = {"group_size": 64, "axis": 1, "round_zero": bits == 4}  # as its BaseQuantizeConfig sets them
    codes, meta = Quantizer.quantize(weight, bits, bitpack=False, device=str(weight.device), **options)
    decoded: Tensor = (codes - meta["zero"]) * meta["scale"]
    return decoded.view(weight.shape)


def _quanto(weight: Tensor) -> Tensor:
    from optimum.quanto import MaxOptimizer, qint4
    from optimum.quanto.library.extensions import extension  # noqa: F401 (registers the operators)
    from optimum.quanto.tensor.grouped import group

    scale, shift = MaxOptimizer()(weight, qint4, axis=0, group_size=64)
    codes = torch.ops.quanto.quantize_affine(weight, bits=4, axis=0, group_size=64, scale=scale, shift=shift)
    decoded: Tensor = codes.view(group(weight, 0, 64).shape) * scale - shift  # its unpacking would build C++ code
    return decoded.view(weight.shape)


def _sdnq(weight: Tensor, rank: int) -> Tensor:
    from sdnq import SDNQConfig
    from sdnq.quantizer import sdnq_quantize_layer

    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device=weight.device)
    layer.weight.data = weight.clone()
    config = SDNQConfig(weights_dtype="uint4", group_size=64, use_svd=rank > 0, svd_rank=rank or 32)
    layer, _ = sdnq_quantize_layer(layer, config)
    decoded: Tensor = layer(torch.eye(weight.shape[1], device=weight.device))
    return decoded.T


BASELINE = "bitsandbytes NF4"
# Label -> (package, bits per weight with 16-bit scales, function).
PEERS: dict[str, tuple[str, str, Callable[[Tensor], Tensor]]] = {
    BASELINE: ("bitsandbytes", "4.13", partial(_bitsandbytes, kind="nf4")),
    "bitsandbytes FP4": ("bitsandbytes", "4.13", partial(_bitsandbytes, kind="fp4")),
    "HQQ int4": ("hqq", "4.5", partial(_hqq, bits=4)),
    "HQQ int3": ("hqq", "3.5", partial(_hqq, bits=3)),
    "optimum-quanto int4": ("optimum", "4.5", _quanto),
    "SDNQ uint4": ("sdnq", "4.5", partial(_sdnq, rank=0)),
    "SDNQ uint4, rank 32": ("sdnq", "about 6", partial(_sdnq, rank=32)),
}
