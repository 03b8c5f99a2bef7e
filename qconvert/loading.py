"""`load_state_dict`: back to ordinary tensors, in memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qconvert.checkpoint.source import PathLike
from qconvert.containers.safetensors import DTYPE_NAMES
from qconvert.converted import open_converted
from qconvert.engine.crew import Crew
from qconvert.engine.startup import start_device
from qconvert.errors import QConvertError, explained_os_errors

if TYPE_CHECKING:
    import torch


def load_state_dict(
    path: PathLike, *, dtype: torch.dtype | None = None, device: str | torch.device = "cpu"
) -> dict[str, torch.Tensor]:
    """Decode a converted checkpoint into ordinary tensors, under the source's names and shapes.

    Floats come back in the source's dtype, or in `dtype`. Raises IntegrityError if a checksum fails or
    a tensor is missing.
    """
    if dtype is not None and (isinstance(dtype, str) or str(dtype).removeprefix("torch.") not in DTYPE_NAMES):
        raise QConvertError(f"dtype must be None or one of torch.{', torch.'.join(DTYPE_NAMES)}, not {dtype!r}.")
    with explained_os_errors():
        converted = open_converted(path)
        converted.require_sound()
        opened = start_device(device)
        from qconvert.engine.reader import Reader

        reader, records = Reader(converted, opened), converted.records
        with Crew(0, None) as crew:
            tensors = crew.start(
                lambda r: reader.tensor(r, dtype), records.values(), lambda r: r.source.nbytes, opened.threads
            )()
        opened.wait()
        return dict(zip(records, tensors, strict=True))
