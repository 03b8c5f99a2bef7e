"""Plans the scales with which a runtime quantizes its KV cache or a layer's input: new ones, and a source's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from qconvert.checkpoint.entry import INPUT_SCALE, KEPT_PART, KV_SCALE, ManifestEntry, Part
from qconvert.checkpoint.source import Checkpoint
from qconvert.containers.dtypes import FLOAT_DTYPES
from qconvert.containers.safetensors import TensorLocation, TensorSpec
from qconvert.errors import QConvertError
from qconvert.formatting import plural
from qconvert.models.kv_cache import SCALE_NAMES, cached_attentions, has_latent_attention
from qconvert.models.roles import ModelInfo
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import TensorChoice
from qconvert.planning.smoothing import SmoothingPlan
from qconvert.targets.runtimes import Deployment

_KV_NAME = re.compile(r"(.*?)(?:\.(?:k|v|qkv)_proj|(?<=self_attn)\.attn)?\.(k|v|kv)_scale")
"""Other tools also put these scales in a projection, and older files have one scale for both keys and values."""
_INPUT_NAME = re.compile(r"(.*\.|)(?:input_scale|scale_input)")
_CACHED_PRODUCER = re.compile(r"\.((v|qkv)_proj|kv_a_layernorm)\.weight$")


@dataclass(frozen=True)
class RuntimeScale:
    spec: TensorSpec
    role: str
    beside: str
    """The tensor in whose shard it is stored."""
    source: TensorLocation | None = None
    """None if it is calibrated."""

    def entry(self, shard: int) -> ManifestEntry:
        kept = "scale for the KV cache" if self.role == KV_SCALE else "scale for a layer's input"
        return ManifestEntry(self.spec, shard, self.role, {KEPT_PART: Part(self.spec.name)}, kept=kept)


@dataclass
class ScalePlan:
    scales: list[RuntimeScale] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def require_kv_cache(source: Checkpoint, deployment: Deployment) -> None:
    """Raise if `--kv-cache` does not apply to this model."""
    if not deployment.has_config:
        raise QConvertError("--kv-cache needs a config.json. Convert the model's folder, and not a weights file.")
    remedy = "Drop --kv-cache. A server can still keep an FP8 cache without scales, with its --kv-cache-dtype option."
    if has_latent_attention(deployment.model):
        reason = "it caches one compressed vector for both keys and values"
        raise QConvertError(f"--kv-cache does not support latent attention (MLA): {reason}. {remedy}")
    if not cached_attentions(deployment.model):
        raise QConvertError(f"--kv-cache found no attention layer of a known kind in {source.path}. {remedy}")
    for runtime in deployment.runtimes:
        if refusal := runtime.check_kv_scales(deployment.model, per_head=False):
            raise QConvertError(f"{refusal.reason}. Use --runtime vllm, or drop --kv-cache.")


def plan_runtime_scales(
    source: Checkpoint, deployment: Deployment, choices: Mapping[str, TensorChoice], smoothing: SmoothingPlan,
    calibrates_kv_cache: bool,
) -> ScalePlan:  # fmt: skip
    """Each of the source's scales is either stored again or counted in a note."""
    plan, left = ScalePlan(), dict(source.runtime_scales)
    kv_scales = {name: left.pop(name) for name in source.runtime_scales if _KV_NAME.fullmatch(name)}
    if calibrates_kv_cache:
        plan.scales += _calibrated(deployment.model)
        plan.notes += ["The source's KV-cache scales were replaced by newly calibrated ones."] * bool(kv_scales)
    elif kv_scales and (reason := _why_unusable(kv_scales, source, deployment, smoothing)):
        plan.notes.append(f"The source's KV-cache scales were dropped: {reason}.")
    elif kv_scales:
        plan.scales += _renamed_kv_scales(kv_scales, source)
        plan.notes.append("The source's KV-cache scales were kept.")

    target = deployment.target
    for name, tensor in source.runtime_scales.items() if target.stores_input_scales else ():
        if (match := _INPUT_NAME.fullmatch(name)) and tensor.size == 1 and tensor.dtype in FLOAT_DTYPES:
            weight = choices.get(f"{match[1]}weight")
            if weight and weight.method == REPACK and f"{match[1]}input_scale" not in source.tensors:
                spec = TensorSpec(f"{match[1]}input_scale", tensor.dtype, tensor.shape)
                plan.scales.append(RuntimeScale(spec, INPUT_SCALE, weight.tensor.name, left.pop(name)))
    if left:
        why = f"--layout {target.name} does not store them"
        if target.stores_input_scales:
            why = "only the input_scale of a weight that keeps its codes is stored"
        plan.notes.append(
            f"{plural(len(left), 'activation scale')} of the source, such as {min(left)}, dropped: {why}."
        )
    return plan


def _calibrated(model: ModelInfo) -> Iterator[RuntimeScale]:
    """A layer that shares another's cache gets scales too, because vLLM dequantizes with the reading layer's."""
    for attention in cached_attentions(model):
        dtype = model.tensors[attention.weight].dtype  # transformers fails on scales of another dtype than the model's
        for key in SCALE_NAMES:
            yield RuntimeScale(TensorSpec(f"{attention.module}.{key}", dtype, (1,)), KV_SCALE, attention.weight)


def _why_unusable(
    scales: Mapping[str, TensorLocation], source: Checkpoint, deployment: Deployment, smoothing: SmoothingPlan
) -> str | None:
    """Why the output cannot keep the source's KV-cache scales, and what to do instead."""
    calibrate = "--kv-cache fp8 calibrates new ones"
    if not deployment.target.stores_kv_scales:
        return f"--layout {deployment.target.name} does not store them. --layout compressed-tensors does"
    if not (servers := [runtime for runtime in deployment.runtimes if runtime.quantizes_kv_cache]):
        return "the runtime does not keep its KV cache in FP8"
    if not source.has_fp8_kv_cache or any(scale.dtype not in FLOAT_DTYPES for scale in scales.values()):
        return f"they are not FP8 scales for each tensor or head. {calibrate}"
    if refusal := servers[0].check_kv_scales(deployment.model, any(scale.size > 1 for scale in scales.values())):
        return f"{refusal.reason}. --runtime vllm keeps them"
    if any(fold.rows and _CACHED_PRODUCER.search(name) for name, fold in smoothing.folds.items()):
        return f"folded column scales change the cached values. --no-balance keeps them, and {calibrate}"
    return None


def _renamed_kv_scales(scales: Mapping[str, TensorLocation], source: Checkpoint) -> list[RuntimeScale]:
    first_in_module = {name.rsplit(".", 2)[0]: name for name in reversed(source.tensors)}
    renamed = {}
    for match in filter(None, map(_KV_NAME.fullmatch, scales)):
        tensor, beside = scales[match[0]], first_in_module.get(match[1], next(iter(source.tensors)))
        for kind in match[2]:
            spec = TensorSpec(f"{match[1]}.{kind}_scale", tensor.dtype, tensor.shape)
            renamed[spec.name] = RuntimeScale(spec, KV_SCALE, beside, tensor)
    return list(renamed.values())
