"""Training layers for GPT-2's `Conv1D`, whose weight is [in, out]. Imported on demand, as it needs transformers."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from qconvert.checkpoint.entry import TRANSPOSED
from qconvert.training.layers.base import Layer
from qconvert.training.layers.blockwise import BlockQuantized
from qconvert.training.layers.switchback import SwitchBack


class _Transposed(Layer, Conv1D):  # type: ignore[misc]
    float_class = Conv1D
    view = TRANSPOSED
    __repr__ = nn.Module.__repr__


class SwitchBackConv1D(SwitchBack, _Transposed):
    pass


class BlockQuantizedConv1D(BlockQuantized, _Transposed):
    pass


CLASSES: dict[type[Layer], type[Layer]] = {SwitchBack: SwitchBackConv1D, BlockQuantized: BlockQuantizedConv1D}
