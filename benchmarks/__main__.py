import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import calibration, conversion, decoding

SUITES = {
    "kernels": "the quantization kernels (GPU)",
    "conversion": "a dense and an MoE checkpoint of 16 GB converted end to end (GPU; needs 45 GB of disk)",
    "inference": "the matmul kernels (GPU)",
    "experts": "a layer of routed experts (GPU)",
    "switchback": "the int8 training layer, forward and backward (GPU)",
    "optimizers": "an AdamW step on 100M parameters (GPU)",
    "decoding": "generation speed of an 8B model at batch size 1 (GPU with 40 GB; needs 30 GB of disk)",
    "calibration": "GPTQ on transformer blocks of an 8B model (GPU with 40 GB)",
    "cpu": "a small real model converted end to end, on the CPU",
    "sweep": "seven real models of several kinds: size, fraction quantized and output error",
    "scaling": "run time by number of tensors, up to 100,000",
    "accuracy": "KL divergence under many options (needs --wiki)",
    "tuning": "KL divergence before and after tune (needs --wiki and --calibration; slow without a GPU)",
    "families": "KL divergence of the defaults on other architectures (needs --wiki)",
}
FAMILIES = ["openai-community/gpt2", "EleutherAI/pythia-160m", "google-bert/bert-base-uncased", "google/flan-t5-small"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Compare qconvert with other libraries.")
    listing = "; ".join(f"{name}: {about}" for name, about in SUITES.items())
    parser.add_argument(
        "suites", nargs="*", default=["kernels", "conversion"], help=f"{listing}. Default: the first two"
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="the model for the cpu, accuracy and tuning suites"
    )
    parser.add_argument("--models", nargs="+", default=FAMILIES, help="the models for the families suite")
    parser.add_argument("--wiki", type=Path, help="the test split of WikiText-2, as one text file")
    parser.add_argument("--calibration", type=Path, help="the validation split of WikiText-2, used for calibration")
    parser.add_argument("--code", type=Path, help="a file of source code; by default five standard library modules")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure; by default the temp folder")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"there is no suite {unknown.pop()}")
    if {"accuracy", "tuning", "families"} & set(options.suites) and not options.wiki:
        parser.error("this suite needs --wiki")
    if "tuning" in options.suites and not options.calibration:
        parser.error("this suite needs --calibration")

    # Suites that import torch into this process go last, so that they do not inflate a child's peak RSS.
    for suite in sorted(options.suites, key=list(SUITES).index):
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            if suite in ("kernels", "inference", "experts", "switchback", "optimizers"):
                subprocess.run([sys.executable, "-c", f"from benchmarks import {suite}; {suite}.run()"], check=True)
            elif suite == "calibration":
                calibration.run(Path(scratch))
            elif suite == "decoding":
                decoding.run(Path(scratch))
            elif suite == "conversion":
                conversion.run_on_gpu(Path(scratch))
            elif suite == "cpu":
                conversion.run_on_cpu(Path(scratch), options.model)
            elif suite == "scaling":
                from benchmarks import scaling

                scaling.run(Path(scratch))
            elif suite == "sweep":
                from benchmarks import sweep

                sweep.run(Path(scratch))
            else:
                from benchmarks import accuracy

                if suite == "accuracy":
                    accuracy.run(options.model, options.wiki, options.code, options.calibration)
                elif suite == "tuning":
                    accuracy.run_tuning(options.model, options.wiki, options.code, options.calibration)
                else:
                    accuracy.run_families(options.models, options.wiki, options.code)


main()
