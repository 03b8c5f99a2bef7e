"""The summary that `verify` prints."""

from qconvert.formatting import plural
from qconvert.reports.outputs import OutputComparison
from qconvert.reports.quality import REFERENCE_KL, REFERENCE_SETUP
from qconvert.reports.report import VerifyReport
from qconvert_cli.summaries import print_errors, print_line, print_lines, print_notes, print_title

_PROBLEMS_SHOWN = 20


def verified(report: VerifyReport) -> None:
    if report.ok:
        what = "are intact and within their error limits" if report.compared else "are intact"
        what += ", and so are its outputs" * bool(report.outputs)
        print_title(f"OK: all {len(report.tensors)} tensors of {report.path} {what}", "bold green")
    else:
        print_title(f"FAILED: {report.path} has {plural(len(report.problems), 'problem')}", "bold red")
        if any(problem.kind == "original" for problem in report.problems):
            print_line("Cause", "This is not the original that was converted, or it has changed since.", "red")
        for problem in report.problems[:_PROBLEMS_SHOWN]:
            print_line(problem.kind, problem.message, "red")
        if hidden := report.problems[_PROBLEMS_SHOWN:]:
            print_line("", f"and {len(hidden)} more, which --json lists")
    print_errors(report)
    if report.outputs:
        _print_outputs(report.outputs)
    print_notes(report)
    if report.output_check:
        print_line("Next", "Only the weights were checked. To see whether the model is still good, run:")
        print_line("", report.output_check)


def _print_outputs(outputs: OutputComparison) -> None:
    print_line("Ran on", outputs.inputs)
    print_lines("Quality", (f"{label} {value}" for label, value in outputs.figures().items()))
    if outputs.steps:
        print_line("", "by timestep: " + ", ".join(f"{step.error:.4f} at {step.timestep:g}" for step in outputs.steps))
    if outputs.kind == "language":
        scores = ", ".join(f"{name} {kl:.3f}" for name, kl in REFERENCE_KL.items())
        print_lines("Compare", [f"KL of common formats, for {REFERENCE_SETUP}:", scores])
