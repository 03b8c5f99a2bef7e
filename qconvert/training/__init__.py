"""Low-precision training: 8-bit optimizers, quantized training layers and `tune`."""

from qconvert.training.layers.blockwise import BlockQuantizedLinear, Precision
from qconvert.training.layers.exporting import for_evaluation, save_quantized
from qconvert.training.layers.recording import Recorder
from qconvert.training.layers.swapping import use_block_quantized, use_switchback
from qconvert.training.layers.switchback import SwitchBackLinear
from qconvert.training.optimizers import SGD, Adagrad, Adam, AdamW, AdEMAMix, Lion, RMSprop
from qconvert.training.tuning.command import tune

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adagrad",
    "Adam",
    "AdamW",
    "BlockQuantizedLinear",
    "Lion",
    "Precision",
    "RMSprop",
    "Recorder",
    "SwitchBackLinear",
    "for_evaluation",
    "save_quantized",
    "tune",
    "use_block_quantized",
    "use_switchback",
]
