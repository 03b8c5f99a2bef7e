"""The summary that `verify` prints."""

from qconvert.formatting import plural
from qconvert.reports.report import VerifyReport
from qconvert_cli.summaries import print_errors, print_line, print_notes, print_title

_PROBLEMS_SHOWN = 20


def verified(report: VerifyReport) -> None:
    if report.ok:
        what = "are intact and within their error limits" if report.compared else "are intact"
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
    if text := report.divergence:
        print_line("Text", f"KL {text.kl:.4f}, top-1 agreement {text.top1_agreement:.1%}, over {text.tokens:,} tokens")
        print_line("", f"perplexity {text.original_perplexity:.2f} -> {text.perplexity:.2f}")
    print_notes(report)
