"""Selects the components of a diffusers pipeline to quantize, and derives a recipe for each."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import replace

from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError, suggest
from qconvert.planning.recipe import Override, Recipe
from qconvert.planning.selection import SKIPPED, NameIndex
from qconvert.targets.runtimes import RUNTIMES

_QUANTIZED_BY_DEFAULT = re.compile(r"(^|_)(unet|transformer|prior|controlnet|text_encoder)(_\d+)?$|^decoder$")
"""Denoisers and text encoders hold nearly all of the bytes. A VAE is small, and its errors are visible in images."""
_NOT_SELECTED = "component that is no denoiser or text encoder"


def component_recipes(recipe: Recipe, models: Mapping[str, Checkpoint]) -> dict[str, Recipe | str]:
    """Each component's recipe, or the reason why it is copied unchanged.

    A glob that starts with a component's name applies to that component. Other globs apply to all quantized ones.
    """
    _check_pipeline_recipe(recipe)
    names = {component: NameIndex(model.tensors) for component, model in models.items()}
    requested = {c for override in recipe.overrides for glob in override.match for c in _named_components(glob, models)}
    chosen = [component for component in models if _QUANTIZED_BY_DEFAULT.search(component) or component in requested]

    def per_component(glob: str, option: str) -> dict[str, str]:
        named = _named_components(glob, models)
        tensor_glob = (glob.partition(".")[2] or "*") if named else glob
        if found := {
            c: tensor_glob for c in named or (chosen if option == "--set" else models) if names[c].find(tensor_glob)
        }:
            return found
        known = [f"{c}.{path}" for c in named or chosen for path in names[c].suggestions(tensor_glob)]
        known += [] if named else models
        raise QConvertError(f"{option} '{glob}' matches no component and no tensor. {suggest(glob, known)}")

    skips = [per_component(glob, "--skip") for glob in recipe.skip]
    overrides = [([per_component(glob, "--set") for glob in o.match], o.settings) for o in recipe.overrides]
    recipes: dict[str, Recipe | str] = dict.fromkeys(models, _NOT_SELECTED)
    for c in chosen:
        skip = tuple(globs[c] for globs in skips if c in globs)
        scoped = (Override(tuple(globs[c] for globs in match if c in globs), settings) for match, settings in overrides)
        recipes[c] = (
            SKIPPED if "*" in skip else replace(recipe, skip=skip, overrides=tuple(o for o in scoped if o.match))
        )
    return recipes


def _named_components(glob: str, models: Mapping[str, Checkpoint]) -> list[str]:
    return [] if glob.startswith("*") else fnmatch.filter(models, glob.partition(".")[0])


def _check_pipeline_recipe(recipe: Recipe) -> None:
    layouts, remedy = RUNTIMES["diffusers"].layouts, "or pass one component's folder."
    if recipe.runtime not in (None, "diffusers"):
        raise QConvertError(f"Only diffusers loads a pipeline. Use --runtime diffusers, {remedy}")
    if recipe.layout not in layouts:
        known = " or ".join(sorted(layouts, reverse=True))
        raise QConvertError(f"diffusers cannot load a {recipe.layout} pipeline. Use --layout {known}, {remedy}")
    if recipe.target_size is not None:
        raise QConvertError(f"--target-size needs one model, not a pipeline. Use --target-bits, {remedy}")
    if recipe.max_kl is not None:
        raise QConvertError(f"--max-kl needs a language model, not a pipeline. Use --target-bits, {remedy}")
    if recipe.calibration:
        raise QConvertError(f"Calibration needs one model, not a pipeline. Use --method search, {remedy}")
