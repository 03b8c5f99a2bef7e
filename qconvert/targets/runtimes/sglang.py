"""SGLang. tests/runtimes checks these limits against its loaders."""

import re

from qconvert._os import shell_command
from qconvert.checkpoint.entry import ManifestEntry
from qconvert.models.experts import experts_module, is_ungated_up
from qconvert.models.parallel import is_row_parallel, rank_slice
from qconvert.models.roles import ModelInfo
from qconvert.schemes.grids import E2M1, E4M3, IntGrid
from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Entries, Refusal, keep
from qconvert.targets.runtimes.base import Deployment, has_kv_scales, max_rank
from qconvert.targets.runtimes.servers import Server

_SGLANG_READS_KV_SCALES = re.compile(r"llama|mistral|phi3|nemotron_h|(gemma[34]|qwen3_5(_moe)?)(_text)?")
"""Its other models build their attention without scales, or do not map the checkpoint's names to them."""
_SHARED_EXPERT = re.compile(r"\.shared_experts?\.")
_MARLIN_TILE = (64, 128)


class SGLang(Server):
    name, title = "sglang", "SGLang"

    def applies_by_default(self, model: ModelInfo) -> bool:
        """Never, because its limits keep layers in floating point that the other runtimes can load quantized."""
        return False

    def check_kv_scales(self, model: ModelInfo, per_head: bool) -> Refusal | None:
        if not _SGLANG_READS_KV_SCALES.fullmatch(model_type := str(model.setting("model_type"))):
            return Refusal(f"SGLang is not known to read KV-cache scales for {model_type}")
        return Refusal("SGLang does not read a scale for each head") if per_head else None

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        weight_only = not (entry.qspec and entry.qspec.activations)
        if len(entry.source.shape) > 1 and weight_only and not _fits_marlin(entry, scheme, deployment):
            return keep(
                "SGLang's Marlin kernels need outputs in multiples of {}, and inputs of {}".format(*_MARLIN_TILE)
            )
        if deployment.target.shares_tensor_scale(scheme) and _lacks_fused_scales(entry.name, deployment.model):
            return keep("SGLang does not load this fused layer's per-tensor scales")
        is_read = deployment.model.architecture.sglang_reads_shared_expert and _SHARED_EXPERT.search(entry.name)
        if is_read and weight_only and scheme.grid != E4M3 and deployment.target.name != "awq":
            return keep("SGLang reads this model's shared expert without calling its layers")
        return super().check_tensor(entry, scheme, deployment)

    def _check_vocabulary(
        self, layer: str, entry: ManifestEntry, scheme: Scheme, deployment: Deployment
    ) -> Refusal | None:
        if deployment.target.name == "awq":
            return keep("SGLang does not load this layer quantized in the awq layout")
        return super()._check_vocabulary(layer, entry, scheme, deployment)

    def check_model(self, entries: Entries, deployment: Deployment) -> Refusal | None:
        if refusal := super().check_model(entries, deployment):
            return refusal
        kept = (entry.name for entry in entries if entry.role == "expert" and not entry.qspec)
        if deployment.target.name == "gptq" and (module := next(filter(None, map(experts_module, kept)), None)):
            reason = f"in the gptq layout it needs all experts quantized, and {module} is not"
            return Refusal(f"{reason}. Use --layout compressed-tensors")
        return None

    def _check_scheme(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        if deployment.target.name == "compressed-tensors" and scheme.grid.bits not in (4, 8):
            return Refusal(f"it has no weight-only kernel for {scheme.name}. Use -s int4-sym, or --runtime vllm")
        refusal = self._check_experts(entry, scheme, deployment) if experts_module(entry.name) else None
        return refusal or super()._check_scheme(entry, scheme, deployment)

    def _check_experts(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        is_integer, model = isinstance(scheme.grid, IntGrid), deployment.model
        if model.architecture.interleaved_experts:
            remedy = "Use --runtime vllm and --layout compressed-tensors with -s mxfp4"
            return Refusal(f"it reads gpt-oss's experts only in their original format. {remedy}")
        if is_integer and entry.qspec and entry.qspec.activations:
            return Refusal("it has no kernel for experts with int8 inputs. Use -s fp8 with --activations fp8")
        if is_integer and is_ungated_up(entry.name, model):
            remedy = "Use --layout compressed-tensors with -s nvfp4"
            return Refusal(f"its kernels for integer experts need a gate projection, which these lack. {remedy}")
        if scheme == PRESETS["mxfp4"]:
            return Refusal("it skips MXFP4 experts in this layout, and runs random ones. Use -s nvfp4")
        if scheme.zero and deployment.target.name == "compressed-tensors":
            return Refusal(f"it needs symmetric experts. Use -s int{scheme.grid.bits}-sym")
        return None

    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]:
        words = ["python", "-m", "sglang.launch_server", "--model-path", path]
        if deployment.tp_size > 1:
            words += ["--tp-size", str(deployment.tp_size)]
        words += ["--kv-cache-dtype", "fp8_e4m3"] * has_kv_scales(entries)
        words += ["--disable-shared-experts-fusion"] * _shared_experts_differ(entries)
        if max_rank(entries):
            words += ["--lora-paths", f"corrected={path}/adapter"]
        return [shell_command(words)]


def _lacks_fused_scales(name: str, model: ModelInfo) -> bool:
    """Latent attention's fused projection has room for one scale only. A q without a k leaves two scales unset."""
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    keys = (f"{parent}.{key}.weight" for key in ("k_proj", "kv_a_proj_with_mqa"))
    return leaf == "q_a_proj" or (leaf == "q_proj" and not any(key in model.tensors for key in keys))


def _fits_marlin(entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> bool:
    outputs, inputs = rank_slice(entry, deployment.model, deployment.tp_size)
    rows, columns = _MARLIN_TILE
    if experts_module(entry.name) and (scheme.grid != E2M1 or is_row_parallel(entry.name)):
        columns = rows
    return not (inputs % columns or any(size % rows for size in outputs))


def _shared_experts_differ(entries: Entries) -> bool:
    """SGLang may load a shared expert as one more routed expert, which works only if they are stored alike."""
    weights = [entry for entry in entries if len(entry.source.shape) > 1 and entry.role in ("linear", "expert")]
    shared = {entry.qspec and entry.qspec.scheme for entry in weights if _SHARED_EXPERT.search(entry.name)}
    routed = {entry.qspec and entry.qspec.scheme for entry in weights if experts_module(entry.name)}
    return bool(shared and routed) and shared != routed
