"""What lets SGLang build and load a model on a machine with no GPU and no kernels. Import this before SGLang."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch

from tests.runtimes.workers import torchvision_stand_in

os.environ |= {
    # Without the first, SGLang probes an outside address to find its own.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "TQDM_DISABLE": "1",
}

_KERNEL_PACKAGES = ("triton", "sgl_kernel", "vllm")
"""Without a GPU, SGLang borrows kernels from vLLM. The real vLLM is never imported in this process."""


class _KernelModule(ModuleType):
    """Has every name. SGLang defines and imports its kernels at import time, but loading calls none."""

    __version__ = "3.6.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, MagicMock(name=name))
        return getattr(self, name)


class _KernelImporter:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in _KERNEL_PACKAGES else None

    def create_module(self, spec):
        return _KernelModule(spec.name)

    def exec_module(self, module):
        pass


def install():
    torchvision_stand_in.install()
    # These work without Triton, but not with a stand-in for it.
    for name in ("torch._dynamo", "torch.utils.flop_counter", "torch._inductor.runtime.triton_heuristics"):
        importlib.import_module(name)
    importlib.import_module("compressed_tensors")
    sys.meta_path.insert(0, _KernelImporter())
    importlib.import_module("triton.runtime.driver").active.get_current_target().backend = "cpu"


def become_rank(rank, size):
    """Publishes default server settings, and process groups that give a rank and a size."""
    from sglang.srt import runtime_context
    from sglang.srt.server_args import ServerArgs

    def group(rank, size):
        ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
        torch_group = SimpleNamespace(rank=lambda: rank, size=lambda: size)
        groups = {"device_group": torch_group, "cpu_group": torch_group, "device": torch.device("cpu")}
        return SimpleNamespace(rank=rank, rank_in_group=rank, world_size=size, **ends, **groups)

    runtime_context.reset_context()
    settings = ServerArgs(
        model_path="dummy", tp_size=size, device="cuda", disable_shared_experts_fusion=True, enable_multimodal=True
    )
    runtime_context.publish(settings, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank))
    groups = {name: group(rank, size) for name in ("world", "tp", "attn_tp", "moe_tp", "shared_experts_tp")}
    groups |= {name: group(0, 1) for name in ("pp", "moe_ep", "moe_dp", "attn_cp", "dcp")}
    runtime_context.get_parallel().override_permanently(**{f"{name}_group": value for name, value in groups.items()})


def choose_hopper_methods():
    """The code that chooses quantization methods sees an H100."""
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.srt.layers.quantization"):
            if "_is_cuda" in vars(module):
                module._is_cuda = True
            if "get_device_capability" in vars(module):
                module.get_device_capability = lambda device_id=0: (9, 0)
