"""Plans the scales with which a runtime quantizes its KV cache. They are stored beside the model's tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

from qconvert.checkpoint.entry import KEPT_PART, KV_SCALE, ManifestEntry, Part
from qconvert.checkpoint.source import Checkpoint
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.models.kv_cache import SCALE_NAMES, cached_attentions, has_latent_attention
from qconvert.models.roles import ModelInfo
from qconvert.targets.runtimes import Deployment


@dataclass(frozen=True)
class RuntimeScale:
    spec: TensorSpec
    role: str
    beside: str
    """The tensor in whose shard it is stored."""

    def entry(self, shard: int) -> ManifestEntry:
        return ManifestEntry(self.spec, shard, self.role, {KEPT_PART: Part(self.spec.name)}, kept="calibrated scale")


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


def calibrated_scales(model: ModelInfo) -> Iterator[RuntimeScale]:
    """A layer that shares another's cache gets scales too, because vLLM dequantizes with the reading layer's."""
    for attention in cached_attentions(model):
        # transformers fails on scales whose dtype is not the model's.
        dtype = model.tensors[attention.weight].dtype
        for key in SCALE_NAMES:
            yield RuntimeScale(TensorSpec(f"{attention.module}.{key}", dtype, (1,)), KV_SCALE, attention.weight)
