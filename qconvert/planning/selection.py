"""From a recipe to a decision for each tensor: kept and why, or quantized and how. Free of torch."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from qconvert.checkpoint.entry import ROWS_FIRST, matrix_shape
from qconvert.containers.safetensors import TensorLocation, TensorSpec
from qconvert.errors import QConvertError, suggest
from qconvert.formatting import plural
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.methods import DEFAULT_METHOD, METHODS
from qconvert.models.roles import ModelInfo, rule_for, view_for
from qconvert.planning.constraints import check_alike, fused_sets, settle_group
from qconvert.planning.recipe import Recipe, TensorSettings
from qconvert.planning.repacking import REPACK, repacked_qspecs, rounded_again
from qconvert.schemes.error_bounds import CALIBRATED
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec, Scheme, Shape2
from qconvert.targets import TARGETS, Target, adapter

SKIPPED = "skipped on request"
HADAMARD_RUN = 64
_SHORT_BLOCK = 256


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
    """Whether columns are balanced: into `qspec.column_scale` if the layout has a place for it, else by a fold."""
    pinned: bool = False
    """Whether an override named its scheme, which a budget then leaves alone."""

    @property
    def shape(self) -> Shape2:
        return matrix_shape(self.tensor.shape, self.view)


class NothingQuantizedError(QConvertError):
    """Every tensor would be kept."""


class NameIndex:
    """Finds tensors by a glob on their own name, or on that of any module above them."""

    def __init__(self, tensors: Mapping[str, TensorSpec]) -> None:
        self._below: dict[str, list[str]] = defaultdict(list)
        for name in tensors:
            words = name.split(".")
            for count in range(1, len(words) + 1):
                self._below[".".join(words[:count])].append(name)

    def find(self, glob: str) -> set[str]:
        if glob in self._below:
            return set(self._below[glob])
        pattern = re.compile(fnmatch.translate(glob))
        return {name for path, names in self._below.items() if pattern.match(path) for name in names}

    def like(self, glob: str) -> list[str]:
        """Names among which to look for what a glob that matches nothing was meant to be."""
        word = glob.strip("*.")
        return ([path for path in self._below if word and word in path] or list(self._below))[:2000]

    def matching(self, glob: str, option: str) -> set[str]:
        if not (found := self.find(glob)):
            raise QConvertError(f"{option} '{glob}' matches no tensor. {suggest(glob, self.like(glob))}")
        return found


def choose(model: ModelInfo, recipe: Recipe) -> tuple[dict[str, TensorChoice], list[str]]:
    """A choice for each tensor, and notes for the user."""
    target, custom = TARGETS[recipe.layout], recipe.custom_schemes()
    fates, notes = repacked_qspecs(model, recipe)
    choices, own = _by_name(model, recipe, fates)
    repacked = {name: qspec for name, qspec in fates.items() if isinstance(qspec, QuantSpec) and name not in own}
    rounded = [name for name, choice in choices.items() if not choice.kept and name not in repacked]
    wanted = {name: recipe.settings.under(own.get(name, TensorSettings())) for name in rounded}
    schemes = {settings: _scheme(settings, target, custom) for settings in dict.fromkeys(wanted.values())}
    for alias in sorted(target.aliases.keys() & {settings.scheme for settings in schemes}):
        notes.append(f"In the {target.name} layout, {alias} means {target.aliases[alias]}.")

    _leave_out(choices, {name: schemes[settings] for name, settings in wanted.items()}, model, target)
    wanted = {name: settings for name, settings in wanted.items() if not choices[name].kept}
    notes += _assign_qspecs(choices, wanted, schemes, recipe)
    for name, qspec in repacked.items():
        if not choices[name].kept:
            choices[name] = replace(choices[name], qspec=qspec, method=REPACK)
    if again := len(wanted.keys() & fates.keys()):
        notes.append(rounded_again(f"a budget or an override chose for {plural(again, 'tensor')}"))
    _check(choices, model, target)
    if recipe.calibration and not recipe.has_budget and all(c.rounding != CALIBRATED for c in choices.values()):
        raise QConvertError("No tensor would use the calibration. Drop it, or use --method search, awq or gptq.")
    return {name: c if c.qspec else replace(c, view=ROWS_FIRST) for name, c in choices.items()}, notes


def _leave_out(
    choices: dict[str, TensorChoice], schemes: Mapping[str, Scheme], model: ModelInfo, target: Target
) -> None:
    """Keep what the layout's runtimes need in floats, and what they fuse with that."""
    for name, scheme in schemes.items():
        choice = choices[name]
        refusal = target.check_tensor(choice.tensor, choice.role, choice.view, scheme, model.config)
        if refusal and not refusal.fatal:
            if rule_for(choice.tensor, model).kept:  # so it was asked for by name
                raise QConvertError(
                    f"--layout {target.name} cannot hold {name}: {refusal.reason}. Use --layout native."
                )
            choices[name] = replace(choice, kept=refusal.reason)
    for names in fused_sets(choices, target):
        if any(choices[name].kept not in (None, SKIPPED) for name in names):
            choices |= {n: replace(choices[n], kept=choices[n].kept or "fused with a kept layer") for n in names}


