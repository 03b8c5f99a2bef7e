"""How the routed experts of a mixture-of-experts layer are named, in a checkpoint and in vLLM and SGLang."""

from qconvert.containers.safetensors import TensorSpec
from qconvert.models.roles import ModelInfo

_PROJECTIONS = {"gate_up_proj": ("gate_proj.", "up_proj."), "up_proj": ("up_proj.",), "down_proj": ("down_proj.",)}
_GPT_OSS_PROJECTIONS = {"gate_up_proj": ("w13_",), "down_proj": ("w2_",)}
"""Its gate and up rows alternate, so they stay together."""


def experts_module(name: str) -> str | None:
    """The module that holds all routed experts of this weight's layer, or None if it is not such an expert's weight."""
    layer, experts, rest = name.partition(".experts.")
    return f"{layer}.experts" if experts and (rest.endswith(".weight") or rest in _PROJECTIONS) else None


def is_ungated_up(name: str, model: ModelInfo) -> bool:
    """Whether this is the up projection of routed experts that have no gate projection, as in Nemotron-H."""
    parent, up, suffix = name.rpartition(".up_proj")
    return bool(up and experts_module(name)) and f"{parent}.gate_proj{suffix}" not in model.tensors


def split_prefixes(tensor: TensorSpec, model: ModelInfo) -> tuple[str, ...]:
    """For a 3-D stack of experts, the name prefixes of the layers into which each expert's rows are split.

    It is empty for any other tensor, and for a stack whose order of rows is not known.
    """
    stack = tensor.name.partition(".experts.")[2] if len(tensor.shape) == 3 else ""
    if model.architecture.interleaved_experts:
        return _GPT_OSS_PROJECTIONS.get(stack, ())
    return () if f"{tensor.name}_bias" in model.tensors else _PROJECTIONS.get(stack, ())


def has_unloadable_experts(model: ModelInfo) -> bool:
    """Whether another tool split the experts of a model that transformers can build only from 3-D stacks."""
    separate = (experts_module(name) and name.endswith(".weight") for name in model.tensors)
    return model.architecture.only_stacked_experts and any(separate)
