"""Stock transformers loads what qconvert writes, in a process that cannot import qconvert."""

import importlib.util

import pytest
import torch

import qconvert
from qconvert.checkpoint.source import locate
from tests.support.checkpoints import relative_error
from tests.support.optional import missing, require

require("transformers")
from tests.support.subprocesses import GPTQMODEL, logits_with, stock_results, tiny_model  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M"
CT = "compressed-tensors"

# For each layout, the most precise settings of its loader, and the tolerance on the logits.
EXACT = {
    "bnb": ({"overrides": {"bnb_4bit_compute_dtype": "float32"}}, 1e-4),
    CT: ({}, 1e-4),
    "awq": ({"dtype": "float16", "overrides": {"backend": "torch_awq"}}, 0.005),
    "gptq": ({"dtype": "float16", "overrides": {"backend": "torch"}}, 0.005),
}
# Rounding to four bits moves these models' logits by 0.1 to 0.4, and a misread file by more.
BFLOAT16 = {"dtype": "bfloat16", "within": 0.025}
QUANTIZED_ACTIVATIONS = {"within": 0.04}

CASES = {}


def case(layout, model="llama", run=None, **options):
    name = " ".join([layout, model.rpartition("/")[2], *(f"{key}={value}" for key, value in options.items())])
    CASES[name] = layout, model, options, run or {}


for layout in EXACT:
    case(layout, SMOL, method="rtn", balance=True)
    case(layout, skip="model.layers.1.mlp")
    case(layout, "gemma3", BFLOAT16)
for scheme in ("nf4", "fp4", "nf4-f32", "fp4-f32", "nf4:128"):
    case("bnb", scheme=scheme)
for scheme in ("int8-row", "int8-global"):
    case("bnb", run=QUANTIZED_ACTIVATIONS, scheme=scheme)
case("bnb", "gpt2")
case("bnb", "qwen3_moe", BFLOAT16)
case("bnb", run={"within": 0.005}, rank=4)  # the adapter runs in bfloat16
for bits in range(2, 9):
    for layout in (CT, "gptq") if bits in (2, 3, 4, 8) else (CT,):
        case(layout, scheme=f"int{bits}")
        case(layout, scheme=f"int{bits}-sym")
for scheme in ("int8-row", "fp8", "fp8:tensor", "fp8-block"):
    case(CT, scheme=scheme)
for scheme in ("nvfp4", "mxfp4"):
    case(CT, run=BFLOAT16, scheme=scheme)
case(CT, run=QUANTIZED_ACTIVATIONS, activations="int8")
for scheme in ("fp8", "fp8:tensor", "fp8-block"):
    case(CT, run={"within": 0.1}, scheme=scheme, activations="fp8")
case(CT, set={"*.down_proj": "fp8", "model.layers.0.self_attn": "int8"})
case(CT, run={"overrides": {"dequantize": True}, "adapter": "adapter"}, rank=4)
case(CT, "qwen3_moe", BFLOAT16, set="*.experts=int8-sym")
case("gptq", scheme="int8-row")
case("gptq", embeddings="int4-sym")
for layout in ("awq", "gptq"):
    case(layout, run={"adapter": "adapter"}, rank=4)


@pytest.fixture(scope="module")
def stock(request, tmp_path_factory):
    """The output and the loader's result for a case. Selected cases that need the same process are all run at once."""
    scratch, done = tmp_path_factory.mktemp("runtimes"), {}
    selected = {item.callspec.params["name"] for item in request.session.items if item.module is request.module}

    def source(model):
        if model == SMOL:
            return locate(SMOL)
        if not (scratch / model).exists():
            tiny_model(model).save_pretrained(scratch / model)
        return scratch / model

    def needs_gptqmodel(name):
        return CASES[name][0] in ("awq", "gptq")

    def result(wanted):
        if wanted not in done:
            jobs = {}
            for index, (name, (layout, model, options, run)) in enumerate(CASES.items()):
                if name in selected and needs_gptqmodel(name) == needs_gptqmodel(wanted):
                    folder = qconvert.quantize(source(model), scratch / str(index), layout=layout, **options).path
                    jobs[name] = {"folder": folder} | EXACT[layout][0] | {k: run[k] for k in run.keys() - {"within"}}
            results = stock_results(jobs, scratch, gptqmodel=needs_gptqmodel(wanted))
            done.update({name: (jobs[name]["folder"], results[name]) for name in jobs})
        return source(CASES[wanted][1]), *done[wanted]

    return result


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.hub] * (CASES[n][1] == SMOL)) for n in CASES])
def test_stock_transformers_matches_the_logits_of_load_state_dict(name, stock):
    layout, _, options, run = CASES[name]
    peers = {"bnb": "bitsandbytes", CT: "compressed_tensors"}
    if not (importlib.util.find_spec(peers[layout]) if layout in peers else GPTQMODEL.is_dir()):
        missing(f"the loader of {layout}")
    source, output, result = stock(name)
    assert "failure" not in result, result["failure"]
    assert not result["complaints"]
    ours = logits_with(qconvert.load_state_dict(output, dtype=torch.float32), source)
    error = relative_error(result["logits"], ours)
    print(f"{name}: {error:.2g}")
    assert error < run.get("within", EXACT[layout][1])
    if "activations" in options:
        assert error > 0.005
    assert qconvert.verify(output, source).ok
