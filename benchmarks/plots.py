"""Plots of the KL divergence against the file size. They need matplotlib."""

from pathlib import Path
from typing import Any


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def finish_axes(axes: Any, title: str) -> None:
    from matplotlib.ticker import LogLocator

    axes.set(title=title, xlabel="File size (MB)", ylabel="KL divergence (lower is better)", yscale="log")
    axes.yaxis.set(major_formatter="{x:g}", major_locator=LogLocator(subs=(1, 2, 5)))
    axes.minorticks_off()
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)


def save(figure: Any, file: Path) -> None:
    """The same results give the same SVG."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qconvert"}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
