"""KL divergence from the original model, beside the peers. docs/benchmarks.md gives the method."""

import argparse
import importlib.util
import random
import sysconfig
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import qconvert
from benchmarks.accuracy_peers import BASELINE, PEERS
from benchmarks.calibration_peers import CALIBRATING_PEERS
from benchmarks.table import print_table, verdict
from qconvert.checkpoint.source import open_checkpoint
from qconvert.planning.plan import make_plan
from qconvert.planning.recipe import CalibrationConfig, Recipe
from qconvert.reports.report import TuneReport
from qconvert.runtime.device import open_device
from qconvert.training import tune
from qconvert.verification.divergence import Evaluator, divergence
from qconvert.weights.views import from_matrix, to_matrix

CODE_MODULES = ("argparse", "difflib", "statistics", "pathlib", "dataclasses")
Row = tuple[str, ...]
Scores = tuple[float, float]

# Options, and where there is one the bar for SmolLM2-135M: bits, KL on the wiki text, KL on code.
RUNS: dict[str, tuple[dict[str, Any], tuple[float, float, float] | None]] = {
    "defaults": ({}, (4.2, 0.130, 0.135)),
    "--hadamard": ({"hadamard": True}, (4.2, 0.112, 0.130)),
    "--layout bnb": ({"layout": "bnb"}, (4.16, 0.168, 0.172)),
    "-s int4 --layout compressed-tensors": ({"scheme": "int4", "layout": "compressed-tensors"}, (4.32, 0.180, 0.180)),
    "-s int4 --rank 32": ({"scheme": "int4", "rank": 32}, (5.85, 0.130, 0.130)),
    "-s int3 --hadamard": ({"scheme": "int3", "hadamard": True}, (3.35, 0.60, 0.65)),
    "-s int8-row --activations int8 --hadamard": (
        {"scheme": "int8-row", "activations": "int8", "hadamard": True},
        (8.1, 0.009, 0.009),
    ),
    "--method rtn": ({"method": "rtn"}, None),
    "--no-balance": ({"balance": False}, None),
    "--layout awq": ({"layout": "awq"}, None),
    "--layout awq --method rtn": ({"layout": "awq", "method": "rtn"}, None),
    "-s nvfp4": ({"scheme": "nvfp4"}, None),
    "-s mxfp4": ({"scheme": "mxfp4"}, None),
    "-s int6": ({"scheme": "int6"}, None),
    "-s int8-row": ({"scheme": "int8-row"}, None),
    "-s fp8": ({"scheme": "fp8"}, None),
}
_SERVED = {"scheme": "int4", "layout": "compressed-tensors"}
_SERVED_FLAGS = "-s int4 --layout compressed-tensors --method"
# These calibrate on the text that --calibration names, unless they say otherwise.
CALIBRATED: dict[str, tuple[dict[str, Any], tuple[float, float, float] | None]] = {
    f"{_SERVED_FLAGS} awq": ({**_SERVED, "method": "awq"}, (4.32, 0.110, 0.120)),
    f"{_SERVED_FLAGS} gptq": ({**_SERVED, "method": "gptq"}, (4.32, 0.040, 0.090)),
    f"{_SERVED_FLAGS} gptq --calibration self": (
        {**_SERVED, "method": "gptq", "calibration": "self"},
        (4.32, 0.060, 0.072),
    ),
    "--hadamard --method gptq": ({"hadamard": True, "method": "gptq"}, (4.2, 0.026, 0.055)),
    "-s int3 --hadamard --method gptq": ({"scheme": "int3", "hadamard": True, "method": "gptq"}, (3.35, 0.130, 0.30)),
    "--method search": ({}, None),
    "-s int4 --rank 32 --method search": ({"scheme": "int4", "rank": 32}, None),
    "--target-bits 3.7 --method search": ({"target_bits": 3.7}, None),
}
# The conversion, the options of `tune`, and the bar: the share of the KL on the wiki text that may be left.
TUNED: dict[str, tuple[dict[str, Any], dict[str, Any], float | None]] = {
    "defaults, tune": ({}, {}, 2 / 3),
    "defaults, tune --train-weights": ({}, {"train_weights": True}, None),
    "defaults, tune --calibration self": ({}, {"calibration": "self"}, None),
    "-s int3, tune": ({"scheme": "int3"}, {}, 1 / 2),
    "-s int3, tune --train-weights": ({"scheme": "int3"}, {"train_weights": True}, None),
}
BUDGET = "--target-bits 3.7"
ROWS = (*PEERS, *RUNS, BUDGET, *CALIBRATING_PEERS, *CALIBRATED)
STOCK_LAYOUTS = ("bnb", "compressed-tensors")
"""Those that are measured as transformers itself loads them."""


