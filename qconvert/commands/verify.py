"""`verify`: recompute everything from the bytes on disk, and list what is wrong."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.pipeline import was_pipeline
from qconvert.checkpoint.source import PathLike, locate
from qconvert.commands.pipelines.reading import verify_pipeline
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.execution.context import open_run
from qconvert.execution.scheduler import Progress
from qconvert.planning.recipe import check_option
from qconvert.reports import page
from qconvert.reports.report import VerifyReport
from qconvert.targets.runtimes import RUNTIMES
from qconvert.verification.model import verify_model
from qconvert.verification.options import VerifyOptions

if TYPE_CHECKING:
    import torch


def verify(
    path: PathLike,
    original: PathLike | None = None,
    *,
    max_error: float | None = None,
    text: PathLike | None = None,
    max_kl: float | None = None,
    report: PathLike | None = None,
    runtime: str | None = None,
    tensor_parallel: int | None = None,
    device: str | torch.device = "auto",
    ray: str | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Check a checkpoint that any tool quantized, and with `original` measure every tensor against its source.

    Failures are listed in the result's `problems`, and make `ok` false. `max_error` replaces each scheme's limit on
    a tensor's relative error. With the file `text`, both models are run on it, and `max_kl` limits their KL
    divergence. `report` names an HTML page to write. Raises QConvertError on bad input.
    """
    _check_options(original, max_error, text, max_kl)
    check_option("runtime", runtime, str, among=RUNTIMES)
    check_option("tensor_parallel", tensor_parallel, int, low=1)
    with explained_os_errors(), open_run(device, ray, progress) as run:
        if report is not None:
            page.check_file(Path(report))
        options = VerifyOptions(
            max_error, None if text is None else Path(text), max_kl, report is not None, runtime, tensor_parallel
        )
        verify_one = partial(verify_model, options=options, run=run)
        if not was_pipeline(path := locate(path)):
            result = verify_one(path, original)
        elif text is not None:
            raise QConvertError(f"--text runs language models, and {path} is a pipeline.")
        else:
            result = verify_pipeline(path, None if original is None else locate(original), verify_one)
        if report is not None:
            page.write(Path(report), page.render(result))
    return result


def _check_options(original: object, max_error: float | None, text: object, max_kl: float | None) -> None:
    for flag, limit in (("--max-error", max_error), ("--max-kl", max_kl)):
        if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
            raise QConvertError(f"{flag} must be a number, 0 or more, not {limit!r}.")
    if max_kl is not None and text is None:
        raise QConvertError("--max-kl needs --text FILE, to run the models on.")
    for flag, value in (("--max-error", max_error), ("--text", text)):
        if value is not None and original is None:
            raise QConvertError(f"{flag} needs the original to measure against: qconvert verify OUT ORIGINAL.")
