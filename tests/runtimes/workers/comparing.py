"""Compares a quantized model, as a runtime loaded it, with the same runtime's model of the dequantized weights."""

import re

import torch

from tests.runtimes.workers.decoding import decode
from tests.runtimes.workers.serving import describe

_TOLERANCE = 2**-6
"""The reference is rounded to bfloat16, and so are scales that a file has in float16."""
_OPTIONAL = re.compile(
    r"\.(q_scale|prob_scale|[qkv]_zero_point|w(13|2)_(input_(global_)?scale|weight_shape)|\w*g_idx\w*|w_zp)$"
)
"""Parameters that runtimes create for every file, and that our weights never use."""
_KV_SCALE = re.compile(r"\.[kv]_scale$")
_REDUNDANT = re.compile(r"\.(g_idx|weight_shape)$")
"""Tensors that a runtime may drop, since they say nothing that the config and the shapes do not."""


def check(load, folder, reference, has_spare_parameters=False):
    """What is wrong, and counts of what was compared. `load(folder)` returns a model and its Tracker.

    With `has_spare_parameters`, whatever the float model leaves unloaded may stay unloaded.
    """
    report = {"problems": [], "quantized": 0, "floats": 0, "kv_scales": {}}
    try:
        floats, float_tracker = load(reference)
    except Exception as error:
        return report | {"problems": [f"the dequantized model raises {describe(error)}"]}
    try:
        model, tracker = load(folder)
    except Exception as error:
        return report | {"problems": [f"raises {describe(error)}"]}
    problems, held, expected = report["problems"], dict(model.named_parameters()), dict(floats.named_parameters())

    problems += [f"unused: {name}" for name in tracker.unused(model) if not _REDUNDANT.search(name)]
    spare = {name for name in expected if has_spare_parameters and not float_tracker.sources(expected[name])}
    has_kv_scales = any(map(_KV_SCALE.search, tracker.names))
    for name, parameter in held.items():
        if tracker.sources(parameter):
            if _KV_SCALE.search(name):
                report["kv_scales"] |= dict.fromkeys(tracker.sources(parameter), parameter.max().item())
        elif parameter.numel() and name not in spare and not _is_optional(name, parameter, expected, has_kv_scales):
            problems.append(f"unloaded: {name}")

    for name, wanted in expected.items():
        if _KV_SCALE.search(name) or _OPTIONAL.search(name):
            continue
        quantized = name not in held or held[name].dtype != wanted.dtype
        try:
            got = _decoded(model, name, wanted) if quantized else held[name]
        except (KeyError, AttributeError, RuntimeError) as error:
            problems.append(f"cannot decode: {name}: {error!r}")
            continue
        report["quantized" if quantized else "floats"] += 1
        got, wanted = got.detach().float(), wanted.detach().float()
        if has_spare_parameters and got.shape == wanted.shape:
            got, wanted = got[~wanted.isnan()], wanted[~wanted.isnan()]
        if difference := _difference(got, wanted, _TOLERANCE * quantized):
            problems.append(f"differs: {name}: {difference}")
    return report


def _is_optional(name, parameter, expected, has_kv_scales):
    if _KV_SCALE.search(name):
        return not has_kv_scales
    zero_bias = name.endswith("_bias") and name not in expected and not parameter.any()  # of experts that have none
    return zero_bias or bool(_OPTIONAL.search(name))


def _decoded(model, name, wanted):
    path, _, leaf = name.rpartition(".")
    module, prefix = model.get_submodule(path), leaf.removesuffix("weight")
    parameters = module.named_parameters(recurse=False)
    parts = {key.removeprefix(prefix): value.detach() for key, value in parameters if key.startswith(prefix)}
    if not prefix:
        return decode(parts, wanted.shape, getattr(module, "output_partition_sizes", [len(wanted)]), stacked=False)
    shards = parts["weight_scale"][0].numel() if "weight_scale" in parts and parts["weight_scale"].dim() < 3 else 1
    experts = decode(parts, wanted.shape, [wanted.shape[1] // shards] * shards, stacked=True)
    return _unpadded(experts, wanted.shape, halves=2 if prefix == "w13_" else 1)


def _unpadded(experts, shape, halves):
    """MXFP4 experts are padded with zeros for their kernels, the gate's rows and the up projection's separately."""
    kept = experts.unflatten(1, (halves, -1))[:, :, : shape[1] // halves, : shape[2]].flatten(1, 2)
    return kept if kept.count_nonzero() == experts.count_nonzero() else experts


def _difference(got, wanted, tolerance):
    if got.shape != wanted.shape:
        return f"the shape is {list(got.shape)}, not {list(wanted.shape)}"
    if got.isnan().any():
        return "part of it was not loaded"
    if torch.allclose(got, wanted, rtol=tolerance, atol=0):
        return None
    return f"relative error {(got - wanted).norm() / wanted.norm():.3f}"
