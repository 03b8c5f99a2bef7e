"""The human-readable summary that each command prints."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from qconvert._os import shell_command
from qconvert.formatting import format_bytes, plural, shell_path
from qconvert.reports.catalogue import SchemeInfo
from qconvert.reports.report import QuantizeReport, Report, TensorReport, TuneReport
from qconvert_cli.terminal import console, escaped


def print_line(label: str, text: object, style: str = "") -> None:
    console().print(Text.assemble((f"  {label:<10}", "bold"), escaped(text, style)), soft_wrap=True)


def print_lines(label: str, texts: Iterable[object], style: str = "") -> None:
    for index, text in enumerate(texts):
        print_line("" if index else label, text, style)


def print_title(text: str, style: str = "bold") -> None:
    console().print(escaped(text, style), soft_wrap=True)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int]) -> None:
    table = Table(box=None, header_style="bold", pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(escaped, row))
    terminal = console()
    with terminal.capture() as captured:
        terminal.print(table)
    print(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE))


def _tensor_table(report: Report) -> None:
    """Print a table in which tensors that differ only in a layer or expert number share a row."""
    groups: dict[tuple[str, ...], list[TensorReport]] = defaultdict(list)
    for t in report.tensors:
        outcome = t.scheme or (f"kept: {t.kept}" if t.kept else "")
        shape = " x ".join(map(str, t.source.shape))
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", t.name), shape, t.source.dtype, t.role, outcome].append(t)
    rows = []
    for (pattern, *columns, outcome), group in groups.items():
        bits = f"{group[0].bits_per_weight:.2f}" if group[0].scheme else ""
        errors = [f"{tensor.error.relative:.4f}" for tensor in group if tensor.error]
        stored = format_bytes(sum(tensor.stored_bytes for tensor in group))
        name = pattern if len(group) > 1 else group[0].name
        rows.append((name, len(group), *columns, stored, outcome, bits, max(errors, default="")))
    headings = ("Tensor", "Count", "Shape", "Dtype", "Role", "Size", "Scheme" if report.layout else "Default action")
    shown = len(headings) + bool(report.layout) + bool(report.error)
    _table((*headings, "Bits", "Error")[:shown], (row[:shown] for row in rows), right=(1, 5, 7, 8))


def _sizes(report: Report) -> None:
    ratio = report.source_bytes / max(1, report.stored_bytes)
    change = f"{ratio:.2f}x smaller" if ratio >= 1 else "larger than before"
    print_line("Size", f"{format_bytes(report.source_bytes)} -> {format_bytes(report.stored_bytes)}, {change}")
    schemes = ", ".join(f"{n} as {name}" for name, n in Counter(t.scheme for t in report.quantized).most_common())
    if report.quantized:
        print_line(
            "Quantized",
            f"{report.quantized_share:.1%} of the bytes, at {report.bits_per_weight:.3f} bits per weight: {schemes}",
        )
    kept = [
        f"{reason}: {plural(len(group), 'tensor')}, {format_bytes(sum(tensor.stored_bytes for tensor in group))}"
        for reason, group in report.kept().items()
    ]
    print_lines("Kept", kept)


def print_errors(report: Report) -> None:
    if (error := report.error) and not error.relative:
        print_line("Error", "none")
    elif error:
        metrics = f"SNR {error.snr_db:.1f} dB, cosine {error.cosine:.5f}, max abs {error.largest:.3g}"
        print_line("Error", f"{error.relative:.4f} relative, {metrics}")
        worst = [
            f"{t.error.relative:.4f}{'' if t.limit is None else f' (limit {t.limit:.4f})'}  {t.name}"
            for t in report.worst()
            if t.error
        ]
        print_lines("Worst", worst)
        tensor = next(t for t in report.quantized if t.error and t.error.worst_row_relative is error.worst_row_relative)
        print_line("Worst row", f"{error.worst_row_relative:.4f}  row {error.worst_row} of {tensor.name}")
    if outputs := [(t.output_error, t.name) for t in report.quantized if t.output_error is not None]:
        (median, _), (highest, name) = sorted(outputs)[len(outputs) // 2], max(outputs)
        print_line("Outputs", f"{median:.4f} median relative error of layer outputs, worst {highest:.4f} in {name}")


def print_notes(report: Report) -> None:
    print_lines("Note", report.notes, "yellow")


def _verify_command(report: Report, original: str, base: str | None = None) -> None:
    words = ["qconvert", "verify", shell_path(report.path), shell_path(original)]
    print_line("Verify", shell_command([*words, "--base", shell_path(base)] if base else words))


def quantized(report: QuantizeReport, source: str, base: str | None) -> None:
    if report.dry_run:
        _tensor_table(report)
        print_title(f"Would write {report.path} in the {report.layout} layout")
    else:
        print_title(f"Wrote {report.path} in {report.seconds:.1f} s ({report.device})", "bold green")
    _sizes(report)
    if report.layout == "gguf" and report.file_bytes:
        print_line("File", f"{format_bytes(report.file_bytes)}, with its metadata")
    if found := report.divergence:
        print_line("Held out", f"KL {found.kl:.3g}, over {found.tokens:,} tokens")
    print_errors(report)
    print_notes(report)
    if not report.dry_run and report.layout:
        _verify_command(report, source, base)
        print_lines("Load", report.loading)


def tuned(report: TuneReport, original: str) -> None:
    if report.ok:
        print_title(f"Wrote {report.path} in {report.seconds:.1f} s ({report.device})", "bold green")
        change = f"{report.kl_before:.4f} -> {report.kl_after:.4f}, after {plural(report.steps, 'step')}"
        print_line("Held out", f"KL {change}, over {report.held_back_tokens:,} tokens")
        _sizes(report)
        print_errors(report)
    else:
        print_title(f"Nothing was written: training did not improve on {report.path}", "bold red")
        print_line("Held out", f"KL {report.kl_before:.4g}, over {report.held_back_tokens:,} tokens")
        print_line("Try", "more text, a lower --learning-rate, or --train-weights")
    print_notes(report)
    if report.ok:
        _verify_command(report, original)


def inspected(report: Report) -> None:
    _tensor_table(report)
    kind = f"the {report.layout} layout" if report.layout else "as stored"
    values = sum(tensor.source.size for tensor in report.tensors)
    print_title(f"{report.path}: {plural(len(report.tensors), 'tensor')}, {values:,} values, {kind}")
    if report.layout:
        _sizes(report)
        print_errors(report)
    else:
        print_line("Size", format_bytes(report.stored_bytes))
    print_notes(report)


def dequantized(report: Report) -> None:
    print_title(
        f"Wrote {report.path}: {plural(len(report.tensors), 'tensor')}, {format_bytes(report.stored_bytes)}",
        "bold green",
    )
    print_notes(report)


def schemes(entries: Sequence[SchemeInfo], gguf_mixes: dict[str, str]) -> None:
    rows = [
        (
            e.name,
            f"{e.bits_per_weight:.2f}",
            f"{e.typical_error:.4f}" if e.typical_error else "",
            ", ".join(e.layouts),
            e.about,
        )
        for e in entries
    ]
    _table(("Scheme", "Bits", "Error", "Layouts", "Description"), rows, right=(1, 2))
    console().print(
        "Bits per weight and relative error are for a Gaussian matrix with 4096 columns and the default method.\n"
        "Name any 3- to 7-bit float by its exponent and mantissa bits: fp6-e3m2 (signed), fp6-e3m3 (unsigned).\n"
        "NAME:BLOCK sets which weights share a scale: int4:128, int4:row, int4:column, int4:tensor, int4:32x32.\n"
        "In the mlx layout, int4 means affine4, and likewise for the other widths.\n"
        "In the gguf layout, --set and --embeddings take the types above, and -s takes one of these mixes of them.\n"
    )
    _table(("GGUF mix", "Description"), list(gguf_mixes.items()), right=())
