"""Quantize model checkpoints, verify the result, and run it.

The names in `__all__` are the public interface. Everything else in this package is private.
Importing it does not import torch. It lets transformers and diffusers open converted models.
"""

from qconvert.commands.load import dequantize_model, from_pretrained, generate, load_into, load_state_dict
from qconvert.commands.quantize import quantize
from qconvert.commands.verify import verify
from qconvert.errors import IntegrityError, QConvertError, QualityError
from qconvert.integrations.registration import register as _register
from qconvert.version import __version__

__all__ = [
    "IntegrityError",
    "QConvertError",
    "QualityError",
    "__version__",
    "dequantize_model",
    "from_pretrained",
    "generate",
    "load_into",
    "load_state_dict",
    "quantize",
    "verify",
]

_register()
