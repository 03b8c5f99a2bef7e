"""Code shared by the transformers and diffusers quantizers. Imports neither library, nor torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from qconvert.checkpoint.source import PathLike
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.readers.checkpoint import open_quantized
from qconvert.readers.quantized import QuantizedCheckpoint

CANNOT_SAVE = (
    "save_pretrained does not write qconvert's quantized layers, only adapters on top of them. Copy the converted "
    "folder, or call qconvert.dequantize_model(model) and save the float model."
)
_current_checkpoint: ContextVar[QuantizedCheckpoint | None] = ContextVar("opened", default=None)


def require_pre_quantized(pre_quantized: bool) -> None:
    if not pre_quantized:
        raise QConvertError("qconvert does not quantize a model as it loads. Convert it first, with qconvert.quantize.")


@contextmanager
def loading_from(checkpoint: QuantizedCheckpoint) -> Iterator[None]:
    """Make the quantizers load this checkpoint, regardless of which files their library finds."""
    token = _current_checkpoint.set(checkpoint)
    try:
        yield
    finally:
        _current_checkpoint.reset(token)


def checkpoint_being_loaded(files: Sequence[PathLike] | None) -> QuantizedCheckpoint:
    if checkpoint := _current_checkpoint.get():
        return checkpoint
    if not files:
        raise QConvertError("A quantized checkpoint must be loaded from its files, not from a state dict.")
    with explained_os_errors():
        checkpoint = open_quantized(files[0])
    checkpoint.require_intact()
    return checkpoint
