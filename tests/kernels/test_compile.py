import subprocess
import sys

import pytest

from tests.support.paths import child_environment


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability, triton_kernels):
    environment = child_environment()
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-m", "tests.support.compile_kernels", capability]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    from qconvert.kernels.matmul import gluon_gemm, triton_trellis
    from qconvert.kernels.matmul import triton_kernels as matmul
    from qconvert.kernels.optim import triton_kernels as optim
    from qconvert.kernels.quantize import triton_affine, triton_balance
    from qconvert.kernels.quantize import triton_kernels as quantize
    from qconvert.kernels.switchback import triton_kernels as switchback
    from qconvert.kernels.trellis import triton_kernels as trellis

    modules = quantize, triton_affine, triton_balance, matmul, gluon_gemm, switchback, optim, trellis, triton_trellis
    public = {
        name
        for module in modules
        for name, member in vars(module).items()
        if name[0] != "_" and hasattr(member, "fn") and member.fn.__module__ == module.__name__
    }
    assert set(result.stdout.split()) == public | ({"wgmma_wait", "pdl"} if capability == "90" else set())
