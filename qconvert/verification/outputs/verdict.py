"""Runs a prepared output check, and adds its result to a report. Does not import torch."""

from collections.abc import Callable
from dataclasses import replace

from qconvert.errors import QConvertError
from qconvert.reports.outputs import OutputComparison
from qconvert.reports.quality import large_kl_warning
from qconvert.reports.report import Divergence, VerifyReport
from qconvert.verification.options import OutputOptions
from qconvert.verification.outputs.limits import broken_limits

Measured = OutputComparison | tuple[OutputComparison, Divergence]

_STILL_RUNS = ("error", "kept", "config", "runtime")
"""The kinds of problem that leave the files intact, so that running the models shows how much they matter."""


def with_outputs(report: VerifyReport, check: Callable[[], Measured], options: OutputOptions) -> VerifyReport:
    if any(problem.kind not in _STILL_RUNS for problem in report.problems):
        return replace(report, notes=[*report.notes, "The models were not run, since the files are not intact."])
    try:
        measured = check()
    except QConvertError as error:
        if not any(problem.kind == "config" for problem in report.problems):
            raise
        return replace(report, notes=[*report.notes, f"The outputs could not be compared. {error}"])
    outputs, divergence = measured if isinstance(measured, tuple) else (measured, None)
    return replace(
        report,
        outputs=outputs,
        divergence=divergence,
        problems=[*report.problems, *broken_limits(outputs, options.limits)],
        notes=[*report.notes, *options.notes, *large_kl_warning(divergence.kl if divergence else None)],
    )