def _assign_qspecs(
    choices: dict[str, TensorChoice],
    wanted: Mapping[str, TensorSettings],
    schemes: Mapping[TensorSettings, Scheme],
    recipe: Recipe,
) -> list[str]:
    """Tensors of one scheme get one group size, and one way to store their scales. Returns notes."""
    sharing: dict[tuple[Scheme, str, bool], list[TensorChoice]] = defaultdict(list)
    for name, settings in wanted.items():
        explicit = bool(settings.group_size) or ":" in (settings.scheme or "")
        sharing[schemes[settings], schemes[settings].name, explicit].append(choices[name])
    target = TARGETS[recipe.layout]
    notes, shapes = [], [choices[name].shape for name in wanted]
    dtype = next((choices[name].tensor.dtype for name in wanted), "")
    for (scheme, _, explicit), group in sharing.items():
        scheme, remarks = settle_group(target, scheme, explicit, {c.tensor.name: c.shape[1] for c in group})
        scheme = target.codec.storable(target.with_runtime_scales(scheme, dtype), shapes)
        choices |= {c.tensor.name: _quantized(c, wanted[c.tensor.name], scheme, recipe) for c in group}
        notes += remarks
    return notes


def _ties(model: ModelInfo) -> Callable[[set[str]], set[str]]:
    """Adds to some names the others of the same bytes, as a file of torch.save may have them."""
    homes: dict[str, object] = {}
    sharing = defaultdict(set)
    for name, tensor in model.tensors.items():
        if type(tensor) is TensorLocation and tensor.size:
            homes[name] = tensor.file, tensor.offset, tensor.shape, tensor.dtype
            sharing[homes[name]].add(name)
    return lambda names: names.union(*(sharing[homes[name]] for name in names if name in homes))


def _by_name(
    model: ModelInfo, recipe: Recipe, repacked: Mapping[str, QuantSpec | str]
) -> tuple[dict[str, TensorChoice], dict[str, TensorSettings]]:
    """What is kept, by the rules and the recipe's globs; and the settings of the tensors that an override names."""
    names, tied = NameIndex(model.tensors), _ties(model)
    rules = {name: rule_for(tensor, model) for name, tensor in model.tensors.items()}
    kept = {name: rule.kept for name, rule in rules.items()}
    if repacked:
        kept = {name: why or "not quantized in the source" for name, why in kept.items()}
        kept |= {name: fate if isinstance(fate, str) else None for name, fate in repacked.items()}
    own: dict[str, TensorSettings] = {}
    for override in recipe.overrides:
        for glob in override.match:
            matched = {name for name in names.matching(glob, "--set") if rules[name].possible}
            if not matched:
                raise QConvertError(f"--set '{glob}' matches only norms, biases or other tensors that are no matrix.")
            # A broad glob must not drag in routers and embeddings; one that matches nothing else asks for them.
            for name in tied({name for name in matched if rules[name].kept is None} or matched):
                if rules[name].possible:
                    own[name], kept[name] = own.get(name, TensorSettings()).under(override.settings), None
    for glob in recipe.skip:
        kept |= dict.fromkeys(tied(names.matching(glob, "--skip")), SKIPPED)

    choices = {}
    for name, tensor in model.tensors.items():
        view = tensor.view if isinstance(tensor, QuantizedTensor) and name in repacked else view_for(tensor, model)
        pinned = name in own and own[name].scheme is not None
        choices[name] = TensorChoice(tensor, rules[name].role, kept[name], view=view, pinned=pinned)
    return choices, own


