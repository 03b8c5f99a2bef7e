"""The limits that vLLM and SGLang share."""

import math
import re

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.layouts.compressed_tensors import FP8_BLOCK
from qconvert.models.experts import experts_module
from qconvert.models.module_names import module_of, vocabulary_layer
from qconvert.models.parallel import attention_heads, heads_divide, rank_slice
from qconvert.models.roles import ModelInfo
from qconvert.schemes.grids import E4M3, IntGrid
from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Entries, Refusal, codes_per_word, keep
from qconvert.targets.runtimes.base import Deployment, Runtime, is_diffusers
from qconvert.targets.runtimes.vocabulary import check_vocabulary_layer

_ALWAYS_FLOAT = re.compile(r"\.(indexer\.(wk|weights_proj)|in_proj_(a|b|ba))\.weight$")
"""Narrow layers that servers build without quantization, or that their kernels cannot tile."""
_VOCABULARY_PADDING = 64
"""Servers pad the vocabulary to a multiple of this, and their loaders pad transposed tensors along the wrong axis."""


class Server(Runtime):
    layouts = ("compressed-tensors", "awq", "gptq")
    tensor_parallel = True
    quantizes_kv_cache = True
    loads_stacked_experts = True

    def needed_activations(self, scheme: Scheme, model: ModelInfo) -> str | None:
        """There are no weight-only FP8 kernels for block scales or for experts."""
        return "fp8" if scheme.grid == E4M3 and (scheme.block == FP8_BLOCK or model.has_experts) else None

    def has_fast_kernel(self, entry: ManifestEntry) -> bool:
        """Weight-only experts have fused kernels for symmetric integers in groups."""
        qspec = entry.qspec
        if not qspec or qspec.activations or not experts_module(entry.name):
            return True
        return qspec.scheme.grouped and not qspec.scheme.zero

    def check_source(self, deployment: Deployment) -> Refusal | None:
        if is_diffusers(deployment.model):
            return Refusal("it is a diffusers model. Use --runtime diffusers or comfyui")
        return super().check_source(deployment)

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        if (layer := vocabulary_layer(entry.name)) and (
            refusal := self._check_vocabulary(layer, entry, scheme, deployment)
        ):
            return refusal
        if _ALWAYS_FLOAT.search(entry.name):
            return keep("a layer that vLLM and SGLang need in floating point")
        if entry.name.endswith(".kv_b_proj.weight") and scheme.grid != E4M3:
            return keep("latent attention reads this weight without calling its layer")
        rows = _row_multiple(scheme, deployment)
        if rows > 1 and len(entry.source.shape) > 1 and not _has_whole_blocks(entry, rows, deployment):
            return keep(f"fused layers and experts need outputs in multiples of {rows} in this format")
        permuted = deployment.model.architecture.permuted_qk
        if (
            permuted
            and re.search(r"\.[qk]_proj\.weight$", entry.name)
            and not self._can_permute_rows(scheme, deployment)
        ):
            return keep("servers reorder the rows of Llama 4's q and k, which this format does not allow")
        return super().check_tensor(entry, scheme, deployment)

    def _check_vocabulary(
        self, layer: str, entry: ManifestEntry, scheme: Scheme, deployment: Deployment
    ) -> Refusal | None:
        if refusal := check_vocabulary_layer(layer, self.title, deployment.model):
            return refusal
        if scheme.block == FP8_BLOCK:
            return keep(f"{self.title} does not load block scales in this layer")
        if deployment.target.name in ("awq", "gptq") and entry.source.shape[0] % _VOCABULARY_PADDING:
            return keep(f"{self.title} needs a vocabulary that is a multiple of {_VOCABULARY_PADDING} in this layout")
        return None

    def _can_permute_rows(self, scheme: Scheme, deployment: Deployment) -> bool:
        """Whether its loader reorders every part of a quantized q or k projection that has rows."""
        return False

    def check_model(self, entries: Entries, deployment: Deployment) -> Refusal | None:
        for entry in entries:
            if entry.qspec and (refusal := self._check_scheme(entry, entry.qspec.scheme, deployment)):
                return refusal
        return _check_fused_sets(entries, deployment) or _check_ranks(entries, deployment)

    def _check_scheme(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        layout, is_expert = deployment.target.name, experts_module(entry.name) is not None
        activations = entry.qspec and entry.qspec.activations
        if layout == "gptq" and (scheme.zero or scheme.grid.bits not in (4, 8)):
            reason = "it reads the gptq layout only as symmetric integers of 4 or 8 bits. Use -s int4-sym"
            return Refusal(reason, fatal=is_expert)
        if entry.split and deployment.model.architecture.interleaved_experts:
            packed = scheme == PRESETS["mxfp4"] or (isinstance(scheme.grid, IntGrid) and not scheme.zero)
            if layout != "compressed-tensors" or activations or not packed:
                remedy = "Use --layout compressed-tensors with -s mxfp4 or int4-sym"
                return Refusal(f"it reads gpt-oss's experts only as MXFP4 or symmetric integers. {remedy}")
        if scheme.grid == E4M3 and (is_expert or scheme.block == FP8_BLOCK) and not activations:
            what = "FP8 experts" if is_expert else "FP8 with block scales"
            return Refusal(f"it runs {what} only with FP8 inputs. Use --activations fp8", fatal=False)
        return None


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


def _check_fused_sets(entries: Entries, deployment: Deployment) -> Refusal | None:
    """In an unknown architecture, names only suggest that layers are fused, so that is not fatal."""
    storage = {entry.name: entry.qspec and (entry.qspec.scheme, entry.qspec.activations) for entry in entries}
    for group in deployment.same_scheme_groups:
        names = [name for name in group if name in storage]
        if other := next((name for name in names if storage[name] != storage[names[0]]), None):
            modules = ", ".join(map(module_of, names[:3])) + (" and the other experts" if names[3:] else "")
            return Refusal(
                f"{names[0]} and {other} are stored differently, and servers fuse them into one layer. "
                f"Apply --skip or --set to all of {modules}{deployment.native_layout_hint()}",
                fatal=deployment.model.known,
            )
    return None


def _check_ranks(entries: Entries, deployment: Deployment) -> Refusal | None:
    if deployment.tp_size == 1 or not (reason := _unsliceable(entries, deployment, deployment.tp_size)):
        return None
    smaller = range(min(deployment.tp_size - 1, 64), 1, -1)
    working = next((ranks for ranks in smaller if not _unsliceable(entries, deployment, ranks)), 1)
    return Refusal(f"with --tensor-parallel {deployment.tp_size}, {reason}. Use --tensor-parallel {working}")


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
