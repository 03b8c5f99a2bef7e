"""KL divergence against the size of the whole file, for qconvert, bitsandbytes, AutoRound and llama-quantize.

Each point is a JSON file in a folder, so that points can be measured in parallel and on several machines.
"""

import argparse
import fnmatch
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import qconvert
from benchmarks import plots
from benchmarks.accuracy import DEFAULT_MODEL, Bench
from benchmarks.accuracy_peers import BASELINE
from benchmarks.gguf_accuracy import Peers, weights_bytes
from benchmarks.table import print_table

GPTQ: dict[str, Any] = {"method": "gptq"}
MIXES = "Q2_K", "Q4_0", "IQ4_NL", "Q4_K_M", "Q6_K"
AUTO_ROUND = "AutoRound int4"


class Series(NamedTuple):
    legend: str
    style: str
    color: str
    points: dict[str, dict[str, Any]]
    """qconvert's options by label. For bitsandbytes and AutoRound, they give files with the same tensors as theirs."""


def _schemes(*names: str, **options: Any) -> dict[str, dict[str, Any]]:
    return {name: {"scheme": name, **options} for name in names}


def _sizes(*megabytes: int, **options: Any) -> dict[str, dict[str, Any]]:
    return {f"{size}MB": {"target_size": f"{size}MB", "embeddings": "auto", **options} for size in megabytes}


SERIES = {
    "bitsandbytes": Series("bitsandbytes NF4", "X", "0.1", {"NF4": {"layout": "bnb"}}),
    "autoround": Series(AUTO_ROUND, "P", "0.1", {"int4": {"layout": "compressed-tensors", "scheme": "int4"}}),
    "llama": Series("llama-quantize --imatrix", "s--", "0.5", _schemes(*MIXES)),
    "gguf": Series("qconvert GGUF --method gptq", "s-", "C2", _schemes(*MIXES, layout="gguf", **GPTQ)),
    "scalar": Series("qconvert -s SCHEME", "o:", "C0", _schemes("int3", "nf4", "int5", "int6")),
    "trellis": Series("qconvert -s trellis*", "^:", "C9", _schemes("trellis3", "trellis4")),
    "trellis-gptq": Series(
        "qconvert -s trellis* --method gptq", "^:", "C1", _schemes("trellis2", "trellis3", "trellis4", **GPTQ)
    ),
    "budget": Series("qconvert --target-size --embeddings auto", "o-", "C0", _sizes(70, 80, 100, 120)),
    "budget-gptq": Series(
        "the same with --method gptq --hadamard", "o-", "C3", _sizes(50, 65, 80, 100, 120, hadamard=True, **GPTQ)
    ),
}


def measure(bench: Bench, series: str, options: dict[str, Any], calibration: Path, peers: Peers) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        if series == "llama":
            path = peers.quantized(options["scheme"], with_imatrix=True)
        else:
            data: dict[str, Any] = {"calibration": calibration} if "method" in options else {}
            output = Path(scratch) / ("model.gguf" if options.get("layout") == "gguf" else "model")
            path = qconvert.quantize(bench.source.path, output, **options, **data).path
        if series == "autoround":
            wiki, code = bench.calibrating_peer(AUTO_ROUND, calibration)
        else:
            wiki, code = bench.peer(BASELINE) if series == "bitsandbytes" else bench.score(path)
        return {"bytes": weights_bytes(path), "wiki": wiki, "code": code}


def plot(results: dict[tuple[str, str], dict[str, float]], title: str, file: Path) -> None:
    axes = (figure := plots.new_figure(9, 6.5)).subplots()
    for key, series in SERIES.items():
        points = sorted((r["bytes"] / 1e6, r["wiki"], label) for (of, label), r in results.items() if of == key)
        axes.plot([p[0] for p in points], [p[1] for p in points], series.style, color=series.color, label=series.legend)
        for size, kl, label in points if "scheme" in next(iter(series.points.values())) and key != "autoround" else ():
            axes.annotate(label, (size, kl), (5, 2), textcoords="offset points", size=7, color=series.color)
    plots.finish_axes(axes, title)
    plots.save(figure, file)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.size_accuracy", description=__doc__)
    parser.add_argument("--results", type=Path, required=True, help="a folder for the points and for llama.cpp's files")
    parser.add_argument("--point", action="append", default=[], help=f"a glob of SERIES/LABEL: {', '.join(SERIES)}")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--wiki", type=Path, help="the test split of WikiText-2, as one text file")
    parser.add_argument("--calibration", type=Path, help="its validation split")
    parser.add_argument("--code", type=Path, help="a file of source code; by default five standard library modules")
    parser.add_argument("--peer-python", default=sys.executable, help="runs llama.cpp's convert script")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw")
    arguments = parser.parse_args()
    files = {(key, label): arguments.results / f"{key}-{label}.json" for key in SERIES for label in SERIES[key].points}
    if wanted := [point for point in files if any(fnmatch.fnmatch("/".join(point), glob) for glob in arguments.point)]:
        if not (arguments.wiki and arguments.calibration):
            parser.error("--point needs --wiki and --calibration")
        bench = Bench(arguments.model, arguments.wiki, arguments.code)
        peers = Peers(bench.source.path, arguments.results, arguments.calibration, arguments.peer_python)
        for key, label in wanted:
            result = measure(bench, key, SERIES[key].points[label], arguments.calibration, peers)
            files[key, label].write_text(json.dumps(result))
    results = {point: json.loads(file.read_text()) for point, file in files.items() if file.exists()}
    rows = (
        (*point, f"{r['bytes'] / 1e6:.1f}", f"{r['wiki']:#.3g}", f"{r['code']:#.3g}") for point, r in results.items()
    )
    print_table(f"Size and accuracy: {arguments.model}", ("Series", "Point", "MB", "KL, wiki", "KL, code"), rows)
    if arguments.plot:
        plot(results, arguments.model, arguments.plot)


if __name__ == "__main__":
    main()
