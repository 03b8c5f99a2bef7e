"""Compile, for a named GPU and without one, every launch that a range of conversions makes: compile_kernels.py 90

It runs in a process of its own, because Triton chooses between compiler and interpreter when it is imported.
"""

import sys
from dataclasses import replace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from qconvert.kernels import accelerated
from qconvert.passes.balance import column_scales
from qconvert.passes.rounding import round_plainly, round_searched
from qconvert.schemes.presets import parse_scheme


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(program, count, *arguments, **constants):
    kernel = program.warmup(*arguments, grid=(count,), **constants)
    assert kernel.asm["cubin"]
    assert f".target sm_{sys.argv[1]}" in kernel.asm["ptx"]
    print(program.__name__)


driver.set_active(AbsentGpu())
accelerated.launch = compile_only
weight = torch.zeros(16, 1024, dtype=torch.bfloat16)
schemes = [parse_scheme(name) for name in ("nf4", "int8-row", "int8-global", "mxfp4", "fp5-e2m3:5x7")]
for scheme in (*schemes, replace(parse_scheme("int4"), scale="F16")):
    round_plainly(weight, scheme, accelerated).decode(accelerated, torch.bfloat16)
    round_searched(weight, scheme, accelerated, seed=1)
column_scales(weight, accelerated)
accelerated.compare(weight, weight.float())