def scheme_text(settings: TensorSettings, target: Target) -> str:
    """The scheme that was asked for, as the layout understands it, or else the layout's usual one."""
    text = settings.scheme or target.activations.get(settings.activations or "", target.default_scheme)
    return target.aliases.get(text, text)


def _scheme(settings: TensorSettings, target: Target, custom: Mapping[str, Scheme]) -> Scheme:
    text, flag = scheme_text(settings, target), f"--layout {target.name}"
    scheme = parse_scheme(text, settings.group_size, custom)
    if refusal := target.check_scheme(scheme):
        raise QConvertError(
            f"{flag} cannot hold {scheme.name}: {refusal.reason}. Use -s {target.default_scheme}, or --layout native."
        )
    if settings.group_size and text != settings.scheme and not scheme.grouped:
        raise QConvertError(f"A group size does not apply to {text}, which {flag} takes here. Drop --group-size.")
    if settings.hadamard and not target.stores_transforms:
        raise QConvertError(f"{flag} has no place for --hadamard. Drop it, or use --layout native.")
    if settings.rank and not target.stores_transforms and target.adapter_folder is None:
        raise QConvertError(f"{flag} has no place for --rank. Drop it, or use --layout native.")
    if (kind := settings.activations) and kind != "none" and (refusal := target.check_activations(scheme, kind)):
        raise QConvertError(f"{flag} {refusal.reason}, or use --layout native.")
    return scheme


def _check(choices: Mapping[str, TensorChoice], model: ModelInfo, target: Target) -> None:
    if not any(choice.qspec for choice in choices.values()):
        largest = sorted(model.tensors.values(), key=lambda tensor: -tensor.nbytes)[:3]
        reasons = "; ".join(f"{t.name}: {choices[t.name].kept}" for t in largest) or "there are no tensors"
        way_out = "--set GLOB=SCHEME picks tensors by name" + (
            "" if target.stores_transforms else ", in --layout native"
        )
        raise NothingQuantizedError(f"Nothing would be quantized ({reasons}). {way_out}.")
    for name, choice in choices.items():
        if not choice.qspec:
            continue
        if refusal := target.check_tensor(choice.tensor, choice.role, choice.view, choice.qspec.scheme, model.config):
            raise QConvertError(
                f"--layout {target.name} cannot hold {name} as {choice.qspec.scheme.name}: {refusal.reason}."
            )
        if choice.qspec.rank and not target.stores_transforms and (why := adapter.missed_by_peft(name, model.config)):
            raise QConvertError(
                f"--layout {target.name} puts --rank in a LoRA adapter, and {why}. Drop it, or use --layout native."
            )
    check_alike(target, {name: choice.qspec for name, choice in choices.items()})


def _quantized(choice: TensorChoice, settings: TensorSettings, scheme: Scheme, recipe: Recipe) -> TensorChoice:
    shape, method, target = choice.shape, METHODS[settings.method or DEFAULT_METHOD], TARGETS[recipe.layout]
    balance, rounding = settings.balance, settings.rounding or "nearest"
    if rounding == "stochastic" and method.calibration == "required":
        raise QConvertError(f"Stochastic rounding would undo what the method {method.name} gains. Drop one of the two.")
    if recipe.calibration and method.calibration != "never" and rounding == "nearest" and choice.role != "embedding":
        rounding = CALIBRATED
    if balance is None:
        balance = method.balance
    if balance is None:
        # Scaling a column up raises the scale of any block where it holds a large weight. A short block
        # contains that harm, and a rotation spreads it thin; a whole row would pay for it.
        balance = bool(settings.hadamard or (scheme.grouped and scheme.block[1] <= _SHORT_BLOCK))
    multiplies = choice.role not in ("embedding", "convolution")
    # Runtimes fuse experts, which puts them out of an adapter's reach.
    adaptable = target.stores_transforms or ".experts." not in choice.tensor.name
    qspec = QuantSpec(
        scheme,
        shape,
        rank=min(settings.rank or 0, *shape) if adaptable else 0,
        column_scale=balance and target.stores_transforms,
        hadamard=HADAMARD_RUN if settings.hadamard else 0,
        activations=settings.activations if multiplies and settings.activations != "none" else None,
    )
    return replace(choice, qspec=qspec, method=method.name, rounding=rounding, balance=balance)
