"""Checks a checkpoint, from any tool, against the limits that planning applies for a runtime. Does not import torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from qconvert.checkpoint.gguf import GgufContainer
from qconvert.checkpoint.source import CONFIG
from qconvert.containers.files import read_bytes, read_json
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.formatting import plural
from qconvert.models.roles import ModelInfo
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.reports.report import Problem
from qconvert.targets import TARGETS
from qconvert.targets.base import Arrangement
from qconvert.targets.gguf import is_for_comfyui
from qconvert.targets.runtimes import RUNTIMES, Deployment, check_runtime_options, deployment_for
from qconvert.targets.runtimes.servers import Server
from qconvert.verification.options import VerifyOptions

KIND = "runtime"


@dataclass(frozen=True)
class RuntimeCheck:
    problems: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    runtimes: Sequence[str] = ()
    """The titles of the runtimes that can load the checkpoint."""
    loading: Sequence[str] = ()


def check_runtime_limits(checkpoint: QuantizedCheckpoint, options: VerifyOptions) -> RuntimeCheck:
    """The runtime is that of the options, or else the one that the checkpoint was made for.

    Without one, what the layout's usual runtimes would refuse is a warning. What they would misread is a problem.
    """
    layout, recipe = checkpoint.layout.name, _recipe(checkpoint)
    runtime = options.runtime or recipe.get("runtime")
    ranks = options.tensor_parallel or (recipe.get("tensor_parallel", 1) if runtime == recipe.get("runtime") else 1)
    if layout not in TARGETS:
        unknown = f"No runtime's limits are known for the {layout} format."
        return RuntimeCheck(notes=[unknown] * (runtime is not None or ranks > 1))
    try:
        check_runtime_options(layout, runtime, ranks)
        model = ModelInfo({name: entry.source for name, entry in checkpoint.model_entries.items()}, _config(checkpoint))
        deployment = deployment_for(TARGETS[layout], model, runtime, ranks, has_config=bool(model.config))
        if checkpoint.gguf:
            arrangement = Arrangement(container=GgufContainer(keys=checkpoint.gguf.metadata))
            deployment = replace(deployment, arrangement=arrangement)
        deployment.require_loadable_source()
    except QConvertError as error:
        return RuntimeCheck([Problem(KIND, str(error))])
    problems, refused = list(_unshared_scales(checkpoint, deployment)), list(_refusals(checkpoint, deployment))
    problems += _half_precision_vectors(checkpoint)
    entries = list(checkpoint.entries.values())
    refusing = deployment.refusals(entries)
    titles = [other.title for other in deployment.runtimes if not (other in refusing or other.check_source(deployment))]
    loading = deployment.load_commands(str(checkpoint.path), entries)
    if runtime or ranks > 1:
        return RuntimeCheck(problems + refused, [], titles, loading)
    return RuntimeCheck(problems, [f"WARNING: {problem.message}" for problem in refused[:3]], titles, loading)


def _recipe(checkpoint: QuantizedCheckpoint) -> Json:
    """The manifest's recipe, or nothing if it names a runtime that this release does not know."""
    match (checkpoint.manifest_json or {}).get("recipe"):
        case dict(recipe) if (
            recipe.get("runtime") in (None, *RUNTIMES) and type(recipe.get("tensor_parallel", 1)) is int
        ):
            return recipe
    return {}


def _config(checkpoint: QuantizedCheckpoint) -> Json | None:
    return read_json(file) if (file := checkpoint.path / CONFIG).is_file() else None


def _refusals(checkpoint: QuantizedCheckpoint, deployment: Deployment) -> Iterator[Problem]:
    entries = list(checkpoint.entries.values())
    for refusal in deployment.refusals(entries).values():
        yield Problem(KIND, refusal.reason)
    for runtime in () if deployment.target.stores_transforms else deployment.runtimes:
        refused: dict[str, list[str]] = {}
        for entry in entries:
            if entry.qspec and (kept := runtime.check_tensor(entry, entry.qspec.scheme, deployment)):
                refused.setdefault(kept.reason, []).append(entry.name)
        for reason, names in refused.items():
            tensors = f"{names[0]} and {plural(len(names) - 1, 'other tensor')}" if names[1:] else names[0]
            yield Problem(KIND, f"For {runtime.title}, {tensors} must not be quantized: {reason}.", names[0])


def _half_precision_vectors(checkpoint: QuantizedCheckpoint) -> list[Problem]:
    """llama.cpp's CPU backend aborts on a norm or a bias that is not F32."""
    if not checkpoint.gguf or is_for_comfyui(checkpoint.gguf.metadata):
        return []
    found = (tensor for tensor in checkpoint.gguf.tensors.values() if len(tensor.shape) == 1 and tensor.dtype != "F32")
    return [Problem(KIND, f"{tensor.name} is {tensor.dtype}, and llama.cpp needs it in F32.") for tensor in found][:3]


def _unshared_scales(checkpoint: QuantizedCheckpoint, deployment: Deployment) -> Iterator[Problem]:
    """A server keeps one NVFP4 global scale for a fused layer, and gives no error if its members' differ."""
    if not any(isinstance(runtime, Server) for runtime in deployment.runtimes):
        return
    scales = {
        name: read_bytes(part)
        for name in deployment.fused
        for part in checkpoint.parts[name].values()
        if part.name.endswith(".weight_global_scale")
    }
    for fused in dict.fromkeys(deployment.fused[name] for name in scales):
        first, *others = (name for name in fused.members if name in scales)
        if other := next((name for name in others if scales[name] != scales[first]), None):
            message = (
                f"{first} and {other} have different global scales. vLLM and SGLang fuse the two and keep one scale, "
                "so they would run with wrong weights. Quantize the original again."
            )
            yield Problem(KIND, message, other)
