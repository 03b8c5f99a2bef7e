"""The mixes of schemes that a plan can have, and the best one within `--target-size` or `--target-bits`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice

from qconvert.convert.budget.allocation import Mix, Option, Options, allocate, upgrades_of
from qconvert.convert.budget.losses import Scores, Trial, trials_of
from qconvert.errors import QConvertError
from qconvert.formatting import format_bytes
from qconvert.planning.candidates import allows_trellis, find_units, recipe_with
from qconvert.planning.embeddings import embeddings_saving
from qconvert.planning.importance import ImportanceSource
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.recipe import AUTO

_TOLERANCE = 0.02
_NEAR_MISS = 0.005
"""A uniform scheme that exceeds the budget by at most this fraction still counts, with a few layers made smaller."""
_MEASURED_MARGIN, _HEURISTIC_MARGIN = 0.05, 0.15
"""The estimated gain below which no layer is made worse than in the best uniform scheme, since estimates err."""


class Mixer:
    """A plan's units and their options. The tensors are read when the losses are first needed."""

    def __init__(self, plan: Plan, imatrix: ImportanceSource | None, score: Callable[[list[Trial]], Scores]) -> None:
        self.plan, self.units, self._imatrix, self._score = plan, find_units(plan), imatrix, score

    @cached_property
    def scores(self) -> Scores:
        return self._score(trials_of(self.plan, self.units))

    @cached_property
    def options(self) -> Options:
        remaining, options = iter(self.scores.losses), {}
        for unit in self.units:
            losses = list(islice(remaining, len(unit.jobs)))
            options[unit.name] = [Option(unit.nbytes(s), sum(each[s] for each in losses), s) for s in unit.candidates]
        return options

    @property
    def notes(self) -> list[str]:
        """What a plan that only lists the chosen schemes no longer knows."""
        refused = not any(unit.is_vocabulary for unit in self.units) and self.plan.recipe.embeddings == AUTO
        return [*(note for note in self.plan.notes if refused and note.startswith("--embeddings")), *self.scores.notes]

    def plan_with(self, schemes: Mapping[str, str]) -> Plan:
        recipe = recipe_with(self.plan, self.units, schemes)
        return make_plan(self.plan.source, recipe, self.plan.max_memory, self._imatrix)


