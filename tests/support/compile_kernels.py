"""Compile every Triton kernel for a given compute capability, without a GPU: compile_kernels.py 90

Prints each kernel's name, and the Hopper checks that applied to it. This needs its own process, because Triton chooses
between the compiler and the interpreter on import.
"""

import re
import sys
from dataclasses import replace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from qconvert.kernels.matmul import launcher
from qconvert.kernels.matmul.constants import ExpertStrides
from qconvert.kernels.matmul.tiles import GpuInfo
from qconvert.kernels.matmul.triton_ops import TritonMatmul
from qconvert.kernels.matmul.triton_trellis import TritonTrellisMatmul
from qconvert.kernels.optim import triton_ops as optim_ops
from qconvert.kernels.optim.rules import Hyperparameters, UpdateStep
from qconvert.kernels.quantize import triton_launch, triton_ops
from qconvert.kernels.switchback.triton_ops import TritonSwitchBack
from qconvert.kernels.trellis import triton_ops as trellis_ops
from qconvert.methods.balance import column_scales
from qconvert.methods.rounding import round_to_nearest, round_with_search
from qconvert.nn.matmul import Matmul
from qconvert.schemes.gguf import GGUF_TYPES
from qconvert.schemes.grids import TrellisGrid
from qconvert.schemes.presets import parse_scheme
from tests.support.weights import quantized, random_trellis, stacked


class FakeDriver:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(function, grid, *arguments, **constants):
    kernel = function.warmup(*arguments, grid=(1,), **constants)
    assert kernel.asm["cubin"]
    assert f".target sm_{sys.argv[1]}" in kernel.asm["ptx"]
    assert kernel.metadata.shared <= (227 if gpu.is_hopper else 99) * 1024
    is_gluon = function.__name__ == "pipelined_gemm"  # it waits for its matmuls itself, and prefetches the weight
    # A left operand in registers must not be overwritten while a matmul reads it.
    if re.search(r"warp_group_dot %[^:]*(: i32[^:]*)*: tensor<", kernel.asm["ttgir"]) and not is_gluon:
        assert set(re.findall(r"wgmma.wait_group.sync.aligned (\d+)", kernel.asm["ptx"])) == {"0"}
        print("wgmma_wait")
    before, waits, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
    assert bool(waits) == kernel.metadata.launch_pdl
    if waits:
        early = "st|atom" if is_gluon else "ld|st|atom|shared"
        assert not re.search(rf"({early})\.global", before)
        print("pdl")
    print(function.__name__)


driver.set_active(FakeDriver())
triton_ops.launch = trellis_ops.launch = triton_launch.launch = launcher.dispatch = compile_only
gpu = GpuInfo(1, divmod(int(sys.argv[1]), 10))
weight = torch.zeros(16, 1024, dtype=torch.bfloat16)
schemes = [parse_scheme(name) for name in ("nf4", "int8-row", "int8-global", "mxfp4", "fp5-e2m3:5x7")]
for scheme in (*schemes, replace(parse_scheme("int4"), scale="F16")):
    round_to_nearest(weight, scheme, triton_ops).decode(triton_ops, torch.bfloat16)
    round_with_search(weight, scheme, triton_ops, seed=1)
for name, importance in (("Q4_K", None), ("Q2_K", weight.float()), ("IQ4_XS", weight.float())):
    round_with_search(weight, GGUF_TYPES[name], triton_ops, importance=importance)
column_scales(weight, triton_ops)
triton_ops.row_error_stats(weight, weight.float())
float_weight = weight.float()
triton_ops.gptq_block(float_weight, float_weight, float_weight, float_weight, None, schemes[0].grid)

for scheme, dtype, batch_sizes, options in [
    ("nf4", torch.bfloat16, (1, 16, 256, 2000), {"column_scale": True, "hadamard": 64, "rank": 8}),
    ("int4", torch.float16, (16, 128), {}),
    ("int3", torch.bfloat16, (1, 16), {}),
    ("fp5-e2m3", torch.float16, (64,), {}),
    ("int8-row", torch.bfloat16, (16, 256), {"activations": "int8"}),
    ("nvfp4", torch.bfloat16, (512,), {"activations": "fp8"}),
    ("int4", torch.float16, (512,), {"activations": "int8"}),
]:
    qspec, parts, _ = quantized(scheme, (64, 1024), "cpu", **options)
    matmul = Matmul(qspec, weight.device, replace(gpu, sm_count=132) if scheme == "int4" else gpu)
    matmul._gemv_tokens, matmul._numba = 1, None
    for tokens in batch_sizes:
        matmul.linear(torch.zeros(tokens, 1024, dtype=dtype), parts, torch.zeros(64, dtype=dtype))
for scheme in ("mxfp4", "nvfp4", "int7:16"):  # these need the most shared memory
    qspec, parts, _ = quantized(scheme, (64, 1024), "cpu", rank=8)
    kernels = TritonMatmul(qspec, weight.device, gpu, ExpertStrides())
    kernels.pipelined_gemm(weight.new_zeros(512, 1024), 512, parts, weight.new_zeros(64))
qspec, parts, _ = quantized("nf4", (64, 1024), "cpu")
Matmul(qspec, weight.device, gpu).routed(weight, torch.zeros(16, dtype=torch.int32), stacked([parts] * 2), False)

grid, runs, error_weights = TrellisGrid(3), torch.zeros(1, 2, 64), torch.ones(1, 64, dtype=torch.int32)
trellis_ops.encode_with_feedback(runs, runs, runs, error_weights, grid)
qspec, parts, _ = random_trellis(grid.bits, (64, 1024), "cpu", column_scale=True, rank=8)
trellis_ops.dequantize(parts.codes, 1024, grid, parts.scale.float(), weight.dtype)
kernels = TritonTrellisMatmul(qspec, weight.device, gpu, ExpertStrides())
kernels.gemv(weight[:1], 1, parts, None, None)
kernels.gemm(weight.new_zeros(128, 1024), 128, parts, None)
edges = torch.zeros(2, dtype=torch.int64)
kernels.grouped_gemm(weight[:1], stacked([parts]), edges[:1], edges[:1], edges)

steps = TritonSwitchBack(gpu)
for rowwise in (False, True):
    steps.round_weight(weight, steps.weight_scales(weight, rowwise), transposed=rowwise)
steps.dequantize_per_token(weight.to(torch.int8), torch.ones(16), weight.dtype)

moment = torch.zeros_like(weight, dtype=torch.uint8), torch.zeros(64)
optim_ops.update(UpdateStep("adam", Hyperparameters(0.1), 1), weight, weight, [moment] * 2)
optim_ops.update(
    UpdateStep("lion", Hyperparameters(0.1), 1, True, 1.0, torch.ones(())),
    float_weight[0, :5],
    float_weight[0, :5],
    [(float_weight, None)],
)
