"""vLLM and SGLang. tests/runtimes checks these limits against their loaders."""

import math
import re
import shlex
from collections.abc import Iterator

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.layouts.compressed_tensors import FP8_BLOCK
from qconvert.models.experts import experts_module, is_ungated_up
from qconvert.models.parallel import attention_heads, heads_divide, is_row_parallel, rank_slice
from qconvert.models.roles import ModelInfo
from qconvert.schemes.grids import E2M1, E4M3, IntGrid
from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Entries, Refusal, codes_per_word, keep
from qconvert.targets.runtimes.base import Deployment, Runtime, has_kv_scales, is_diffusers, max_rank

_ALWAYS_FLOAT = re.compile(r"\.(indexer\.(wk|weights_proj)|in_proj_(a|b|ba))\.weight$")
"""Narrow layers that servers build without quantization, or that their kernels cannot tile."""
_SGLANG_READS_KV_SCALES = re.compile(r"llama|mistral|phi3|nemotron_h|(gemma[34]|qwen3_5(_moe)?)(_text)?")
"""Its other models build their attention without scales, or do not map the checkpoint's names to them."""
_SHARED_EXPERT = re.compile(r"\.shared_experts?\.")
_MARLIN_TILE = (64, 128)


class Server(Runtime):
    layouts = ("compressed-tensors", "awq", "gptq")
    tensor_parallel = True
    quantizes_kv_cache = True
    loads_stacked_experts = True

    def needed_activations(self, scheme: Scheme, model: ModelInfo) -> str | None:
        """There are no weight-only FP8 kernels for block scales or for experts."""
        return "fp8" if scheme.grid == E4M3 and (scheme.block == FP8_BLOCK or model.has_experts) else None

    def check_source(self, deployment: Deployment) -> Refusal | None:
        if is_diffusers(deployment.model):
            return Refusal("it is a diffusers model. Use --runtime diffusers or comfyui")
        return super().check_source(deployment)

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        if _ALWAYS_FLOAT.search(entry.name):
            return keep("a layer that vLLM and SGLang need in floating point")
        if entry.name.endswith(".kv_b_proj.weight") and scheme.grid != E4M3:
            return keep("latent attention reads this weight without calling its layer")
        rows = _row_multiple(scheme, deployment)
        if rows > 1 and len(entry.source.shape) > 1 and not _has_whole_blocks(entry, rows, deployment):
            return keep(f"fused layers and experts need outputs in multiples of {rows} in this format")
        permuted = deployment.model.architecture.permuted_qk
        if permuted and re.search(r"\.[qk]_proj\.weight$", entry.name) and not _can_permute_rows(scheme, deployment):
            return keep("servers reorder the rows of Llama 4's q and k, which this format does not allow")
        return super().check_tensor(entry, scheme, deployment)

    def check_model(self, entries: Entries, deployment: Deployment) -> Refusal | None:
        for entry in entries:
            if entry.qspec and (refusal := self._check_scheme(entry, entry.qspec.scheme, deployment)):
                return refusal
        return _check_ranks(entries, deployment)

    def _check_scheme(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        layout, is_expert = deployment.target.name, experts_module(entry.name) is not None
        activations = entry.qspec and entry.qspec.activations
        if layout == "gptq" and (scheme.zero or scheme.grid.bits not in (4, 8)):
            reason = "it reads the gptq layout only as symmetric integers of 4 or 8 bits. Use -s int4-sym"
            return Refusal(reason, fatal=is_expert)
        if scheme.grid == E4M3 and (is_expert or scheme.block == FP8_BLOCK) and not activations:
            what = "FP8 experts" if is_expert else "FP8 with block scales"
            return Refusal(f"it runs {what} only with FP8 inputs. Use --activations fp8", fatal=False)
        if entry.split and deployment.model.architecture.interleaved_experts:
            packed = scheme == PRESETS["mxfp4"] or (isinstance(scheme.grid, IntGrid) and not scheme.zero)
            if layout != "compressed-tensors" or activations or not packed:
                remedy = "Use --layout compressed-tensors with -s mxfp4 or int4-sym"
                return Refusal(f"it reads gpt-oss's experts only as MXFP4 or symmetric integers. {remedy}")
        return None


class VLLM(Server):
    name, title = "vllm", "vLLM"

    def notes(self, entries: Entries, deployment: Deployment) -> Iterator[str]:
        if (model_type := deployment.model.setting("model_type")) and not deployment.model.known:
            yield (
                f"qconvert does not know the architecture {model_type}. Which layers {self.title} fuses, and which it "
                "needs in floating point, was inferred from their names and could not be checked."
            )
        if any(entry.qspec and entry.qspec.scheme == PRESETS["mxfp4"] for entry in entries):
            yield (
                "On Blackwell GPUs, vLLM also quantizes the activations of mxfp4 layers to 4 bits, which loses more "
                "accuracy than `verify` measures. nvfp4 and int4-sym keep their activations in 16 bits."
            )
        architecture = deployment.model.architecture
        expert_grids = {entry.qspec.scheme.grid for entry in entries if entry.qspec and experts_module(entry.name)}
        if architecture.router_scales_inputs and E2M1 in expert_grids:
            yield (
                "WARNING: vLLM's Marlin kernels for FP4 experts apply this model's router weights twice, which gives "
                "wrong outputs and no error. Use -s int4-sym or -s fp8."
            )
        if architecture.interleaved_experts and expert_grids:
            yield "These experts load in vLLM 0.36. vLLM 0.25 raises an IndexError on them."

    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]:
        words = ["vllm", "serve", path]
        if deployment.ranks > 1:
            words += ["--tensor-parallel-size", str(deployment.ranks)]
        words += ["--kv-cache-dtype", "fp8"] * has_kv_scales(entries)
        if rank := max_rank(entries):
            words += ["--enable-lora", "--max-lora-rank", str(max(8, 1 << (rank - 1).bit_length()))]
            words += ["--lora-modules", f"corrected={path}/adapter"]
        return [shlex.join(words)]


