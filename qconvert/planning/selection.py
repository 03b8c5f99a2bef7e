"""Decides from a recipe whether each tensor is kept, and why, or is quantized, and how."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from qconvert.checkpoint.entry import ROWS_FIRST, ManifestEntry, matrix_shape, placed_view
from qconvert.checkpoint.placement import Placement
from qconvert.containers.safetensors import TensorLocation, TensorSpec
from qconvert.errors import QConvertError, suggest
from qconvert.formatting import plural
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.methods import DEFAULT_METHOD, METHODS
from qconvert.models.experts import split_prefixes
from qconvert.models.parallel import rank_slice
from qconvert.models.roles import ModelInfo, is_tied_embedding, rule_for, view_for
from qconvert.planning.constraints import check_uniform, resolve_group_size
from qconvert.planning.embeddings import selected_embeddings
from qconvert.planning.recipe import Recipe, TensorSettings
from qconvert.planning.repacking import REPACK, repacked_qspecs, requantized_note
from qconvert.schemes.error_bounds import CALIBRATED
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2
from qconvert.targets import Target, adapter
from qconvert.targets.runtimes import Deployment

SKIPPED = "skipped on request"
HADAMARD_SIZE = 64
_MAX_BALANCED_GROUP = 256


@dataclass(frozen=True)
class TensorChoice:
    tensor: TensorSpec
    role: str
    kept: str | None
    qspec: QuantSpec | None = None
    view: str = ROWS_FIRST
    method: str = DEFAULT_METHOD
    rounding: str = "nearest"
    balance: bool = False
    """Whether columns are balanced. The scales are stored if the layout supports that, and are folded otherwise."""
    pinned: bool = False
    """Whether an override set its scheme, so that a budget must not change it."""
    split: tuple[str, ...] = ()
    placement: Placement | None = None
    settings: TensorSettings = field(default_factory=TensorSettings)
    """What the recipe asks for this tensor."""

    @property
    def shape(self) -> Shape2:
        return matrix_shape(self.tensor.shape, self.view)

    def entry(self, qspec: QuantSpec | None) -> ManifestEntry:
        """An entry without parts, for the checks of targets and runtimes."""
        return ManifestEntry(
            self.tensor, 0, self.role, {}, qspec, view=self.view, split=self.split, placement=self.placement
        )


class NothingQuantizedError(QConvertError):
    """Every tensor would be kept."""


class NameIndex:
    """Finds tensors by a glob on their own name, or on that of any module above them."""

    def __init__(self, tensors: Iterable[str]) -> None:
        self._tensors = list(tensors)

    @cached_property
    def _by_prefix(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self._tensors:
            parts = name.split(".")
            for count in range(1, len(parts) + 1):
                found[".".join(parts[:count])].append(name)
        return found

    def find(self, glob: str) -> set[str]:
        if glob in self._by_prefix:
            return set(self._by_prefix[glob])
        pattern = re.compile(fnmatch.translate(glob))
        return {name for path, names in self._by_prefix.items() if pattern.match(path) for name in names}

    def suggestions(self, glob: str) -> list[str]:
        """Candidate names for the "did you mean" hint when a glob matches nothing."""
        word = glob.strip("*.")
        return ([path for path in self._by_prefix if word and word in path] or list(self._by_prefix))[:2000]

    def matching(self, glob: str, option: str) -> set[str]:
        if not (found := self.find(glob)):
            raise QConvertError(f"{option} '{glob}' matches no tensor. {suggest(glob, self.suggestions(glob))}")
        return found


def choose(deployment: Deployment, recipe: Recipe) -> tuple[dict[str, TensorChoice], list[str]]:
    """A choice for each tensor, and notes for the user."""
    target, custom = deployment.target, recipe.custom_schemes()
    repacking, notes = repacked_qspecs(deployment, recipe)
    choices, overridden = _apply_rules_and_globs(deployment, recipe, repacking)
    repacked = {
        name: qspec for name, qspec in repacking.items() if isinstance(qspec, QuantSpec) and name not in overridden
    }
    to_quantize = [name for name, choice in choices.items() if not choice.kept and name not in repacked]
    requested = dict.fromkeys(to_quantize, recipe.settings)
    requested |= {name: recipe.settings.overridden_by(own) for name, own in overridden.items() if name in requested}
    schemes = {
        settings: _checked_scheme(settings, deployment, custom) for settings in dict.fromkeys(requested.values())
    }
    for alias in sorted(target.aliases.keys() & {settings.scheme for settings in schemes}):
        notes.append(f"In the {target.name} layout, {alias} means {target.aliases[alias]}.")

    embeddings = [name for name in selected_embeddings(deployment, recipe) if name in requested]
    _keep_unsupported(choices, requested, schemes, deployment, embeddings)
    refused = [name for name in embeddings if choices[name].kept]
    if recipe.embeddings_scheme and refused and refused == embeddings:
        raise QConvertError(
            f"--layout {target.name} cannot hold {refused[0]} quantized: {choices[refused[0]].kept}. "
            f"Drop --embeddings{deployment.native_layout_hint()}."
        )
    notes += [f"--embeddings was not applied to {n}: {choices[n].kept}." for n in refused if recipe.embeddings]
    if ignored := [name for name in requested if name in overridden and name not in refused and choices[name].kept]:
        tensors, reason = plural(len(ignored), "tensor"), choices[ignored[0]].kept
        notes.append(f"--set was not applied to {tensors}, such as {ignored[0]}: {reason}.")
    requested = {name: settings for name, settings in requested.items() if not choices[name].kept}
    notes += _assign_qspecs(choices, requested, schemes, recipe, deployment)
    for name, qspec in repacked.items():
        if not choices[name].kept:
            choices[name] = replace(choices[name], qspec=qspec, method=REPACK)
    if count := len(requested.keys() & repacking.keys()):
        notes.append(requantized_note(f"a budget or an override applies to {plural(count, 'tensor')}"))
    _check_choices(choices, deployment)
    require_calibration_used(choices, recipe)
    return {name: c if c.qspec else replace(c, view=ROWS_FIRST, split=()) for name, c in choices.items()}, notes


def choices_with_scheme(
    choices: Sequence[TensorChoice], scheme: str, recipe: Recipe, deployment: Deployment
) -> list[TensorChoice]:
    """Some quantized tensors' choices if an override gave them `scheme`. Empty unless all of them can have it."""
    changed = {choice.tensor.name: choice for choice in choices}
    requested = {name: replace(choice.settings, scheme=scheme) for name, choice in changed.items()}
    try:
        schemes = {settings: _checked_scheme(settings, deployment, {}) for settings in set(requested.values())}
        _assign_qspecs(changed, requested, schemes, recipe, deployment)
    except QConvertError:
        return []
    refused = any(not c.qspec or deployment.check_tensor(c.entry(c.qspec), c.qspec.scheme) for c in changed.values())
    return [] if refused else list(changed.values())


