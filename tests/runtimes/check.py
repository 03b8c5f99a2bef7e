"""Loads converted folders in a runtime's own loaders, on the CPU, and prints what is wrong with each.

    python -m tests.runtimes.check FOLDER... [--runtime sglang] [--tensor-parallel N]

This proves names, shapes, config and fusion. It runs no kernel.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from qconvert.commands.dequantize import dequantize
from qconvert.readers.tensors import TensorReader

ROOT = Path(__file__).parents[2]
ENVIRONMENT = Path(os.environ.get("QCONVERT_RUNTIMES_VENV", ROOT / ".venv-runtimes")).absolute()
_NOT_INHERITED = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "TRITON_INTERPRET")


class Runtime:
    """A process in the runtimes' environment, which stays alive because importing a runtime is slow."""

    def __init__(self, name):
        python = ENVIRONMENT / "bin" / "python"
        if not python.exists():
            raise FileNotFoundError(f"There is no {python}. Run `make test-runtimes`, or set QCONVERT_RUNTIMES_VENV.")
        self.name = name
        self._process = subprocess.Popen(
            [python, "-m", f"tests.runtimes.workers.{name}_worker"],
            cwd=ROOT,
            env={
                key: value
                for key, value in os.environ.items()
                if key not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "TRITON_INTERPRET")
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def call(self, function, **arguments):
        print(json.dumps([function, arguments], default=str), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline() or '{"error": "It has exited. See the standard error."}')
        if "error" in answer:
            raise RuntimeError(f"The {self.name} process failed. {answer['error']}")
        return answer["result"]

    def check(self, folder, tensor_parallel=1, decodes_like=None):
        """The report for the last rank, whose slices start furthest in. `decodes_like` is an undamaged copy."""
        with tempfile.TemporaryDirectory() as scratch:
            reference = write_reference(decodes_like or folder, Path(scratch) / "reference")
            folder, rank = Path(folder).absolute(), tensor_parallel - 1
            return self.call("check", folder=folder, reference=reference, rank=rank, size=tensor_parallel)


def write_reference(folder, output):
    """The dequantized model, with folded scales left where the file has them."""
    with mock.patch.object(TensorReader, "fold", return_value=None):
        return dequantize(folder, output, device="cpu").path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--runtime", choices=["vllm", "sglang"], default="vllm")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    options, failed = parser.parse_args(), False
    with Runtime(options.runtime) as runtime:
        for folder in options.folders:
            report = runtime.check(folder, options.tensor_parallel)
            counts = f"{report['quantized']} quantized, {report['floats']} float, {len(report['kv_scales'])} KV scales"
            print(f"{folder}: {'FAILS' if report['problems'] else 'loads'} ({counts})", flush=True)
            print("".join(f"  {problem}\n" for problem in report["problems"]), end="", flush=True)
            failed |= bool(report["problems"])
    return failed


if __name__ == "__main__":
    sys.exit(main())
