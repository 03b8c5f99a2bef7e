import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import child_environment


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_program_compiles(capability, triton_kernels):
    environment = child_environment()
    environment.pop("TRITON_INTERPRET", None)
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run([sys.executable, script, capability], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    programs = vars(triton_kernels.programs)
    assert set(done.stdout.split()) == {name for name in programs if name[0] != "_" and hasattr(programs[name], "fn")}