class Bench:
    """One model, with its original's predictions on both texts."""

    def __init__(self, model: str, wiki: Path, code: Path | None) -> None:
        self._source = open_checkpoint(model)
        self._evaluator = Evaluator(self._source, open_device("auto").torch)
        library = Path(sysconfig.get_path("stdlib"))
        files = [code] if code else [library / f"{name}.py" for name in CODE_MODULES]
        texts = wiki.read_text(encoding="utf-8"), "".join(file.read_text(encoding="utf-8") for file in files)
        self._windows = [self._evaluator.windows(text, count) for text, count in zip(texts, (32, 16), strict=True)]
        self._weights = self._evaluator.original_weights()
        original = self._evaluator.model(self._weights)
        self._expected = [list(self._evaluator.predictions(original, windows)) for windows in self._windows]
        self.entries = [job.entry for job in make_plan(self._source, Recipe()).jobs if job.entry.qspec]

    def _score(self, model: Any) -> Scores:
        wiki, code = (
            divergence(expected, self._evaluator.predictions(model, windows)).kl
            for expected, windows in zip(self._expected, self._windows, strict=True)
        )
        return wiki, code

    def peer(self, name: str) -> Scores:
        """On the very tensors that qconvert quantizes."""
        weights = dict(self._weights)
        for record in self.entries:
            matrix = to_matrix(weights[record.name], record.view).to(self._evaluator.device, torch.float32)
            with torch.no_grad():
                weights[record.name] = from_matrix(PEERS[name][2](matrix).float().contiguous(), record)
        return self._score(self._evaluator.model(weights))

    def calibrating_peer(self, name: str, text: Path) -> Scores:
        """With as many windows as qconvert takes, all from the text."""
        windows = self._evaluator.windows(text.read_text(encoding="utf-8"), CalibrationConfig().windows)
        model = CALIBRATING_PEERS[name][1](_stock_model(self._source.path, "cpu"), self._source.path, windows)
        return self._score(model.to(self._evaluator.device, torch.float32))

    def bits(self, **options: Any) -> float:
        return qconvert.quantize(self._source.path, dry_run=True, **options).bits_per_weight or 0.0

    def ours(self, **options: Any) -> tuple[float, Scores]:
        """From the files on disk."""
        with tempfile.TemporaryDirectory() as scratch:
            report = qconvert.quantize(self._source.path, Path(scratch) / "model", **options)
            return report.bits_per_weight or 0.0, self._score(self._loaded(report.path, options))

    def tuned(self, options: Mapping[str, Any], **training: Any) -> tuple[Scores, Scores, TuneReport]:
        """A conversion before `tune`, and after it."""
        with tempfile.TemporaryDirectory() as scratch:
            rough = qconvert.quantize(self._source.path, Path(scratch) / "rough", **options).path
            report = tune(rough, self._source.path, Path(scratch) / "tuned", **training)
            before, after = (self._score(self._loaded(path, options)) for path in (rough, report.path))
            return before, after, report

    def _loaded(self, path: Path, options: Mapping[str, Any]) -> Any:
        device = self._evaluator.device
        # With float16 scales the stock loader gives float16 weights, which a float32 model cannot use.
        if options.get("layout") in STOCK_LAYOUTS and self.entries[0].source.dtype != "F16":
            return _stock_model(path, device)
        if options.get("activations"):  # only a model that stays quantized rounds them
            return qconvert.from_pretrained(path, dtype=torch.float32, device_map=device)
        return self._evaluator.model(qconvert.load_state_dict(path, dtype=torch.float32, device=device))


