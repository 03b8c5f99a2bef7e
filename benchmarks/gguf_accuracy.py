"""KL divergence against file size, for GGUF and MLX files from qconvert, llama-quantize and mlx-lm.

Every file is decoded by `qconvert.load_state_dict` and run by transformers in float32, embedding and head included.
Results are merged into a JSON file, so that some rows can run on a machine with the peers and others on a GPU.
The peers' programs are found as in tests/runtimes/programs.py.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import qconvert
from benchmarks import plots
from benchmarks.evaluator import TextEvaluator, divergence
from benchmarks.table import print_table, verdict
from qconvert.checkpoint.source import open_checkpoint
from qconvert.execution.device import open_device
from tests.runtimes.programs import llama_cpp, llama_cpp_source

SMOLLM2, GPT2, MLX = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "MLX 4-bit"
WINDOWS, IMATRIX_WINDOWS = 8, 16
RUNS = {
    "peer": "llama-quantize or mlx-lm",
    "peer-imatrix": "llama-quantize --imatrix",
    "no-data": "qconvert",
    "imatrix": "qconvert --imatrix",
    "gptq": "qconvert --method gptq",
}
# The largest KL allowed with no data and with GPTQ. None stands for the peer's KL.
TARGETS: dict[str, dict[str, dict[str, float | None]]] = {
    SMOLLM2: {
        "Q4_0": {"no-data": 0.155, "gptq": 0.045},
        "IQ4_NL": {"no-data": 0.135, "gptq": 0.040},
        "Q4_K_M": {"no-data": 0.055, "gptq": 0.018},
        MLX: {"no-data": 0.32, "gptq": 0.10},
    },
    GPT2: {
        "Q2_K": {"no-data": None, "gptq": 0.18},
        "Q3_K_M": {"no-data": None, "gptq": 0.045},
        "Q4_K_M": {"no-data": 0.089, "gptq": 0.020},
    },
}
SIZE_ALLOWANCE = 1.01
_ATTENTION_MASK = re.compile(r"\.attn\.(masked_)?bias$")

Results = dict[str, dict[str, dict[str, dict[str, float]]]]
"""By model, scheme and run: `bytes` and `kl`."""


def _call(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr.decode(errors='replace')[-2000:]}")


def weights_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path]))


class Peers:
    """Makes the peers' files for one model. Those that are already in `folder` are used again."""

    def __init__(self, model: Path, folder: Path, calibration: Path | None, python: str) -> None:
        self._model, self._folder, self._calibration, self._python = model, folder, calibration, python
        folder.mkdir(parents=True, exist_ok=True)

    def _make(self, name: str, *command: object) -> Path:
        """Run a command in which `...` stands for its output. The file gets its name only when it is complete."""
        path, partial = self._folder / name, self._folder / f"partial-{name}"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            _call(*(partial if word is ... else word for word in command))
            partial.rename(path)
        return path

    def _f16(self) -> Path:
        if (path := self._folder / "F16.gguf").exists():
            return path
        with tempfile.TemporaryDirectory() as copy:  # the script fails on the attention masks in GPT-2's checkpoint
            shutil.copytree(self._model, copy, dirs_exist_ok=True)
            for file in Path(copy).glob("*.safetensors"):
                weights = {name: t.clone() for name, t in load_file(file).items() if not _ATTENTION_MASK.search(name)}
                save_file(weights, file, {"format": "pt"})
            script = llama_cpp_source() / "convert_hf_to_gguf.py"
            return self._make(path.name, self._python, script, copy, "--outtype", "f16", "--outfile", ...)

    def imatrix(self) -> Path:
        if (path := self._folder / "imatrix.gguf").exists():
            return path
        options = "-c", 512, "--chunks", IMATRIX_WINDOWS, "--no-ppl", "-t", torch.get_num_threads()
        return self._make(
            path.name, llama_cpp("llama-imatrix"), "-m", self._f16(), "-f", self._calibration, *options, "-o", ...
        )

    def quantized(self, scheme: str, with_imatrix: bool) -> Path:
        if scheme == MLX:
            return self._make(
                "mlx", self._python, "-m", "mlx_lm", "convert", "--hf-path", self._model, "-q", "--mlx-path", ...
            )
        name, options = (f"{scheme}-imatrix", ("--imatrix", self.imatrix())) if with_imatrix else (scheme, ())
        program = llama_cpp("llama-quantize")
        return self._make(f"{name}.gguf", program, *options, self._f16(), ..., scheme, torch.get_num_threads())


class Bench:
    """One model, with the unquantized model's predictions on a text."""

    def __init__(self, model: str, text: Path) -> None:
        self.source = open_checkpoint(model)
        self._evaluator = TextEvaluator(self.source, open_device("auto").torch)
        self._sequences = self._evaluator.windows(text.read_text(encoding="utf-8"), WINDOWS)

    def _predictions(self, weights: dict[str, torch.Tensor]) -> Any:
        return self._evaluator.predictions(self._evaluator.model(weights), self._sequences)

    @cached_property
    def _expected(self) -> Any:
        return list(self._predictions(self._evaluator.original_weights()))

    def score(self, path: Path) -> dict[str, float]:
        expected = self._expected
        weights = qconvert.load_state_dict(path, dtype=torch.float32, device=self._evaluator.device)
        return {"bytes": weights_bytes(path), "kl": divergence(expected, self._predictions(weights)).kl}


