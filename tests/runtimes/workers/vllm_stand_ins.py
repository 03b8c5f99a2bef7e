"""What lets vLLM's CUDA wheel build and load a model on a machine with no GPU. Import this before vLLM."""

import os
import sys
from types import SimpleNamespace

from tests.runtimes.workers import torchvision_stand_in

os.environ |= {
    # Without these, vLLM probes an outside address to find its own, and reports usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

_KERNEL_CHOOSERS = tuple(
    f"vllm.model_executor.{package}"
    for package in ("kernels.linear", "layers.quantization", "layers.fused_moe.oracle", "layers.fused_moe.experts")
)


def install():
    torchvision_stand_in.install()
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform

    # It demands triton-cpu, and sets up CPU workers.
    CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
    # Its CPU attention has no FP8 cache. The layers still make their scales, which is all that loading needs.
    choose_attention = CpuPlatform.get_attn_backend_cls
    CpuPlatform.get_attn_backend_cls = staticmethod(
        lambda backend, attn_selector_config, **options: choose_attention(
            backend, attn_selector_config._replace(kv_cache_dtype="auto"), **options
        )
    )
    # vLLM inspects each model class in a new process, to keep CUDA out of this one.
    registry._run_in_subprocess = lambda function, *args, **kwargs: function()
    registry._LazyRegisteredModel._load_modelinfo_from_cache = lambda *args: None
    registry._LazyRegisteredModel._save_modelinfo_to_cache = lambda *args: None
    _choose_hopper_kernels()


def _choose_hopper_kernels():
    """The code that chooses quantization methods and kernels sees an H100, and so applies their limits on shapes."""
    from vllm import _custom_ops
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    class Hopper(Platform):
        _enum = PlatformEnum.CUDA
        device_name = device_type = "cuda"

        @classmethod
        def get_device_capability(cls, device_id=0):
            return DeviceCapability(9, 0)

        @classmethod
        def get_device_name(cls, device_id=0):
            return "NVIDIA H100"

        @classmethod
        def supports_fp8(cls):
            return True

    def attribute(platform, name):
        caller = sys._getframe(1)
        choosing = caller.f_globals["__name__"].startswith(_KERNEL_CHOOSERS) and caller.f_code.co_name != "<module>"
        return getattr(hopper, name) if choosing else object.__getattribute__(platform, name)

    hopper = Hopper()
    type(current_platform).__getattribute__ = attribute
    # These ask the compiled extension which kernels it has.
    for name in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(_custom_ops, f"cutlass_{name}", lambda capability: True)
    _custom_ops.cutlass_scaled_mm_supports_fp4 = lambda capability: False


def become_rank(rank, size):
    """Process groups that give a rank and a size. Loading never communicates."""
    from vllm.distributed import parallel_state

    def group(rank, size):
        ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
        torch_group = SimpleNamespace(rank=lambda: rank, size=lambda: size)
        groups = {"device_group": torch_group, "cpu_group": torch_group, "device_communicator": None}
        return SimpleNamespace(rank=rank, rank_in_group=rank, local_rank=rank, world_size=size, **ends, **groups)

    for name in ("_WORLD", "_TP", "_ETP", "_EP"):
        setattr(parallel_state, name, group(rank, size))
    for name in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, group(0, 1))
