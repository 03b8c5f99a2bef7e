"""Quantize model checkpoints, verify the result, and load it.

The names in `__all__` are the public interface. Everything else in this package is private.
Importing it does not import torch.
"""

from qconvert.conversion import quantize
from qconvert.errors import IntegrityError, QConvertError
from qconvert.loading import load_state_dict
from qconvert.verification import verify
from qconvert.version import __version__

__all__ = ["IntegrityError", "QConvertError", "__version__", "load_state_dict", "quantize", "verify"]
