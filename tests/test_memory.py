import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import child_environment, llama_config, llama_tensors, write_folder

SCRIPT = """
import sys, qconvert
report = qconvert.quantize(sys.argv[1], device="cpu")
assert qconvert.verify(report.path, sys.argv[1], device="cpu").ok
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_times_the_layers_take_no_more_memory():
    """The larger source is 260 MB, which would show if it were held: the whole process takes about 300 MB."""
    peaks = []
    for layers in (2, 20):
        config = llama_config(layers, hidden=768, inner=2048)
        source = write_folder(Path(f"layers-{layers}"), llama_tensors(config), config)
        peaks.append(int(subprocess.check_output([sys.executable, "-c", SCRIPT, source], env=child_environment())))
    assert peaks[1] <= 1.2 * peaks[0]
