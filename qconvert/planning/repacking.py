"""Decides whether a quantized source can be repacked into a layout without quantizing it again."""

from collections.abc import Iterator
from dataclasses import replace

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.containers.files import read_bytes
from qconvert.layouts.merged_tensor import MergedTensor, without_updates
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.models.experts import split_prefixes
from qconvert.models.module_names import vocabulary_layer
from qconvert.models.roles import rule_for
from qconvert.planning.recipe import Recipe
from qconvert.schemes.grids import E2M1, IntGrid
from qconvert.schemes.presets import GROUP, ROW, TENSOR, parse_scheme, with_preset_name
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.targets import TARGETS
from qconvert.targets.runtimes import Deployment

REPACK = "repack"
"""The method of a tensor that keeps its codes."""


def repacked_qspecs(deployment: Deployment, recipe: Recipe) -> tuple[dict[str, QuantSpec | str], list[str]]:
    """Each quantized tensor's new QuantSpec, or the reason why it is dequantized, and notes for the user.

    The mapping is empty if the source must be quantized again.
    """
    model, target = deployment.model, deployment.target
    quantized = [
        tensor for tensor in model.tensors.values()
        if isinstance(tensor, QuantizedTensor) and isinstance(without_updates(tensor), QuantizedTensor)
    ]  # fmt: skip
    if any(isinstance(tensor, MergedTensor) for tensor in quantized):
        return {}, [requantized_note("the adapter changes the weights of a quantized base")]
    qspecs: dict[str, QuantSpec | str] = {}
    for tensor in quantized:
        if (qspec := _repacked_qspec(tensor, deployment, recipe.settings.activations)) is None:
            reason = f"--layout {target.name} cannot hold the {tensor.scheme_name} of {tensor.name} as it is"
            return {}, [requantized_note(reason)]
        qspecs[tensor.name] = qspec
    if quantized and all(isinstance(qspec, str) for qspec in qspecs.values()):
        return {}, [requantized_note(str(qspecs[quantized[0].name]))]
    if not all(_matches_recipe(recipe, tensor.qspec.scheme) for tensor in quantized if tensor.qspec):
        return {}, [requantized_note("without options that change them, the source's codes would be kept")]
    return qspecs, []


def requantized_note(reason: str) -> str:
    return f"The source was dequantized and rounded again, which adds to its error: {reason}."


def _matches_recipe(recipe: Recipe, scheme: Scheme) -> bool:
    """Whether the recipe asks for nothing that would change a tensor of this scheme."""
    settings = recipe.settings
    if (
        recipe.has_budget
        or settings.method
        or settings.balance
        or settings.hadamard
        or settings.rank
        or settings.rounding
    ):
        return False
    if settings.scheme is None:
        return settings.group_size in (None, scheme.block[1])
    text = TARGETS[recipe.layout].aliases.get(settings.scheme, settings.scheme)
    wanted = parse_scheme(text, settings.group_size, recipe.custom_schemes())
    any_group = wanted.block == GROUP and ":" not in text and not settings.group_size
    return wanted.grid == scheme.grid and (wanted.block == scheme.block or (any_group and scheme.grouped))


def _repacked_qspec(tensor: QuantizedTensor, deployment: Deployment, activations: str | None) -> QuantSpec | str | None:
    model, target = deployment.model, deployment.target
    if (qspec := tensor.qspec) is None or (qspec.rank and not target.stores_transforms):
        return None
    if qspec.scheme.offset:  # no equivalent scheme has one
        return None
    # vLLM and SGLang misread fused layers whose outer scales differ. They do reconcile plain per-tensor scales.
    nested = isinstance(qspec.scheme.scale, Scheme)
    if nested and not target.stores_global_scale:
        return None
    if target.shares_tensor_scale(qspec.scheme) and nested and not _outer_scales_agree(tensor, deployment):
        return None
    split = split_prefixes(tensor, model) if deployment.splits_experts else ()
    refusals = []
    for scheme in _equivalent_schemes(qspec.scheme):
        kind = activations or qspec.activations or deployment.default_activations(scheme)
        if kind == "none" or (kind and not activations and target.check_activations(scheme, kind)):
            kind = None
        repack = replace(qspec, scheme=with_preset_name(scheme), activations=kind)
        entry = ManifestEntry(tensor, 0, rule_for(tensor, model).role, {}, repack, view=tensor.view, split=split)
        entry = replace(entry, placement=deployment.arrangement.placements.get(tensor.name))
        refusal = deployment.check_tensor(entry, scheme)
        if vocabulary_layer(tensor.name) in target.vocabulary_layers:  # these are quantized only on request
            refusal = target.only_inner_layers()
        if not refusal and target.accepts(entry):
            return repack
        if not target.check_scheme(scheme):
            refusals.append(refusal)
    return refusals[0].reason if refusals and refusals[0] else None


def _outer_scales_agree(tensor: QuantizedTensor, deployment: Deployment) -> bool:
    """Whether the tensors that are fused with this one have its per-tensor scale, which is a part with one value."""
    fused = deployment.fused.get(tensor.name)
    members = [deployment.model.tensors[name] for name in (fused.members if fused else ())]
    scales = {
        tuple(read_bytes(part) for _, part in sorted(member.parts.items()) if part.size == 1)
        for member in members
        if isinstance(member, QuantizedTensor)
    }
    return len(scales) <= 1 and () not in scales


def _equivalent_schemes(scheme: Scheme) -> Iterator[Scheme]:
    """The schemes that can represent the same values with the same codes, most similar first."""
    if scheme.is_trellis:
        return iter([scheme])
    grids = [(scheme.grid, scheme.zero)]
    if isinstance(scheme.grid, IntGrid) and scheme.grid.signed:
        grids.append((IntGrid(scheme.grid.bits, signed=False), True))
    scales = [scheme.scale] if scheme.grid == E2M1 else [scheme.scale, "F32", "F16"]
    blocks = [scheme.block, ROW] if scheme.block == TENSOR and not scheme.zero else [scheme.block]
    return (Scheme(grid, block, scale, zero) for grid, zero in grids for block in blocks for scale in scales)