def require_calibration_used(choices: Mapping[str, TensorChoice], recipe: Recipe) -> None:
    if (
        recipe.calibration
        and not (recipe.has_budget or recipe.kv_cache)
        and all(c.rounding != CALIBRATED for c in choices.values())
    ):
        *others, last = (name for name, method in METHODS.items() if method.calibration != "never")
        raise QConvertError(
            f"No tensor would use the calibration. Drop it, or use --method {', '.join(others)} or {last}."
        )


def _keep_unsupported(
    choices: dict[str, TensorChoice],
    requested: Mapping[str, TensorSettings],
    schemes: Mapping[TensorSettings, Scheme],
    deployment: Deployment,
    embeddings: Container[str],
) -> None:
    """Mark as kept the tensors that the runtimes cannot load quantized, and any that are fused with them."""
    for name, settings in requested.items():
        choice, scheme = choices[name], schemes[settings]
        qspec = QuantSpec(scheme, choice.shape, activations=_activations(settings, scheme, deployment))
        if refusal := deployment.check_tensor(choice.entry(qspec), scheme):
            if name not in embeddings and rule_for(choice.tensor, deployment.model).kept:  # so --set selected it
                raise QConvertError(
                    f"--layout {deployment.target.name} cannot hold {name}: {refusal.reason}. "
                    f"Leave it out of --set{deployment.native_layout_hint()}."
                )
            choices[name] = replace(choice, kept=refusal.reason)
    for names in deployment.same_scheme_groups:
        if any(choices[name].kept not in (None, SKIPPED) for name in names):
            choices |= {n: replace(choices[n], kept=choices[n].kept or "fused with a kept layer") for n in names}


def _assign_qspecs(
    choices: dict[str, TensorChoice],
    requested: Mapping[str, TensorSettings],
    schemes: Mapping[TensorSettings, Scheme],
    recipe: Recipe,
    deployment: Deployment,
) -> list[str]:
    """Set each choice's QuantSpec, and return notes. Tensors of one scheme share a group size and scale format."""
    sharing: dict[tuple[Scheme, str, bool], list[TensorChoice]] = defaultdict(list)
    for name, settings in requested.items():
        explicit = bool(settings.group_size) or ":" in (settings.scheme or "")
        sharing[schemes[settings], schemes[settings].name, explicit].append(choices[name])
    target = deployment.target
    notes, shapes = [], [choices[name].shape for name in requested]
    dtype = next((choices[name].tensor.dtype for name in requested), "")
    for (scheme, _, explicit), group in sharing.items():
        widths = {c.tensor.name: _rank_inputs(c, deployment) for c in group}
        scheme, group_notes = resolve_group_size(target, scheme, explicit, widths, deployment.tp_size)
        scheme = target.codec.with_storable_scales(target.with_load_dtype_scales(scheme, dtype), shapes)
        choices |= {
            c.tensor.name: quantized_choice(c, requested[c.tensor.name], scheme, recipe, deployment) for c in group
        }
        notes += group_notes
    return notes


