"""KL divergence from the original model, compared with other libraries. docs/benchmarks.md gives the method."""

import argparse
import importlib.util
import math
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
from benchmarks.evaluator import TextEvaluator, divergence
from benchmarks.table import print_table, verdict
from qconvert.checkpoint.source import open_checkpoint
from qconvert.execution.device import open_device
from qconvert.planning.plan import make_plan
from qconvert.planning.recipe import CalibrationConfig, Recipe
from qconvert.reports.report import TuneReport
from qconvert.training import tune
from qconvert.weights.views import from_matrix, to_matrix

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
CODE_MODULES = ("argparse", "difflib", "statistics", "pathlib", "dataclasses")
Row = tuple[str, ...]
Scores = tuple[float, float]

# Options, and an optional target that applies only to DEFAULT_MODEL: bits per weight, KL on WikiText, KL on code.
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
    "-s trellis3": ({"scheme": "trellis3"}, (3.17, 0.37, 0.39)),
    "-s trellis4": ({"scheme": "trellis4"}, None),
    "--method rtn": ({"method": "rtn"}, None),
    "--no-balance": ({"balance": False}, None),
    "--layout awq": ({"layout": "awq"}, None),
    "--layout awq --method rtn": ({"layout": "awq", "method": "rtn"}, None),
    "-s nvfp4": ({"scheme": "nvfp4"}, None),
    "-s mxfp4": ({"scheme": "mxfp4"}, None),
    "-s int6": ({"scheme": "int6"}, None),
    "-s int8-row": ({"scheme": "int8-row"}, None),
    "-s fp8": ({"scheme": "fp8"}, None),
    "--target-bits 4.17": ({"target_bits": 4.17}, None),
    "--max-kl 0.02": ({"max_kl": 0.02}, (7.0, 0.03, math.inf)),  # 7 bits a weight make 118 MB
}
_INT4 = {"scheme": "int4", "layout": "compressed-tensors"}
_INT4_FLAGS = "-s int4 --layout compressed-tensors --method"
# These calibrate on the text that --calibration names, unless they say otherwise.
CALIBRATED: dict[str, tuple[dict[str, Any], tuple[float, float, float] | None]] = {
    f"{_INT4_FLAGS} awq": ({**_INT4, "method": "awq"}, (4.32, 0.110, 0.120)),
    f"{_INT4_FLAGS} gptq": ({**_INT4, "method": "gptq"}, (4.32, 0.040, 0.090)),
    f"{_INT4_FLAGS} gptq --calibration self": (
        {**_INT4, "method": "gptq", "calibration": "self"},
        (4.32, 0.060, 0.072),
    ),
    "--hadamard --method gptq": ({"hadamard": True, "method": "gptq"}, (4.2, 0.026, 0.055)),
    "-s int3 --hadamard --method gptq": ({"scheme": "int3", "hadamard": True, "method": "gptq"}, (3.35, 0.130, 0.30)),
    "--layout compressed-tensors --activations int8 --method gptq": (
        {"layout": "compressed-tensors", "activations": "int8", "method": "gptq"},
        (8.1, 0.030, math.inf),
    ),
    **{
        f"-s trellis{bits} --method gptq": ({"scheme": f"trellis{bits}", "method": "gptq"}, (bits + 0.17, *limits))
        for bits, limits in {2: (0.31, 0.80), 3: (0.070, 0.155), 4: (0.018, 0.039)}.items()
    },
    "--method search": ({}, None),
    "-s int4 --rank 32 --method search": ({"scheme": "int4", "rank": 32}, None),
    "--target-bits 4.17 --method gptq --hadamard": ({"target_bits": 4.17, "method": "gptq", "hadamard": True}, None),
}
# The options of `quantize`, the options of `tune`, and the target: the fraction of the WikiText KL that may remain.
TUNED: dict[str, tuple[dict[str, Any], dict[str, Any], float | None]] = {
    "defaults, tune": ({}, {}, 2 / 3),
    "defaults, tune --train-weights": ({}, {"train_weights": True}, None),
    "defaults, tune --calibration self": ({}, {"calibration": "self"}, None),
    "-s int3, tune": ({"scheme": "int3"}, {}, 1 / 2),
    "-s int3, tune --train-weights": ({"scheme": "int3"}, {"train_weights": True}, None),
}
BUDGET = "--target-bits 3.7"
ROWS = (*PEERS, *RUNS, BUDGET, *CALIBRATING_PEERS, *CALIBRATED)
TRANSFORMERS_LAYOUTS = ("bnb", "compressed-tensors")
"""Layouts that are evaluated through transformers' own loader."""


