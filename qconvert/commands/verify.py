"""`verify`: recompute everything from the bytes on disk, and list what is wrong."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.inputs import names_self
from qconvert.calibration.samples import Samples
from qconvert.checkpoint.pipeline import was_pipeline
from qconvert.checkpoint.source import PathLike, local_path, locate
from qconvert.commands.hub_notes import with_hub_notes
from qconvert.commands.pipelines.reading import verify_pipeline
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.execution.context import RunContext, open_run
from qconvert.execution.scheduler import Progress
from qconvert.planning.recipe import check_option
from qconvert.readers.source import require_no_base
from qconvert.reports import card, page
from qconvert.reports.quality import expected_loss_warning
from qconvert.reports.report import VerifyReport
from qconvert.targets.runtimes import RUNTIMES
from qconvert.verification.kinds import output_check_command
from qconvert.verification.model import verify_model
from qconvert.verification.options import OutputOptions, VerifyOptions
from qconvert.verification.outputs.limits import flag, require_applicable
from qconvert.verification.outputs.verdict import with_outputs

if TYPE_CHECKING:
    import torch


@with_hub_notes
def verify(
    path: PathLike,
    original: PathLike | None = None,
    *,
    base: PathLike | None = None,
    max_error: float | None = None,
    text: PathLike | None = None,
    samples: PathLike | Iterable[object] | None = None,
    column: str | None = None,
    model: torch.nn.Module | None = None,
    max_samples: int | None = None,
    max_kl: float | None = None,
    min_similarity: float | None = None,
    min_agreement: float | None = None,
    max_output_error: float | None = None,
    report: PathLike | None = None,
    update_card: bool = False,
    runtime: str | None = None,
    tensor_parallel: int | None = None,
    device: str | torch.device = "auto",
    ray: str | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Check a checkpoint that any tool quantized, and with `original` measure every tensor against its source.

    Failures are listed in the result's `problems`, and make `ok` false. `max_error` replaces each scheme's limit on
    a tensor's relative error. With `text` (a file, a dataset or "self") or `samples` (a path, or batches for the
    module `model`), both models are run, and the `max_` and `min_` keywords limit how far their outputs may differ.
    `original` may be a LoRA adapter, and `base` its base model. `report` names an HTML page to write.
    `update_card` adds the measured outputs to the model card, if every check passes. Raises QConvertError on bad input.
    """
    given = {"max_kl": max_kl, "min_similarity": min_similarity, "min_agreement": min_agreement}
    limits = {
        key: value for key, value in (given | {"max_output_error": max_output_error}).items() if value is not None
    }
    _check_limits(limits if max_error is None else limits | {"max_error": max_error})
    others = {"column": column, "max_samples": max_samples, "update_card": update_card or None}
    _check_combination(text, samples, model, {**limits, **others})
    for keyword, value in (("max_error", max_error), ("base", base), ("text", text), ("samples", samples)):
        if value is not None and original is None:
            raise QConvertError(f"{flag(keyword)} needs the original to measure against: qconvert verify OUT ORIGINAL.")
    check_option("max_samples", max_samples, int, low=1)
    check_option("runtime", runtime, str, among=RUNTIMES)
    check_option("tensor_parallel", tensor_parallel, int, low=1)
    with explained_os_errors(), open_run(device, ray, progress) as run:
        if file := None if report is None else local_path(report):
            page.check_file(file)
        outputs = None
        if text is not None or samples is not None:
            outputs = OutputOptions(_inputs(text, samples, column), limits, max_samples, bool(file), model)
        options = VerifyOptions(max_error, outputs, bool(file), runtime, tensor_parallel, base)
        verify_any = _verify_pipeline if was_pipeline(path := locate(path)) else verify_model
        if update_card:
            card.require_editable(path)
        result = verify_any(path, original, options, run)
        if update_card and result.ok and result.outputs:
            card.add_outputs(path, result.outputs)
            result = replace(result, notes=[*result.notes, "The model card now gives the measured outputs."])
        if result.outputs is None:
            result = replace(result, notes=[*result.notes, *expected_loss_warning(result.tensors)])
        if file:
            page.write(file, page.render(result))
    return result


def _verify_pipeline(path: Path, original: PathLike | None, options: VerifyOptions, run: RunContext) -> VerifyReport:
    source, outputs = None if original is None else locate(original), options.outputs
    if source:
        require_no_base(source, options.base)
    if outputs:
        require_applicable(outputs.limits, "diffusion")
        if outputs.model is not None or not (outputs.inputs is None or outputs.dataset):
            raise QConvertError(f"{path} is a pipeline, which runs on prompts. Give --text FILE, or --text self.")
    result = verify_pipeline(path, source, partial(verify_model, options=replace(options, outputs=None), run=run))
    if not (outputs and source):
        return replace(result, output_check=output_check_command(path, original, None) if result.ok else None)
    device = run.executor.device
    from qconvert.verification.outputs.diffusion import pipelines

    return with_outputs(result, pipelines(path, source, outputs.dataset, outputs.max_samples, device), outputs)


def _inputs(text: PathLike | None, samples: object, column: str | None) -> Samples | Iterable[object] | None:
    if isinstance(samples, str | os.PathLike):
        return Samples.read(samples, column)
    if text is not None and not names_self(text):
        dataset = TextDataset.read(text, column)
        return Samples("text", dataset.description, dataset)
    if column is not None:
        raise QConvertError("--column needs a dataset, from --text FILE or --samples PATH.")
    if isinstance(samples, Mapping | bytes) or hasattr(samples, "shape"):
        raise QConvertError("`samples` takes several batches. Put a single one in a list.")
    if not isinstance(samples, Iterable | None) and not hasattr(samples, "__getitem__"):
        raise QConvertError(f"`samples` takes a path or batches, not {samples!r}.")
    return samples  # type: ignore[return-value]


def _check_limits(limits: Mapping[str, object]) -> None:
    for keyword, limit in limits.items():
        highest, allowed = (1, "from 0 to 1") if keyword.startswith("min") else (math.inf, "0 or more")
        if not (isinstance(limit, int | float) and 0 <= limit <= highest):
            raise QConvertError(f"{flag(keyword)} must be a number, {allowed}, not {limit!r}.")


def _check_combination(text: object, samples: object, model: object, others: Mapping[str, object]) -> None:
    """`others` are the options that mean nothing unless the models are run."""
    if text is not None and samples is not None:
        raise QConvertError("Give --text or --samples, not both.")
    if model is not None and samples is None:
        raise QConvertError("`model` needs `samples`, the batches to run it on.")
    for keyword, value in others.items() if text is None and samples is None else ():
        if value is not None:
            raise QConvertError(f"{flag(keyword)} needs --text or --samples, to run the models on.")
