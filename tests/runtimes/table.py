"""Writes docs/reference/families.md from the cases: `python -m tests.runtimes.table`."""

import json
import re

from tests.runtimes.cases import CASES, SCHEMES, TRANSFORMERS_SCHEMES
from tests.support.families import FAMILIES
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "reference" / "families.md"
GPU_RECORD = ROOT / "benchmarks" / "vllm_passed.json"
"""What `python -m benchmarks.vllm_end_to_end --record` writes: the version, the GPU and the cases that passed."""
_TITLES = {"vllm": "vLLM", "sglang": "SGLang", "transformers": "transformers"}

_TEXT = """\
# Model families

<!-- Written by `python -m tests.runtimes.table`. Do not edit it. -->

This page says which model families work in which runtime, and what evidence there is. Each family is tested as a tiny model with
random weights, which has the tensor names of its published checkpoints. For any other family, qconvert applies the same rules by
tensor name. They were only read from the runtimes' source for that family.

| Entry | Meaning |
|---|---|
| **Run** | The runtime computed logits, and they matched those of the dequantized weights. {run} |
| Loaded | The runtime's own loaders read the checkpoint on the CPU, and every parameter decoded to the right values. No kernel was run, so the limits of kernels were only read from source |
| Refused | `qconvert quantize --runtime` stops before it converts anything, and names a choice that works |

`make test-runtimes` checks the loaded and refused entries, and those of transformers. It uses vLLM {vllm} and SGLang {sglang}.

| Family | vLLM | SGLang | transformers |
|---|---|---|---|
{rows}

"All" means the {count} serving schemes below, which are all but `native` and `bnb`. For transformers, only the three that are
named were tested by family. [Layouts](layouts.md#compatibility) has the other formats that it loads. In transformers,
`bnb` leaves all experts unquantized, and `int4-sym` those that are stored as 3-D stacks. vLLM ran Gemma 4 only in a
[simplified form](../benchmarks.md#agreement-with-vllm).

| Name | Flags |
|---|---|
{schemes}

[Export for another runtime](../guides/runtimes.md) gives the reasons for the refusals, and the layers that stay unquantized.
"""  # noqa: E501


def cell(runtime, family, run_on_gpu):
    groups = {"**Run**": [], "Loaded": [], "Refused": []}
    for case in CASES:
        if (case.runtime, case.family, case.variant) == (runtime, family, ""):
            names = {f"{family}-{case.scheme}", f"{family}-{case.scheme}-calibrated"}
            was_run = runtime == "transformers" or (runtime == "vllm" and not names.isdisjoint(run_on_gpu))
            groups["Refused" if case.refused else "**Run**" if was_run else "Loaded"].append(f"`{case.scheme}`")
    texts = {entry: ", ".join(names) for entry, names in groups.items() if names}
    if len(texts) == 1 and runtime != "transformers":
        texts = dict.fromkeys(texts, "all")
    elif len(groups["Loaded"]) > 3:
        texts = {entry: text for entry, text in texts.items() if entry != "Loaded"} | {"Loaded": "all others"}
    return "<br>".join(f"{entry}: {text}" for entry, text in texts.items())


def _flags(options):
    return " ".join(f"{'-s' if key == 'scheme' else f'--{key}'} {value}" for key, value in options.items())


def page():
    record = json.loads(GPU_RECORD.read_text()) if GPU_RECORD.exists() else {"passed": []}
    run = "transformers ran on the CPU"
    if record["passed"]:
        run += f", and vLLM {record['vllm']} on an {record['gpu']} (`python -m benchmarks.vllm_end_to_end`)"
    pins = (ROOT / "tests" / "runtimes" / "no-deps.txt").read_text()
    versions = dict(re.findall(r"^(vllm|sglang)==(\S+)", pins, re.MULTILINE))
    rows = ([f"`{name}`", *(cell(runtime, name, record["passed"]) for runtime in _TITLES)] for name in FAMILIES)
    schemes = SCHEMES | TRANSFORMERS_SCHEMES
    return _TEXT.format(
        run=run,
        rows="\n".join(f"| {' | '.join(row)} |" for row in rows),
        count=len(SCHEMES),
        schemes="\n".join(f"| `{name}` | `{_flags(options)}` |" for name, options in schemes.items()),
        **versions,
    )


if __name__ == "__main__":
    PAGE.write_text(page())