class SGLang(Server):
    name, title = "sglang", "SGLang"

    def is_usual_for(self, model: ModelInfo) -> bool:
        """Its limits keep layers in floating point that the other runtimes can load quantized."""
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
        is_read = deployment.model.architecture.sglang_reads_shared_expert and _SHARED_EXPERT.search(entry.name)
        if is_read and weight_only and scheme.grid != E4M3 and deployment.target.name != "awq":
            return keep("SGLang reads this model's shared expert without calling its layers")
        return super().check_tensor(entry, scheme, deployment)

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
        if deployment.ranks > 1:
            words += ["--tp-size", str(deployment.ranks)]
        words += ["--kv-cache-dtype", "fp8_e4m3"] * has_kv_scales(entries)
        words += ["--disable-shared-experts-fusion"] * _shared_experts_differ(entries)
        if max_rank(entries):
            words += ["--lora-paths", f"corrected={path}/adapter"]
        return [shlex.join(words)]


def _row_multiple(scheme: Scheme, deployment: Deployment) -> int:
    """How many rows share a block scale or a packed word. gptq stores zero points even if it is symmetric."""
    packs_rows = scheme.zero or deployment.target.name == "gptq"
    word = codes_per_word(scheme) if packs_rows and isinstance(scheme.grid, IntGrid) else 1
    return math.lcm(max(1, scheme.block[0]), word)


def _has_whole_blocks(entry: ManifestEntry, rows: int, deployment: Deployment) -> bool:
    """Blocks are concatenated with the rows, so only a fused layer's last projection may end in mid-block."""
    outputs, fused = rank_slice(entry, deployment.model, 1).outputs, deployment.fused.get(entry.name)
    is_last = not experts_module(entry.name) and (fused is None or fused.members[-1] == entry.name)
    return not any(size % rows for size in (outputs[:-1] if is_last else outputs))


def _fits_marlin(entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> bool:
    outputs, inputs = rank_slice(entry, deployment.model, deployment.ranks)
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


def _can_permute_rows(scheme: Scheme, deployment: Deployment) -> bool:
    return deployment.target.name == "compressed-tensors" and not scheme.zero and scheme.block != FP8_BLOCK


def _check_ranks(entries: Entries, deployment: Deployment) -> Refusal | None:
    if deployment.ranks == 1 or not (reason := _unsliceable(entries, deployment, deployment.ranks)):
        return None
    smaller = range(min(deployment.ranks - 1, 64), 1, -1)
    working = next((ranks for ranks in smaller if not _unsliceable(entries, deployment, ranks)), 1)
    return Refusal(f"with --tensor-parallel {deployment.ranks}, {reason}. Use --tensor-parallel {working}")


def _unsliceable(entries: Entries, deployment: Deployment, ranks: int) -> str | None:
    """Why the model cannot be sliced across this many ranks, or None."""
    model = deployment.model
    if not heads_divide(model, ranks):
        return "the ranks cannot share its {} attention heads and {} key-value heads".format(*attention_heads(model))
    for entry in entries:
        if (qspec := entry.qspec) is None:
            continue
        scheme, (outputs, inputs), whole = qspec.scheme, rank_slice(entry, model, ranks), rank_slice(entry, model, 1)
        word = codes_per_word(scheme) if isinstance(scheme.grid, IntGrid) and not qspec.activations else 1
        rows, columns = _row_multiple(scheme, deployment), math.lcm(max(1, scheme.block[1]), word)
        if inputs != whole.inputs and inputs % columns:
            return f"each rank's {float(inputs):g} inputs of {entry.name} are not a multiple of {columns}"
        if outputs != whole.outputs and (size := next((size for size in outputs if size % rows), None)):
            return f"each rank's {float(size):g} outputs of {entry.name} are not a multiple of {rows}"
    return None
