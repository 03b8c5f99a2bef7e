"""Each case is converted, and loaded through the runtime's own loaders."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import qconvert
from qconvert.commands.dequantize import dequantize
from tests.runtimes.cases import CASES, RUNTIMES
from tests.support.families import load_family, logits


def cases(runtimes, refused=False):
    chosen = (case for case in CASES if case.runtime in runtimes and bool(case.refused) == refused)
    return [pytest.param(case, id=case.id, marks=pytest.mark.xdist_group(case.runtime)) for case in chosen]


@pytest.mark.parametrize("case", cases(RUNTIMES))
def test_loads(case, runtime, source):
    qconvert.quantize(source(case.family), "out", **case.keywords)
    report = runtime(case.runtime).check("out", case.options.get("tensor_parallel", 1))
    assert not report["problems"], " | ".join(report["problems"][:4])
    assert report["quantized"] > 0
    if "kv_cache" in case.options:
        stored = load_file("out/model.safetensors")
        scales = {name: scale.item() for name, scale in stored.items() if name.endswith((".k_scale", ".v_scale"))}
        assert scales and report["kv_scales"] == scales
    shutil.rmtree("out")


@pytest.mark.parametrize("case", cases(["transformers"]))
def test_runs_in_transformers(case, source):
    """The median, because a token whose router changes its mind moves far."""
    path = qconvert.quantize(source(case.family), "out", **case.keywords).path
    if case.scheme == "native":
        model = qconvert.from_pretrained(path, dtype=torch.float32)
    else:
        model = load_family(case.family, path, torch.bfloat16, device_map="cpu")
    found, expected = logits(case.family, model), logits(case.family, dequantize(path, "floats", device="cpu").path)
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.04


@pytest.mark.parametrize("case", cases([*RUNTIMES, "transformers"], refused=True))
def test_is_refused_with_a_choice_that_loads(case, source):
    with pytest.raises(qconvert.QConvertError, match=case.refused.message):
        qconvert.quantize(source(case.family), "out", dry_run=True, **case.keywords)
    assert replace(case, **case.refused.instead).id in {other.id for other in CASES if not other.refused}
