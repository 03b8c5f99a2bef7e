"""Which models of a pipeline are quantized, and the recipe of each. Free of torch."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import replace

from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError, suggest
from qconvert.planning.recipe import Override, Recipe
from qconvert.planning.selection import SKIPPED, NameIndex
from qconvert.targets import TARGETS

_BY_DEFAULT = re.compile(r"(^|_)(unet|transformer|prior|controlnet|text_encoder)(_\d+)?$|^decoder$")
"""Denoisers and text encoders hold nearly all of the bytes. An autoencoder is small, and its errors show."""
LEFT_ALONE = "component that is no denoiser or text encoder"


def component_recipes(recipe: Recipe, models: Mapping[str, Checkpoint]) -> dict[str, Recipe | str]:
    """For each component its recipe, or why it is copied.

    A glob that starts with a component's name applies to that one. Any other applies to all that are quantized.
    """
    _check(recipe)
    names = {component: NameIndex(model.tensors) for component, model in models.items()}
    asked = {c for override in recipe.overrides for glob in override.match for c in _addressed(glob, models)}
    chosen = [component for component in models if _BY_DEFAULT.search(component) or component in asked]

    def local(glob: str, option: str) -> dict[str, str]:
        addressed = _addressed(glob, models)
        inner = (glob.partition(".")[2] or "*") if addressed else glob
        if found := {c: inner for c in addressed or (chosen if option == "--set" else models) if names[c].find(inner)}:
            return found
        known = [f"{c}.{path}" for c in addressed or chosen for path in names[c].like(inner)]
        known += [] if addressed else models
        raise QConvertError(f"{option} '{glob}' matches no component and no tensor. {suggest(glob, known)}")

    skips = [local(glob, "--skip") for glob in recipe.skip]
    overrides = [([local(glob, "--set") for glob in o.match], o.settings) for o in recipe.overrides]
    fates: dict[str, Recipe | str] = dict.fromkeys(models, LEFT_ALONE)
    for c in chosen:
        skip = tuple(globs[c] for globs in skips if c in globs)
        own = (Override(tuple(globs[c] for globs in match if c in globs), settings) for match, settings in overrides)
        fates[c] = SKIPPED if "*" in skip else replace(recipe, skip=skip, overrides=tuple(o for o in own if o.match))
    return fates


def _addressed(glob: str, models: Mapping[str, Checkpoint]) -> list[str]:
    return [] if glob.startswith("*") else fnmatch.filter(models, glob.partition(".")[0])


def _check(recipe: Recipe) -> None:
    target, way_out = TARGETS[recipe.layout], "or give the folder of one component."
    if not target.in_diffusers:
        known = " or ".join(name for name, other in TARGETS.items() if other.in_diffusers)
        raise QConvertError(f"diffusers loads no pipeline in the {target.name} layout. Use --layout {known}, {way_out}")
    if recipe.target_size is not None:
        raise QConvertError(f"--target-size is for one model, and a pipeline has several. Use --target-bits, {way_out}")
    if recipe.calibration:
        raise QConvertError(f"Calibration runs one model, and a pipeline has several. Use --method search, {way_out}")
