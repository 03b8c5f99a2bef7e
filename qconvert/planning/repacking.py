"""Whether a quantized source can go into a layout with the codes that it has. Free of torch."""

from collections.abc import Iterator
from dataclasses import replace

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.models.module_names import fused_into
from qconvert.models.roles import ModelInfo, rule_for
from qconvert.planning.recipe import Recipe
from qconvert.schemes.grids import E2M1, IntGrid
from qconvert.schemes.presets import GROUP, ROW, TENSOR, parse_scheme, with_preset_name
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.targets import TARGETS, Target

REPACK = "repack"
"""The method of a tensor that keeps its codes."""


def repacked_qspecs(model: ModelInfo, recipe: Recipe) -> tuple[dict[str, QuantSpec | str], list[str]]:
    """For each quantized tensor its new form, or why the layout needs it decoded; and notes for the user.

    There are none if the source must be rounded again.
    """
    target = TARGETS[recipe.layout]
    encoded = [tensor for tensor in model.tensors.values() if isinstance(tensor, QuantizedTensor)]
    qspecs: dict[str, QuantSpec | str] = {}
    for tensor in encoded:
        if (qspec := _recast(tensor, rule_for(tensor, model).role, target, recipe.settings.activations)) is None:
            why = f"--layout {target.name} cannot hold the {tensor.scheme_name} of {tensor.name} as it is"
            return {}, [rounded_again(why)]
        qspecs[tensor.name] = qspec
    if encoded and all(isinstance(qspec, str) for qspec in qspecs.values()):
        return {}, [rounded_again(str(qspecs[encoded[0].name]))]
    if not all(_suits(recipe, tensor.qspec.scheme) for tensor in encoded if tensor.qspec):
        return {}, [rounded_again("without a scheme, a method or a pass, the source's codes would be kept")]
    return qspecs, []


def rounded_again(why: str) -> str:
    return f"The source was decoded and rounded again, which adds to its error: {why}."


def _suits(recipe: Recipe, scheme: Scheme) -> bool:
    """Whether the options ask for nothing but what the source has."""
    asked = recipe.settings
    if recipe.has_budget or asked.method or asked.balance or asked.hadamard or asked.rank or asked.rounding:
        return False
    if asked.scheme is None:
        return asked.group_size in (None, scheme.block[1])
    text = TARGETS[recipe.layout].aliases.get(asked.scheme, asked.scheme)
    wanted = parse_scheme(text, asked.group_size, recipe.custom_schemes())
    any_group = wanted.block == GROUP and ":" not in text and not asked.group_size
    return wanted.grid == scheme.grid and (wanted.block == scheme.block or (any_group and scheme.grouped))


def _recast(tensor: QuantizedTensor, role: str, target: Target, activations: str | None) -> QuantSpec | str | None:
    if (qspec := tensor.qspec) is None or (qspec.rank and not target.stores_transforms):
        return None
    # Servers misread unequal scales of scales. Plain ones they reconcile, at no more loss than rounding again here.
    if target.shares_tensor_scale(qspec.scheme) and isinstance(qspec.scheme.scale, Scheme) and fused_into(tensor.name):
        return None
    for scheme in _equivalents(qspec.scheme):
        kind = activations or qspec.activations
        if kind == "none" or (kind and not activations and target.check_activations(scheme, kind)):
            kind = None
        repack = replace(qspec, scheme=with_preset_name(scheme), activations=kind)
        if target.accepts(ManifestEntry(tensor, 0, role, {}, repack, view=tensor.view)):
            return repack
    held = (scheme for scheme in _equivalents(qspec.scheme) if not target.check_scheme(scheme))
    refusal = next((target.check_tensor(tensor, role, tensor.view, scheme, {}) for scheme in held), None)
    return refusal.reason if refusal and not refusal.fatal else None


def _equivalents(scheme: Scheme) -> Iterator[Scheme]:
    """The schemes in which the same codes can stand for the same numbers, the nearest first."""
    grids = [(scheme.grid, scheme.zero)]
    if isinstance(scheme.grid, IntGrid) and scheme.grid.signed:
        grids.append((IntGrid(scheme.grid.bits, signed=False), True))
    scales = [scheme.scale] if scheme.grid == E2M1 else [scheme.scale, "F32", "F16"]
    blocks = [scheme.block, ROW] if scheme.block == TENSOR and not scheme.zero else [scheme.block]
    return (Scheme(grid, block, scale, zero) for grid, zero in grids for block in blocks for scale in scales)