class Bench:
    """One model, with the unquantized model's predictions on WikiText and on code."""

    def __init__(self, model: str, wiki: Path, code: Path | None) -> None:
        self.source = open_checkpoint(model)
        self._evaluator = TextEvaluator(self.source, open_device("auto").torch)
        stdlib = Path(sysconfig.get_path("stdlib"))
        files = [code] if code else [stdlib / f"{name}.py" for name in CODE_MODULES]
        texts = wiki.read_text(encoding="utf-8"), "".join(file.read_text(encoding="utf-8") for file in files)
        self._sequences = [self._evaluator.windows(text, count) for text, count in zip(texts, (32, 16), strict=True)]
        self._weights = self._evaluator.original_weights()
        original = self._evaluator.model(self._weights)
        self._expected = [list(self._evaluator.predictions(original, sequences)) for sequences in self._sequences]
        self.entries = [job.entry for job in make_plan(self.source, Recipe()).jobs if job.entry.qspec]

    def _score(self, model: Any) -> Scores:
        wiki, code = (
            divergence(expected, self._evaluator.predictions(model, sequences)).kl
            for expected, sequences in zip(self._expected, self._sequences, strict=True)
        )
        return wiki, code

    def score(self, path: Path) -> Scores:
        """Score the decoded weights of any checkpoint."""
        return self._score(self._loaded(path, {}))

    def peer(self, name: str) -> Scores:
        """Score another library on the same tensors that qconvert quantizes."""
        weights = dict(self._weights)
        for entry in self.entries:
            matrix = to_matrix(weights[entry.name], entry.view).to(self._evaluator.device, torch.float32)
            with torch.no_grad():
                weights[entry.name] = from_matrix(PEERS[name][2](matrix).float().contiguous(), entry)
        return self._score(self._evaluator.model(weights))

    def calibrating_peer(self, name: str, text: Path) -> Scores:
        """Score another library's calibrated method, with as many calibration sequences as qconvert uses."""
        sequences = self._evaluator.windows(text.read_text(encoding="utf-8"), CalibrationConfig().windows)
        model = CALIBRATING_PEERS[name][1](_transformers_model(self.source.path, "cpu"), self.source.path, sequences)
        return self._score(model.to(self._evaluator.device, torch.float32))

    def bits(self, **options: Any) -> float:
        return qconvert.quantize(self.source.path, dry_run=True, **options).bits_per_weight or 0.0

    def ours(self, **options: Any) -> tuple[float, Scores]:
        """Quantize, reload from disk, and return the bits per weight and the scores."""
        with tempfile.TemporaryDirectory() as scratch:
            report = qconvert.quantize(self.source.path, Path(scratch) / "model", **options)
            return report.bits_per_weight or 0.0, self._score(self._loaded(report.path, options))

    def tuned(self, options: Mapping[str, Any], **training: Any) -> tuple[Scores, Scores, TuneReport]:
        """Score a quantized model before and after `tune`."""
        with tempfile.TemporaryDirectory() as scratch:
            untuned = qconvert.quantize(self.source.path, Path(scratch) / "rough", **options).path
            report = tune(untuned, self.source.path, Path(scratch) / "tuned", **training)
            before, after = (self._score(self._loaded(path, options)) for path in (untuned, report.path))
            return before, after, report

    def _loaded(self, path: Path, options: Mapping[str, Any]) -> Any:
        device = self._evaluator.device
        # With float16 scales transformers loads float16 weights, which a float32 model cannot use.
        if options.get("layout") in TRANSFORMERS_LAYOUTS and self.entries[0].source.dtype != "F16":
            return _transformers_model(path, device)
        if options.get("activations"):  # only a model that stays quantized quantizes its activations
            return qconvert.from_pretrained(path, dtype=torch.float32, device_map=device)
        return self._evaluator.model(qconvert.load_state_dict(path, dtype=torch.float32, device=device))