def fit_size(mixer: Mixer) -> Plan:
    """The plan with the least estimated loss within the budget. Its recipe lists the chosen schemes."""
    plan, recipe = mixer.plan, mixer.plan.recipe
    limit = recipe.target_size or math.floor((recipe.target_bits or 0) * _weight_count(plan) / 8)

    def size(fitted: Plan) -> int:
        """The bytes that count: those of the weights files for a size, or of the quantized tensors for bits."""
        quantized = (part.nbytes for job in fitted.jobs if job.entry.qspec for part in job.outputs.values())
        return fitted.weights_bytes if recipe.target_size else sum(quantized)

    smallest = {unit.name: min(unit.candidates, key=unit.nbytes) for unit in mixer.units}
    if (least := size(lowest := mixer.plan_with(smallest))) > limit:
        raise QConvertError(f"The budget cannot be met: the smallest mix takes {_describe(least, plan)}.{_hint(plan)}")
    least_in_units = sum(unit.nbytes(smallest[unit.name]) for unit in mixer.units)
    # Header sizes depend on the mix, so start as if they were empty, then take off the excess, or bisect.
    headers = least - sum(part.nbytes for job in lowest.jobs for part in job.outputs.values())
    budget = least_in_units + limit - least + (headers if recipe.target_size else 0)
    uniform_loss, floor = _best_uniform(mixer, budget, lambda chosen: size(mixer.plan_with(smallest | chosen)) <= limit)
    upgrades = upgrades_of(mixer.options, floor)
    margin = _MEASURED_MARGIN if mixer.scores.measured else _HEURISTIC_MARGIN
    low, high, found = allocate(upgrades, 0).nbytes - 1, budget, None
    while low < high:
        free, cautious = allocate(mixer.options, budget), allocate(upgrades, budget)
        mix = free if free.loss < min(cautious.loss, (1 - margin) * uniform_loss) else cautious
        if (excess := size(tried := mixer.plan_with(mix.schemes)) - limit) > 0:
            high = min(budget, mix.nbytes) - 1
        elif -excess <= limit * _TOLERANCE / 4:
            found, low = tried, high
        else:
            found, low = tried, budget
        budget = max(high + 1 - excess if excess > 0 else 0, (low + high + 1) // 2)
    fitted = found or mixer.plan_with(smallest | Mix(floor).schemes)
    notes = [*fitted.notes, *mixer.notes]
    if (used := size(fitted)) < limit * (1 - _TOLERANCE):
        notes.append(f"The result takes only {_describe(used, plan)}: no larger mix of schemes that fits is better.")
    return replace(fitted, notes=[*notes, *_embeddings_note(plan, fitted), *_trellis_note(plan, fitted)])


def _best_uniform(mixer: Mixer, budget: int, fits: Callable[[dict[str, str]], bool]) -> tuple[float, dict[str, Option]]:
    """The loss of the best single scheme that fits, and its options. Embeddings and layers that refuse it get none."""
    layers, ranked = [unit.name for unit in mixer.units if not unit.is_vocabulary], []
    for scheme in mixer.plan.target.budget_schemes:
        floor = {name: option for name in layers for option in mixer.options[name] if option.scheme == scheme}
        mix = allocate({**mixer.options, **{name: [option] for name, option in floor.items()}}, budget)
        if budget < mix.nbytes <= budget * (1 + _NEAR_MISS):
            smaller = {name: [o for o in mixer.options[name] if o <= option] for name, option in mix.chosen.items()}
            mix = allocate(smaller, budget)
            floor = {name: mix.chosen[name] for name in floor}
        if floor and mix.nbytes <= budget:
            ranked.append((len(floor) < len(layers), mix.loss, floor))
    best_first = sorted(ranked, key=lambda row: row[:2])
    return next(((loss, floor) for _, loss, floor in best_first if fits(Mix(floor).schemes)), (math.inf, {}))


def _weight_count(plan: Plan) -> int:
    return sum(job.source.size for job in plan.jobs if job.entry.qspec)


def _describe(nbytes: int, plan: Plan) -> str:
    return (
        format_bytes(nbytes) if plan.recipe.target_size else f"{8 * nbytes / _weight_count(plan):.3f} bits per weight"
    )


def _saving(plan: Plan) -> int:
    """The bytes that `--embeddings auto` would free at little loss, unless the user has decided about that flag."""
    found = embeddings_saving(plan.deployment, plan.recipe, plan.manifest.entries)
    return found.saved if found else 0


def _hint(plan: Plan) -> str:
    if not plan.recipe.target_size:
        return ""
    kept = format_bytes(sum(job.source.nbytes for job in plan.jobs if job.entry.kept))
    if saved := _saving(plan):
        return f" Kept tensors take {kept} of that. --embeddings auto would save {format_bytes(saved)} or more."
    return f" Kept tensors take {kept} of that; --set can quantize them."


def _trellis_note(plan: Plan, fitted: Plan) -> list[str]:
    narrow = any(job.entry.qspec and job.qspec.scheme.grid.bits <= 4 for job in fitted.jobs)
    if not narrow or "trellis4" not in plan.target.budget_schemes or allows_trellis(plan.recipe.settings):
        return []
    return ["With --hadamard, the budget can also choose trellis codes, which lose less but take much longer to find."]


def _embeddings_note(plan: Plan, fitted: Plan) -> list[str]:
    if not (saved := _saving(plan)):
        return []
    gain = f"save {format_bytes(saved)} or more"
    if plan.recipe.target_size:
        used = sum(part.nbytes for job in fitted.jobs if job.entry.qspec for part in job.outputs.values())
        before, after = (8 * nbytes / _weight_count(fitted) for nbytes in (used, used + saved))
        gain += f", enough to raise the other layers from {before:.1f} to {after:.1f} bits per weight"
    return [f"The budget leaves the embedding and the head unquantized. --embeddings auto would {gain}."]
