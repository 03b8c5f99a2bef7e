import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import llama_config, llama_tensors, write_folder
from tests.support.optional import require
from tests.support.paths import child_environment
from tests.support.tiny_models import convert

transformers = require("transformers")

SCRIPT = """
import sys, torch, transformers, qconvert

def status(key):
    return int(open("/proc/self/status").read().split(key)[1].split()[0]) * 1024

def load_into(path):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path))
    return qconvert.load_into(model, path)

models = []
for load in (load_into, qconvert.from_pretrained):
    load(sys.argv[1])  # imports what it needs
    before = status("VmRSS:")
    models.append(load(sys.argv[2]))
    print(status("VmHWM:") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_peaks_near_the_size_of_the_file():
    """The file is 37 MB, and the float model would be 143 MB."""
    paths = []
    for name, sizes in (("small", {}), ("large", {"layers": 11, "hidden": 768, "inner": 2048})):
        config = llama_config(**sizes) | {"dtype": "bfloat16"}
        paths.append(convert(write_folder(Path(name, "original"), llama_tensors(config), config), balance=False))
    peaks = subprocess.check_output([sys.executable, "-c", SCRIPT, *paths], env=child_environment()).split()
    size = (paths[1] / "model.safetensors").stat().st_size
    assert len(peaks) == 2 and all(int(peak) < 1.25 * size for peak in peaks)
