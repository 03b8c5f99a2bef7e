"""From a recipe to a decision for each tensor: kept and why, or quantized and how. Free of torch."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from qconvert.checkpoint.header import Spec
from qconvert.checkpoint.record import ROWS_FIRST, matrix_shape
from qconvert.errors import QConvertError, nearest
from qconvert.layouts import LAYOUTS, Layout
from qconvert.planning.recipe import Recipe, Settings
from qconvert.planning.roles import Model, rule_for, view_for
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import Form, Scheme

SKIPPED = "skipped on request"
HADAMARD_RUN = 64
_SHORT_BLOCK = 256


@dataclass(frozen=True)
class Choice:
    tensor: Spec
    role: str
    kept: str | None
    form: Form | None = None
    view: str = ROWS_FIRST
    method: str = "search"
    rounding: str = "nearest"
    balance: bool = False
    """Whether columns are balanced: into `form.column_scale` if the layout has a place for it, else by a fold."""
    pinned: bool = False
    """Whether an override named its scheme, which a budget then leaves alone."""


class _Names:
    """Finds tensors by a glob on their own name, or on that of any module above them."""

    def __init__(self, tensors: Mapping[str, Spec]) -> None:
        self._below: dict[str, list[str]] = defaultdict(list)
        for name in tensors:
            words = name.split(".")
            for count in range(1, len(words) + 1):
                self._below[".".join(words[:count])].append(name)

    def matching(self, glob: str, option: str) -> set[str]:
        if glob in self._below:
            return set(self._below[glob])
        pattern = re.compile(fnmatch.translate(glob))
        found = {name for path, names in self._below.items() if pattern.match(path) for name in names}
        if not found:
            word = glob.strip("*.")
            inside = [path for path in self._below if word and word in path]
            hint = nearest(glob, (inside or list(self._below))[:2000])
            raise QConvertError(f"{option} '{glob}' matches no tensor. {hint}")
        return found


def choose(model: Model, recipe: Recipe) -> tuple[dict[str, Choice], list[str]]:
    """A choice for each tensor, and notes for the user."""
    layout, names = LAYOUTS[recipe.layout], _Names(model.tensors)
    rules = {name: rule_for(tensor, model) for name, tensor in model.tensors.items()}
    kept = {name: rule.kept for name, rule in rules.items()}
    own: dict[str, Settings] = defaultdict(Settings)

    for override in recipe.overrides:
        for glob in override.match:
            matched = {name for name in names.matching(glob, "--set") if rules[name].possible}
            if not matched:
                raise QConvertError(f"--set '{glob}' matches only norms, biases or other tensors that are no matrix.")
            # A broad glob must not drag in routers and embeddings; one that matches nothing else asks for them.
            for name in {name for name in matched if rules[name].kept is None} or matched:
                own[name], kept[name] = own[name].under(override.settings), None
    for glob in recipe.skip:
        for name in names.matching(glob, "--skip"):
            kept[name] = SKIPPED

    views = {name: view_for(tensor, model) for name, tensor in model.tensors.items() if kept[name] is None}
    for name, view in views.items():
        kept[name] = layout.leaves(model.tensors[name], rules[name].role, view)
        if kept[name] and rules[name].kept:
            raise QConvertError(f"--layout {layout.name} cannot hold {name}: {kept[name]}. Use --layout native.")
    wanted = {name: recipe.settings.under(own[name]) for name in views if kept[name] is None}
    if not wanted:
        largest = sorted(model.tensors.values(), key=lambda tensor: -tensor.nbytes)[:3]
        reasons = "; ".join(f"{tensor.name}: {kept[tensor.name]}" for tensor in largest) or "there are no tensors"
        raise QConvertError(f"Nothing would be quantized ({reasons}). --set GLOB=SCHEME picks tensors by name.")

    custom = recipe.custom_schemes()
    schemes = {settings: _scheme(settings, layout, custom) for settings in set(wanted.values())}
    notes = _settle_group(layout, schemes, {name: model.tensors[name].shape[-1] for name in wanted})
    choices = {name: Choice(tensor, rules[name].role, kept[name]) for name, tensor in model.tensors.items()}
    for name, settings in wanted.items():
        choice = replace(choices[name], view=views[name], pinned=own[name].scheme is not None)
        choices[name] = _quantized(choice, settings, schemes[settings], layout)
    return choices, notes


def _scheme(settings: Settings, layout: Layout, custom: Mapping[str, Scheme]) -> Scheme:
    scheme = parse_scheme(settings.scheme or layout.default_scheme, settings.group_size, custom)
    if why := layout.refusal(scheme):
        raise QConvertError(
            f"--layout {layout.name} cannot hold {scheme.name}: {why}. "
            f"Use -s {layout.default_scheme}, or --layout native."
        )
    for option in ("rank", "hadamard"):
        if getattr(settings, option) and not layout.holds_extras:
            raise QConvertError(f"--layout {layout.name} has no place for --{option}. Drop it, or use --layout native.")
    if settings.activations not in (None, "none", *layout.activations):
        raise QConvertError(
            f"--layout {layout.name} has no place for --activations {settings.activations}. "
            "Drop it, or use --layout native."
        )
    return layout.adapt(scheme)


def _settle_group(layout: Layout, schemes: dict[Settings, Scheme], widths: Mapping[str, int]) -> list[str]:
    """Where one group size must divide every width: a default gives way, and an explicit one is refused."""
    if not layout.group_sizes:
        return []
    fitting = [size for size in layout.group_sizes if all(width % size == 0 for width in widths.values())]
    size, *others = {scheme.block[1] for scheme in schemes.values()}
    if others:
        raise QConvertError(f"--layout {layout.name} has one group size for the whole model. Set it with --group-size.")
    if size in fitting:
        return []
    misfit = next((f"{size} does not divide the {w} inputs of {n}" for n, w in widths.items() if w % size), None)
    if any(settings.group_size or ":" in (settings.scheme or "") for settings in schemes):
        raise QConvertError(
            f"--layout {layout.name} cannot use this group size: {misfit or f'its runtimes do not take {size}'}. "
            f"These fit: {', '.join(map(str, fitting))}."
        )
    for settings in schemes:
        schemes[settings] = _scheme(replace(settings, group_size=fitting[0]), layout, {})
    return [f"The group size is {fitting[0]}, because {misfit}."]


def _quantized(choice: Choice, settings: Settings, scheme: Scheme, layout: Layout) -> Choice:
    shape, method = matrix_shape(choice.tensor.shape, choice.view), settings.method or "search"
    balance = settings.balance
    if balance is None:
        # Scaling a column up raises the scale of any block where it holds a large weight. A short block
        # contains that harm, and a rotation spreads it thin; a whole row would pay for it.
        balance = method != "rtn" and bool(settings.hadamard or (scheme.grouped and scheme.block[1] <= _SHORT_BLOCK))
    multiplies = choice.role not in ("embedding", "convolution")
    form = Form(
        scheme,
        shape,
        rank=min(settings.rank or 0, *shape),
        column_scale=balance and layout.holds_extras,
        hadamard=HADAMARD_RUN if settings.hadamard else 0,
        activations=settings.activations if multiplies and settings.activations != "none" else None,
    )
    return replace(choice, form=form, method=method, rounding=settings.rounding or "nearest", balance=balance)
