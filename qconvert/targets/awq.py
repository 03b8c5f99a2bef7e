"""AWQ: AutoAWQ's GEMM format for vLLM, SGLang and transformers, and the gemv_fast format for transformers."""

from collections.abc import Mapping

from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.layouts.awq import UINT4, AwqCodec
from qconvert.layouts.awq_v2 import AwqV2Codec
from qconvert.models.architectures import architecture_of
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.targets.base import Entries, Refusal, Target, expert_warning, keep_if_expert, keep_if_float32
from qconvert.targets.load_commands import peft_lines, pretrained_line, vllm_line
from qconvert.targets.module_lists import has_experts, skip_list


class AwqTarget(Target):
    name = "awq"
    codec = AwqCodec()
    default_scheme = "int4"
    group_sizes: tuple[int, ...] = (128, 64, 32)
    adapter_folder: str | None = "adapter"
    fuses = True
    version = "gemm"

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        return None if scheme.grid == UINT4 and scheme.grouped else Refusal("it supports only grouped int4")

    def check_tensor(self, tensor: TensorSpec, role: str, view: str, scheme: Scheme, config: Json) -> Refusal | None:
        refusal = keep_if_float32(tensor) or super().check_tensor(tensor, role, view, scheme, config)
        if not refusal and architecture_of(config).scaled_activations:
            reason = f"its runtimes look for scaled activation functions in {config['model_type']}"
            return Refusal(f"{reason}. Use --layout compressed-tensors")
        return refusal

    def check_model(self, entries: Entries) -> Refusal | None:
        return expert_warning(self.name) if has_experts(entries) else None

    def shape_multiples(self, scheme: Scheme) -> Shape2:
        return 8, min(self.group_sizes)

    def model_wide(self, scheme: Scheme) -> Mapping[str, object]:
        return {"group size": scheme.block}

    def config(self, entries: Entries) -> Json:
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": next(entry.qspec.scheme.block[1] for entry in entries if entry.qspec),
            "zero_point": True,
            "version": self.version,
            "modules_to_not_convert": skip_list(entries),
        }

    def load_commands(self, path: str, entries: Entries, config: Json) -> list[str]:
        transformers = [pretrained_line(path, config, "gptqmodel"), *peft_lines(path, entries)]
        return [vllm_line(path, entries), *([] if self.check_model(entries) else transformers)]


class AwqV2Target(AwqTarget):
    name = "awq-v2"
    codec = AwqV2Codec()
    group_sizes = (128,)
    adapter_folder = None
    fuses = False
    version = "gemv_fast"

    def check_tensor(self, tensor: TensorSpec, role: str, view: str, scheme: Scheme, config: Json) -> Refusal | None:
        return keep_if_expert(tensor, self.name) or super().check_tensor(tensor, role, view, scheme, config)

    def load_commands(self, path: str, entries: Entries, config: Json) -> list[str]:
        return [pretrained_line(path, config, "gptqmodel and a GPU", 'dtype="float16"', 'device_map="cuda"')]
