"""Runtimes: the programs that load an output, each with its limits and its load command. Does not import torch."""

from qconvert.errors import QConvertError
from qconvert.models.roles import ModelInfo
from qconvert.targets import Target
from qconvert.targets.runtimes.base import Deployment, Runtime
from qconvert.targets.runtimes.comfyui import ComfyUI
from qconvert.targets.runtimes.llama_cpp import LlamaCpp, Ollama
from qconvert.targets.runtimes.mlx import MlxLm
from qconvert.targets.runtimes.sglang import SGLang
from qconvert.targets.runtimes.transformers import Diffusers, Transformers
from qconvert.targets.runtimes.vllm import VLLM

RUNTIMES: dict[str, Runtime] = {
    runtime.name: runtime
    for runtime in (VLLM(), SGLang(), Transformers(), Diffusers(), ComfyUI(), LlamaCpp(), Ollama(), MlxLm())
}
"""By the value of `--runtime`."""


def check_runtime_options(layout: str, runtime: str | None, tensor_parallel: int) -> None:
    if runtime and layout not in (layouts := RUNTIMES[runtime].layouts):
        raise QConvertError(
            f"{RUNTIMES[runtime].title} does not load the {layout} layout. Use --layout {' or '.join(layouts)}."
        )
    servers = [other for other in RUNTIMES.values() if other.tensor_parallel]
    if tensor_parallel > 1 and not any(layout in s.layouts and runtime in (None, s.name) for s in servers):
        raise QConvertError(f"--tensor-parallel needs --runtime {' or '.join(server.name for server in servers)}.")


def deployment_for(
    target: Target, model: ModelInfo, runtime: str | None = None, tensor_parallel: int = 1, has_config: bool = True
) -> Deployment:
    """Without a `runtime`, the output is meant for the usual runtimes of its layout."""
    usual = (other for other in RUNTIMES.values() if target.name in other.layouts and other.applies_by_default(model))
    runtimes = (RUNTIMES[runtime],) if runtime else tuple(usual)
    return Deployment(target, model, runtimes, runtime is not None, tensor_parallel, has_config)


__all__ = ["RUNTIMES", "Deployment", "Runtime", "check_runtime_options", "deployment_for"]
