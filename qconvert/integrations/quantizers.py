"""What the quantizers for transformers and diffusers have in common. Free of torch and of both libraries."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from qconvert.checkpoint.source import PathLike
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.readers.checkpoint import QuantizedCheckpoint, open_quantized

NOT_SAVED = (
    "save_pretrained does not write qconvert's quantized layers, only adapters on top of them. Copy the converted "
    "folder, or call qconvert.dequantize_model(model) and save the float model."
)
_opened: ContextVar[QuantizedCheckpoint | None] = ContextVar("opened", default=None)


def require_converted(pre_quantized: bool) -> None:
    if not pre_quantized:
        raise QConvertError("qconvert does not quantize a model as it loads. Convert it first, with qconvert.quantize.")


@contextmanager
def loading_from(converted: QuantizedCheckpoint) -> Iterator[None]:
    """Have quantizers take this checkpoint, whichever files their library finds."""
    token = _opened.set(converted)
    try:
        yield
    finally:
        _opened.reset(token)


def checkpoint_of(files: Sequence[PathLike] | None) -> QuantizedCheckpoint:
    if converted := _opened.get():
        return converted
    if not files:
        raise QConvertError("A converted model loads from its files, not from a state dict.")
    with explained_os_errors():
        converted = open_quantized(files[0])
    converted.require_intact()
    return converted
