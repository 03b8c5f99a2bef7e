"""What `import qconvert` does to transformers and diffusers, each time in a new process."""

import subprocess
import sys

import pytest

from tests.support.optional import require
from tests.support.paths import child_environment
from tests.support.tiny_models import language_model

require("diffusers")

CHECK = """
from diffusers.quantizers import DiffusersAutoQuantizer
assert DiffusersAutoQuantizer.from_config({"quant_method": "qconvert"}).is_trainable
model = transformers.AutoModelForCausalLM.from_pretrained("converted")
assert "QuantizedLinear" in repr(model)
"""
AFTER = """
import sys, qconvert
assert not {"torch", "triton", "numpy", "transformers", "diffusers"} & sys.modules.keys()
import transformers
"""
BEFORE = """
import sys, diffusers.quantizers, transformers
try:
    transformers.AutoModelForCausalLM.from_pretrained("converted", ignore_mismatched_sizes=True)
except OSError as error:
    assert "import qconvert before" in str(error) and "qconvert" not in sys.modules
else:
    sys.exit("It loaded without qconvert.")
import qconvert
"""


@pytest.mark.parametrize("script", [AFTER, BEFORE], ids=["after", "before"])
def test_the_libraries_may_be_imported_before_or_after(script):
    language_model("mixtral")
    subprocess.run([sys.executable, "-c", script + CHECK], env=child_environment(), check=True)