def _stock_model(path: Path, device: torch.device | str) -> Any:
    """In float32 throughout, like every other row."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, device_map=device)
    for module in model.modules():
        if hasattr(module, "compute_dtype"):  # a layer of bitsandbytes
            module.compute_dtype, module.support_avx512bf16_for_cpu = torch.float32, False
    return model


def _row(name: str, bits: float | str, scores: Scores, *rest: str) -> Row:
    return name, bits if isinstance(bits, str) else f"{bits:.3f}", *(f"{kl:#.3g}" for kl in scores), *rest


def _blind_mix(bench: Bench, bits: float, seed: int) -> dict[str, str]:
    """The default scheme, with tensors picked at random for int3 until it fits."""
    names = [record.name for record in bench.entries]
    random.Random(seed).shuffle(names)
    low, high = 1, len(names)
    while low < high:
        middle = (low + high) // 2
        fits = bench.bits(set=dict.fromkeys(names[:middle], "int3")) <= bits
        low, high = (low, middle) if fits else (middle + 1, high)
    return dict.fromkeys(names[:low], "int3")


def _rows(bench: Bench, names: Collection[str], calibration: Path | None) -> Iterator[Row]:
    for name in (name for name in PEERS if name in names):
        package, nominal, _ = PEERS[name]
        if importlib.util.find_spec(package):
            yield _row(name, nominal, bench.peer(name), "", "")
        else:
            yield name, nominal, "", "", "", "not installed"
    runs = dict(RUNS)
    if calibration:
        runs |= {name: ({"calibration": calibration} | options, bar) for name, (options, bar) in CALIBRATED.items()}
        for name, (package, _) in CALIBRATING_PEERS.items():
            if name in names and importlib.util.find_spec(package):
                yield _row(name, "4.31", bench.calibrating_peer(name, calibration), "", "")
    for name in (name for name in runs if name in names):
        options, bar = runs[name]
        bits, scores = bench.ours(**options)
        met = verdict(all(got <= limit for got, limit in zip((bits, *scores), bar, strict=True))) if bar else ""
        yield _row(f"qconvert {name}", bits, scores, " / ".join(map(str, bar or ())), met)
    if BUDGET in names:
        yield from _budget_rows(bench)


def _budget_rows(bench: Bench) -> Iterator[Row]:
    blind = [bench.ours(set=_blind_mix(bench, 3.7, seed)) for seed in range(3)]
    for seed, (bits, scores) in enumerate(blind):
        yield _row(f"qconvert, nf4 and int3 mixed at random ({seed + 1})", bits, scores, "", "")
    bits, scores = bench.ours(target_bits=3.7)
    better = all(ours < theirs for _, other in blind for ours, theirs in zip(scores, other, strict=True))
    yield _row(f"qconvert {BUDGET}", bits, scores, "the random mixes", verdict(better and 3.626 <= bits <= 3.7))


def run(model: str, wiki: Path, code: Path | None, calibration: Path | None, names: Collection[str] = ROWS) -> None:
    headings = ("Run", "Bits", "KL, wiki", "KL, code", "Bar", "")
    print_table(f"Accuracy: {model}", headings, _rows(Bench(model, wiki, code), names, calibration))


def run_tuning(model: str, wiki: Path, code: Path | None, calibration: Path) -> None:
    bench = Bench(model, wiki, code)

    def row(name: str) -> Row:
        options, training, bar = TUNED[name]
        before, after, report = bench.tuned(options, **{"calibration": calibration} | training)
        pairs = (f"{old:#.3g} -> {new:#.3g} ({new / old - 1:.0%})" for old, new in zip(before, after, strict=True))
        return name, *pairs, f"{report.seconds:.0f}", verdict(after[0] <= bar * before[0]) if bar else ""

    print_table(f"Tuning: {model}", ("Run", "KL, wiki", "KL, code", "Seconds", ""), map(row, TUNED))


def run_families(models: list[str], wiki: Path, code: Path | None) -> None:
    def row(model: str) -> Row:
        bench = Bench(model, wiki, code)
        theirs, (_, ours) = bench.peer(BASELINE), bench.ours()
        ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
        pairs = (" / ".join(f"{value:#.3g}" for value in pair) for pair in (theirs, ours, ratios))
        return model, *pairs, verdict(max(ratios) <= 1.03)

    print_table(
        "The defaults on other families: KL, wiki / code",
        ("Model", BASELINE, "qconvert", "Ratio", "Bar: 1.03"),
        map(row, models),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description="Some rows of the accuracy suite.")
    parser.add_argument("--row", action="append", choices=ROWS, required=True, help="as in --row='--layout bnb'")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--wiki", type=Path, required=True, help="the test split of WikiText-2, as one text file")
    parser.add_argument("--code", type=Path, help="a file of source code; by default five of this Python's modules")
    parser.add_argument("--calibration", type=Path, help="its validation split, for the calibrated rows")
    arguments = parser.parse_args()
    run(arguments.model, arguments.wiki, arguments.code, arguments.calibration, arguments.row)
