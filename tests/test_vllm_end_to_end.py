"""How the GPU script judges its measurements. The measuring itself needs a GPU and vLLM."""

import json
import math

import pytest

from benchmarks.vllm_cases import FLOAT, Case
from benchmarks.vllm_end_to_end import report

INT4 = Case("llama3", "int4-sym")
CONTROL = Case("llama3", "int4-sym", damage="unquantized")


def result(distance):
    if distance is None:
        return {"error": "ValueError"}
    return {"from_decoded": distance, "from_original": 0.3, "vllm": "1.0", "gpu": "GPU"}


@pytest.mark.parametrize(
    ("case", "distance", "noise", "status", "recorded"),
    [
        (INT4, 0.02, 0.01, 0, ["llama3-int4-sym"]),
        (INT4, 0.04, 0.01, 1, []),
        (INT4, math.nan, 0.01, 1, []),
        (INT4, None, 0.01, 1, []),
        (INT4, 0.02, None, 1, []),
        (INT4, 0.11, 0.11, 1, []),  # a wrong float model must not loosen the limit
        (CONTROL, 0.3, 0.01, 0, []),
        (CONTROL, 0.02, 0.01, 1, []),
        (CONTROL, None, 0.01, 1, []),
        (Case("gpt_oss", "mxfp4"), 0.1, 0.01, 0, []),
    ],
)
def test_exit_status_and_record(case, distance, noise, status, recorded, tmp_path):
    results = {Case(case.family, FLOAT): result(noise), case: result(distance)}
    assert report(results, tmp_path / "record.json") == status
    assert json.loads((tmp_path / "record.json").read_text())["passed"] == recorded