def measure(bench: Bench, peers: Peers, scheme: str, run: str, calibration: Path | None) -> dict[str, float]:
    if run.startswith("peer"):
        return bench.score(peers.quantized(scheme, run == "peer-imatrix"))
    options: dict[str, Any] = {"layout": "mlx"} if scheme == MLX else {"layout": "gguf", "scheme": scheme}
    if run == "imatrix":
        options["imatrix"] = peers.imatrix()
    elif run == "gptq":
        options |= {"method": "gptq", "calibration": calibration}
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / ("model" if scheme == MLX else "model.gguf")
        qconvert.quantize(bench.source.path, output, **options)
        return bench.score(output)


def _load(file: Path) -> Results:
    return json.loads(file.read_text()) if file.exists() else {}


def print_results(results: Results) -> None:
    def cell(model: str, scheme: str, run: str) -> str:
        runs, targets = results[model][scheme], TARGETS.get(model, {}).get(scheme, {})
        if run not in runs:
            return ""
        text = f"{runs[run]['kl']:#.3g} ({runs[run]['bytes'] / 1e6:.1f} MB)"
        if run not in targets or "peer" not in runs:
            return text
        limit = targets[run] or runs["peer"]["kl"]
        met = runs[run]["kl"] <= limit and runs[run]["bytes"] <= SIZE_ALLOWANCE * runs["peer"]["bytes"]
        return f"{text}; {limit:.3g} {verdict(met)}"

    for model, schemes in results.items():
        rows = ([scheme, *(cell(model, scheme, run) for run in RUNS)] for scheme in schemes)
        print_table(f"KL on WikiText, and file size: {model}", ("Scheme", *RUNS.values()), rows)


def plot(results: Results, file: Path) -> None:
    """One panel for each model. Lines join a run's GGUF files, and squares are MLX models."""
    figure = plots.new_figure(5.5 * len(results), 4.5)
    for axes, (model, schemes) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for (run, label), color in zip(RUNS.items(), ("0.6", "0.2", "C0", "C2", "C3"), strict=True):
            points = {
                name: (runs[run]["bytes"] / 1e6, runs[run]["kl"]) for name, runs in schemes.items() if run in runs
            }
            if MLX in points:
                axes.plot(*points.pop(MLX), "s", color=color)
            if points:
                style = "o--" if run.startswith("peer") else "o-"
                axes.plot(*zip(*sorted(points.values()), strict=True), style, color=color, label=label)
        for name, runs in schemes.items():
            worst = max(runs.values(), key=lambda result: result["kl"])
            axes.annotate(name, (worst["bytes"] / 1e6, worst["kl"]), (5, 3), textcoords="offset points", size=8)
        plots.finish_axes(axes, model)
    plots.save(figure, file)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gguf_accuracy", description=__doc__)
    parser.add_argument("--results", type=Path, required=True, help="a JSON file, to which new rows are added")
    parser.add_argument("--run", action="append", choices=RUNS, default=[], help="with none, only prints and plots")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--name", help="the model's name in the results, if --model is a local copy")
    parser.add_argument("--scheme", action="append", help=f"a GGUF mix or '{MLX}'; by default those with targets")
    parser.add_argument("--wiki", type=Path, help="the test split of WikiText-2, as one text file")
    parser.add_argument("--calibration", type=Path, help="its validation split, for GPTQ and the importance matrix")
    parser.add_argument("--peer-files", type=Path, help="a folder that keeps the peers' files for later runs")
    parser.add_argument("--peer-python", default=sys.executable, help="runs mlx-lm and llama.cpp's convert script")
    parser.add_argument("--merge", type=Path, action="append", default=[], help="results from another machine")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw, which needs matplotlib")
    arguments = parser.parse_args()
    if arguments.run and not arguments.wiki:
        parser.error("--run needs --wiki")
    if set(arguments.run) - {"peer", "no-data"} and not arguments.calibration:
        parser.error("GPTQ and the importance matrix need --calibration")

    def record(model: str, scheme: str, runs: dict[str, dict[str, float]]) -> None:
        results = _load(arguments.results)
        results.setdefault(model, {}).setdefault(scheme, {}).update(runs)
        arguments.results.write_text(json.dumps(results, indent=1) + "\n")

    for file in arguments.merge:
        for model, schemes in json.loads(file.read_text()).items():
            for scheme, runs in schemes.items():
                record(model, scheme, runs)
    if arguments.run:
        bench, name = Bench(arguments.model, arguments.wiki), arguments.name or arguments.model
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.peer_files or Path(scratch)) / Path(name).name
            peers = Peers(bench.source.path, folder, arguments.calibration, arguments.peer_python)
            for scheme in arguments.scheme or TARGETS.get(name, ["Q4_K_M"]):
                for run in (run for run in arguments.run if scheme != MLX or "imatrix" not in run):
                    result = measure(bench, peers, scheme, run, arguments.calibration)
                    print(scheme, run, result, file=sys.stderr, flush=True)
                    record(name, scheme, {run: result})
    print_results(results := _load(arguments.results))
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
