"""Targets: what the runtimes that load each layout accept, and the config that they need. Does not import torch."""

from qconvert.targets.awq import AwqTarget, AwqV2Target
from qconvert.targets.base import Refusal, Target
from qconvert.targets.bnb import BnbTarget
from qconvert.targets.comfyui import ComfyuiTarget
from qconvert.targets.compressed_tensors import CompressedTensorsTarget
from qconvert.targets.gguf import GgufTarget
from qconvert.targets.gptq import GptqTarget
from qconvert.targets.mlx import MlxTarget
from qconvert.targets.native import NativeTarget

TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        NativeTarget(), BnbTarget(), CompressedTensorsTarget(), AwqTarget(), AwqV2Target(),
        GptqTarget(), ComfyuiTarget(), GgufTarget(), MlxTarget(),
    )
}  # fmt: skip
"""By the value of `--layout`."""

__all__ = ["TARGETS", "Refusal", "Target"]