def _rank_inputs(choice: TensorChoice, deployment: Deployment) -> int:
    """The inputs that one rank holds. If no group size divides those, this is all inputs, and the runtime refuses."""
    if deployment.tp_size == 1:
        return choice.shape[1]
    inputs = rank_slice(choice.entry(None), deployment.model, deployment.tp_size).inputs
    return choice.shape[1] if inputs % min(deployment.target.group_sizes) else int(inputs)


def tied_weights(model: ModelInfo) -> Callable[[set[str]], set[str]]:
    """A function that extends a set of names with the tensors tied to them, which torch.save files can have."""
    locations: dict[str, object] = {}
    sharing = defaultdict(set)
    for name, tensor in model.tensors.items():
        if type(tensor) is TensorLocation and tensor.size:
            locations[name] = tensor.file, tensor.offset, tensor.shape, tensor.dtype
            sharing[locations[name]].add(name)
    return lambda names: names.union(*(sharing[locations[name]] for name in names if name in locations))


def _apply_rules_and_globs(
    deployment: Deployment, recipe: Recipe, repacked: Mapping[str, QuantSpec | str]
) -> tuple[dict[str, TensorChoice], dict[str, TensorSettings]]:
    """Each tensor's choice without its QuantSpec, and the settings of the tensors that an override matches."""
    model = deployment.model
    names, tied = NameIndex(model.tensors), tied_weights(model)
    rules = {name: rule_for(tensor, model) for name, tensor in model.tensors.items()}
    kept = {name: rule.kept for name, rule in rules.items()}
    if repacked:
        kept = {name: reason or "not quantized in the source" for name, reason in kept.items()}
        kept |= {name: outcome if isinstance(outcome, str) else None for name, outcome in repacked.items()}
    overridden: dict[str, TensorSettings] = {}
    for name in tied(set(selected_embeddings(deployment, recipe))):
        if recipe.embeddings_scheme:
            overridden[name], kept[name] = TensorSettings(recipe.embeddings_scheme), None
        elif not repacked:
            kept[name] = None
    for override in recipe.overrides:
        for glob in override.match:
            matched = {name for name in names.matching(glob, "--set") if rules[name].quantizable}
            if not matched:
                raise QConvertError(
                    f"--set '{glob}' matches only norms, biases or other tensors that are not matrices."
                )
            # A glob selects tensors that are kept by default, such as routers, only if it matches no others.
            for name in tied({name for name in matched if rules[name].kept is None} or matched):
                if rules[name].quantizable:
                    overridden[name], kept[name] = (
                        overridden.get(name, TensorSettings()).overridden_by(override.settings),
                        None,
                    )
    for glob in recipe.skip:
        kept |= dict.fromkeys(tied(names.matching(glob, "--skip")), SKIPPED)

    choices = {}
    for name, tensor in model.tensors.items():
        view = tensor.view if isinstance(tensor, QuantizedTensor) and name in repacked else view_for(tensor, model)
        pinned = name in overridden and overridden[name].scheme is not None
        split = split_prefixes(tensor, model) if deployment.splits_experts else ()
        if placement := deployment.arrangement.placements.get(name):
            view, split = placed_view(placement, tensor.shape) or ROWS_FIRST, ()
            if not placement.can_quantize(tensor.shape):
                kept[name] = kept[name] or "the layout does not store it row by row"
        choices[name] = TensorChoice(
            tensor, rules[name].role, kept[name], view=view, pinned=pinned, split=split, placement=placement
        )
    return choices, overridden


def scheme_name_for(settings: TensorSettings, target: Target) -> str:
    """The name of the requested scheme with the target's aliases resolved, or else the target's default."""
    text = settings.scheme or target.activations.get(settings.activations or "", target.default_scheme)
    return target.aliases.get(text, text)


