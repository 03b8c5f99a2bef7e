"""Results as Markdown, ready for docs/benchmarks.md."""

from collections.abc import Iterable, Sequence


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as it is computed, because one row can take minutes."""
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
