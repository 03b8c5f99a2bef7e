"""Layouts: the ways in which quantized weights can be arranged in a file. A new one is one module and one row here."""

from qconvert.layouts.awq import Awq
from qconvert.layouts.awq_v2 import AwqV2
from qconvert.layouts.base import Layout
from qconvert.layouts.bnb import Bnb
from qconvert.layouts.comfyui import Comfyui
from qconvert.layouts.compressed_tensors import CompressedTensors
from qconvert.layouts.gptq import Gptq
from qconvert.layouts.native import Native

LAYOUTS: dict[str, Layout] = {
    layout.name: layout for layout in (Native(), Bnb(), CompressedTensors(), Awq(), AwqV2(), Gptq(), Comfyui())
}

__all__ = ["LAYOUTS", "Layout"]