def _checked_scheme(settings: TensorSettings, deployment: Deployment, custom: Mapping[str, Scheme]) -> Scheme:
    target, native_layout_hint = deployment.target, deployment.native_layout_hint()
    text, flag = scheme_name_for(settings, target), f"--layout {target.name}"
    scheme = parse_scheme(text, settings.group_size, custom)
    if refusal := target.check_scheme(scheme):
        remedy = f"Use -s {target.default_scheme}{deployment.native_layout_hint(', or --layout native')}"
        raise QConvertError(f"{flag} cannot hold {scheme.name}: {refusal.reason}. {remedy}.")
    if settings.group_size and text != settings.scheme and not scheme.grouped:
        raise QConvertError(f"A group size does not apply to {text}, which {flag} uses here. Drop --group-size.")
    if settings.hadamard and not target.stores_transforms:
        raise QConvertError(f"{flag} does not support --hadamard. Drop it{native_layout_hint}.")
    if settings.rank and not target.stores_transforms and target.adapter_folder is None:
        raise QConvertError(f"{flag} does not support --rank. Drop it{native_layout_hint}.")
    if (kind := settings.activations) and kind != "none" and (refusal := target.check_activations(scheme, kind)):
        raise QConvertError(f"{flag} {refusal.reason}{native_layout_hint}.")
    return scheme


def _check_choices(choices: Mapping[str, TensorChoice], deployment: Deployment) -> None:
    model, target = deployment.model, deployment.target
    if not any(choice.qspec for choice in choices.values()):
        largest = sorted(model.tensors.values(), key=lambda tensor: -tensor.nbytes)[:3]
        reasons = "; ".join(f"{t.name}: {choices[t.name].kept}" for t in largest) or "there are no tensors"
        where = "" if target.stores_transforms else ", in --layout native"
        raise NothingQuantizedError(
            f"Nothing would be quantized ({reasons}). --set GLOB=SCHEME picks tensors by name{where}."
        )
    for name, choice in choices.items():
        has_adapter = choice.qspec and choice.qspec.rank and not target.stores_transforms
        if has_adapter and (reason := adapter.peft_incompatibility(name, model.config)):
            raise QConvertError(
                f"--layout {target.name} puts --rank in a LoRA adapter, and {reason}. "
                f"Drop it{deployment.native_layout_hint()}."
            )
    check_uniform(deployment, {name: choice.qspec for name, choice in choices.items()})


def _activations(settings: TensorSettings, scheme: Scheme, deployment: Deployment) -> str | None:
    return None if settings.activations == "none" else settings.activations or deployment.default_activations(scheme)


def quantized_choice(
    choice: TensorChoice, settings: TensorSettings, scheme: Scheme, recipe: Recipe, deployment: Deployment
) -> TensorChoice:
    shape, method, target = choice.shape, METHODS[settings.method or DEFAULT_METHOD], deployment.target
    balance, rounding = settings.balance, settings.rounding or "nearest"
    if rounding == "stochastic" and method.calibration == "required":
        raise QConvertError(f"Stochastic rounding would undo the gains of --method {method.name}. Drop one of them.")
    if rounding == "stochastic" and scheme.is_trellis:
        raise QConvertError(f"{scheme.name} has no stochastic rounding. Drop it, or use another scheme.")
    hadamard = scheme.is_trellis if settings.hadamard is None else settings.hadamard
    has_inputs = choice.role != "embedding" or is_tied_embedding(choice.tensor, deployment.model)
    if recipe.calibration and method.calibration != "never" and rounding == "nearest" and has_inputs:
        rounding = CALIBRATED
    if balance is None:
        balance = method.balance
    if balance is None:
        # Scaling up a column raises the scale of every group in which it has a large weight. Small groups
        # or a Hadamard rotation limit that cost, but with per-channel scales it affects the whole row.
        # With calibration, the scales also remove the outliers that ruin int8 activations.
        smooths = rounding == CALIBRATED and settings.activations == "int8"
        balance = bool(hadamard or smooths or (scheme.grouped and scheme.block[1] <= _MAX_BALANCED_GROUP))
    is_matmul = choice.role not in ("embedding", "convolution")
    # Runtimes fuse experts, so a LoRA adapter cannot target them. Nor does it have a place for the vocabulary.
    is_inner = ".experts." not in choice.tensor.name and choice.role not in ("embedding", "head")
    supports_rank = target.stores_transforms or is_inner
    qspec = QuantSpec(
        scheme,
        shape,
        rank=min(settings.rank or 0, *shape) if supports_rank else 0,
        column_scale=balance and target.stores_transforms,
        hadamard=HADAMARD_SIZE if hadamard else 0,
        activations=_activations(settings, scheme, deployment) if is_matmul else None,
        column_order=choice.placement.column_order if choice.placement else (),
    )
    return replace(choice, qspec=qspec, method=method.name, rounding=rounding, balance=balance, settings=settings)
