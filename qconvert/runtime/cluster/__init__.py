"""Doing a run's jobs on a Ray cluster. Ray is imported only for that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from qconvert.errors import QConvertError, require_extra
from qconvert.runtime.device_names import device_names
from qconvert.runtime.executor import Executor, LocalExecutor

if TYPE_CHECKING:
    import torch


@contextmanager
def executor_for(device: str | torch.device, ray: str | None) -> Iterator[Executor]:
    """Those that `--device` and `--ray` name. Nothing is started before it is needed."""
    if ray is None:
        yield LocalExecutor(device_names(device))
        return
    require_extra("ray", "--ray")
    if str(device) not in ("auto", "cpu", "cuda"):
        raise QConvertError(f"Ray deals out the cards, so with --ray, --device is auto, cpu or cuda, not '{device}'.")
    from qconvert.runtime.cluster.connection import checked_address
    from qconvert.runtime.cluster.driver import RayExecutor

    with ExitStack() as ending:
        yield RayExecutor(checked_address(ray), str(device), ending)