def _transformers_model(path: Path, device: torch.device | str) -> Any:
    """Load with transformers, computing in float32 like every other row."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, device_map=device)
    for module in model.modules():
        if hasattr(module, "compute_dtype"):  # a bitsandbytes layer
            module.compute_dtype, module.support_avx512bf16_for_cpu = torch.float32, False
    return model


def _row(name: str, bits: float | str, scores: Scores, *rest: str) -> Row:
    return name, bits if isinstance(bits, str) else f"{bits:.3f}", *(f"{kl:#.3g}" for kl in scores), *rest


def _random_mix(bench: Bench, bits: float, seed: int) -> dict[str, str]:
    """Per-tensor overrides that switch randomly chosen tensors to int3 until the model fits in `bits`."""
    names = [entry.name for entry in bench.entries]
    random.Random(seed).shuffle(names)
    low, high = 1, len(names)
    while low < high:
        middle = (low + high) // 2
        fits = bench.bits(set=dict.fromkeys(names[:middle], "int3")) <= bits
        low, high = (low, middle) if fits else (middle + 1, high)
    return dict.fromkeys(names[:low], "int3")


def _rows(bench: Bench, names: Collection[str], calibration: Path | None, with_targets: bool) -> Iterator[Row]:
    for name in (name for name in PEERS if name in names):
        package, nominal, _ = PEERS[name]
        if importlib.util.find_spec(package):
            yield _row(name, nominal, bench.peer(name), "", "")
        else:
            yield name, nominal, "", "", "", "not installed"
    runs = dict(RUNS)
    if calibration:
        runs |= {
            name: ({"calibration": calibration} | options, target) for name, (options, target) in CALIBRATED.items()
        }
        for name, (package, _) in CALIBRATING_PEERS.items():
            if name in names and importlib.util.find_spec(package):
                yield _row(name, "4.31", bench.calibrating_peer(name, calibration), "", "")
    for name in (name for name in runs if name in names):
        options, target = runs[name]
        target = target if with_targets else None
        bits, scores = bench.ours(**options)
        met = verdict(all(got <= limit for got, limit in zip((bits, *scores), target, strict=True))) if target else ""
        yield _row(f"qconvert {name}", bits, scores, " / ".join(map(str, target or ())), met)
    if BUDGET in names:
        yield from _budget_rows(bench)


def _budget_rows(bench: Bench) -> Iterator[Row]:
    random_mixes = [bench.ours(set=_random_mix(bench, 3.7, seed)) for seed in range(3)]
    for seed, (bits, scores) in enumerate(random_mixes):
        yield _row(f"qconvert, nf4 and int3 mixed at random ({seed + 1})", bits, scores, "", "")
    bits, scores = bench.ours(target_bits=3.7)
    better = all(ours < theirs for _, other in random_mixes for ours, theirs in zip(scores, other, strict=True))
    yield _row(f"qconvert {BUDGET}", bits, scores, "the random mixes", verdict(better and 3.626 <= bits <= 3.7))


def run(model: str, wiki: Path, code: Path | None, calibration: Path | None, names: Collection[str] = ROWS) -> None:
    headings = ("Run", "Bits", "KL, wiki", "KL, code", "Target", "")
    rows = _rows(Bench(model, wiki, code), names, calibration, with_targets=model == DEFAULT_MODEL)
    print_table(f"Accuracy: {model}", headings, rows)


def run_tuning(model: str, wiki: Path, code: Path | None, calibration: Path) -> None:
    bench = Bench(model, wiki, code)

    def row(name: str) -> Row:
        options, training, target = TUNED[name]
        before, after, report = bench.tuned(options, **{"calibration": calibration} | training)
        pairs = (f"{old:#.3g} -> {new:#.3g} ({new / old - 1:.0%})" for old, new in zip(before, after, strict=True))
        return name, *pairs, f"{report.seconds:.0f}", verdict(after[0] <= target * before[0]) if target else ""

    print_table(f"Tuning: {model}", ("Run", "KL, wiki", "KL, code", "Seconds", ""), map(row, TUNED))


def run_families(models: list[str], wiki: Path, code: Path | None) -> None:
    def row(model: str) -> Row:
        bench = Bench(model, wiki, code)
        theirs, (_, ours) = bench.peer(BASELINE), bench.ours()
        ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
        pairs = (" / ".join(f"{value:#.3g}" for value in pair) for pair in (theirs, ours, ratios))
        return model, *pairs, verdict(max(ratios) <= 1.03)

    print_table(
        "Default options on other architectures: KL, wiki / code",
        ("Model", BASELINE, "qconvert", "Ratio", "Target: 1.03"),
        map(row, models),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description="Run selected accuracy rows.")
    parser.add_argument("--row", action="append", choices=ROWS, required=True, help="as in --row='--layout bnb'")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--wiki", type=Path, required=True, help="the test split of WikiText-2, as one text file")
    parser.add_argument("--code", type=Path, help="a file of source code; by default five standard library modules")
    parser.add_argument("--calibration", type=Path, help="the validation split of WikiText-2, used for calibration")
    arguments = parser.parse_args()
    run(arguments.model, arguments.wiki, arguments.code, arguments.calibration, arguments.row)
