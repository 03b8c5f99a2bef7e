"""What a budget may choose: which tensors must share a scheme, and the schemes that their runtimes allow."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qconvert.methods import DEFAULT_METHOD, METHODS
from qconvert.models.gguf.mixes import MIXES
from qconvert.models.roles import is_tied_embedding, is_vocabulary_matrix
from qconvert.planning.gguf import gguf_choice_with, repackable_type
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan
from qconvert.planning.recipe import KEEP, Override, Recipe, TensorSettings
from qconvert.planning.selection import TensorChoice, choices_with_scheme, tied_weights
from qconvert.schemes.error_bounds import CALIBRATED
from qconvert.schemes.scheme import QuantSpec


class Candidate(NamedTuple):
    """One tensor in one scheme, as the planner would store it."""

    qspec: QuantSpec | None
    """None if it is not quantized."""
    method: str
    nbytes: int


@dataclass(frozen=True)
class Unit:
    """Tensors that get one scheme together: fused layers, the experts of a stack, or tied weights."""

    jobs: Sequence[TensorJob]
    candidates: Mapping[str, Sequence[Candidate]]
    """By scheme, with one for each job."""
    is_vocabulary: bool

    @property
    def name(self) -> str:
        return self.jobs[0].entry.name

    def nbytes(self, scheme: str) -> int:
        return sum(candidate.nbytes for candidate in self.candidates[scheme])


def find_units(plan: Plan) -> list[Unit]:
    """The units whose scheme is open. One that has a pinned member, or no candidate, stays as it is in `plan`."""
    units, known = [], dict[object, Mapping[str, Sequence[Candidate]]]()
    model = plan.deployment.model
    # Something has to stay quantized.
    has_layers = any(job.entry.qspec and not is_vocabulary_matrix(job.source, model) for job in plan.jobs)
    for jobs in _same_scheme_sets(plan):
        if any(job.choice.pinned for job in jobs):
            continue
        is_vocabulary = all(is_vocabulary_matrix(job.source, model) for job in jobs)
        if (key := tuple(map(_signature, jobs))) not in known:
            known[key] = _candidates(jobs, plan)
            if known[key] and is_vocabulary and has_layers and plan.recipe.target_bits is None:
                known[key] = {**known[key], KEEP: [Candidate(None, "", job.source.nbytes) for job in jobs]}
        if known[key]:
            units.append(Unit(jobs, known[key], is_vocabulary))
    return units


def _signature(job: TensorJob) -> object:
    """Equal for the same layer of different blocks, which have the same candidates."""
    choice = job.choice
    name, source = re.sub(r"\d+", "", job.entry.name), job.source
    return name, source.dtype, source.shape, choice.qspec, choice.settings, repackable_type(source, choice)


def _same_scheme_sets(plan: Plan) -> list[list[TensorJob]]:
    jobs = {job.entry.name: job for job in plan.jobs if job.entry.qspec}
    sets = {name: [name] for name in jobs}
    for links in _links(plan, jobs):
        joined, *others = {id(sets[name]): sets[name] for name in links if name in jobs}.values() or [[]]
        for other in others:
            joined += other
            sets |= dict.fromkeys(other, joined)
    return [[jobs[name] for name in names] for names in {id(names): names for names in sets.values()}.values()]


def _links(plan: Plan, jobs: Mapping[str, TensorJob]) -> Iterator[Iterable[str]]:
    """Sets of names that need one scheme. They may overlap."""
    deployment, model = plan.deployment, plan.deployment.model
    yield from deployment.same_scheme_groups
    for runtime in deployment.runtimes:
        yield runtime.uniform_tensors([job.entry for job in jobs.values()], deployment)
    stored_together = defaultdict(list)
    for name, job in jobs.items():
        for piece in job.entry.placement.pieces if job.entry.placement else ():
            stored_together[piece.name].append(name)
    yield from stored_together.values()
    tied = tied_weights(model)
    yield from (sorted(tied({name})) for name in jobs)
    if any(is_tied_embedding(job.source, model) for job in jobs.values()):
        yield [name for name, job in jobs.items() if is_vocabulary_matrix(job.source, model)]


def _candidates(jobs: Sequence[TensorJob], plan: Plan) -> dict[str, Sequence[Candidate]]:
    deployment, target, found = plan.deployment, plan.target, dict[str, Sequence[Candidate]]()
    already_refusing = deployment.refusals([job.entry for job in jobs]).keys()
    repackable = [
        type for job in jobs[:1] if target.name == "gguf" and (type := repackable_type(job.source, job.choice))
    ]
    for scheme in (*target.budget_schemes, *repackable):
        if scheme in plan.recipe.tables or not (choices := _with_scheme([job.choice for job in jobs], scheme, plan)):
            continue
        entries = [replace(job.entry, qspec=choice.qspec) for job, choice in zip(jobs, choices, strict=True)]
        refusing = deployment.refusals(entries).keys()
        slow = any(not runtime.has_fast_kernel(entry) for runtime in deployment.runtimes for entry in entries)
        if refusing <= already_refusing and not slow:
            found[scheme] = [
                Candidate(choice.qspec, choice.method, sum(part.nbytes for part in target.stored_specs(entry).values()))
                for choice, entry in zip(choices, entries, strict=True)
            ]
    return found


def _with_scheme(choices: Sequence[TensorChoice], scheme: str, plan: Plan) -> Sequence[TensorChoice]:
    """Empty if some of the tensors cannot have the scheme."""
    if plan.target.name != "gguf":
        found = choices_with_scheme(choices, scheme, plan.recipe, plan.deployment)
        return found if all(_may_choose(choice) for choice in found) else []
    found = [new for choice in choices if (new := gguf_choice_with(choice, scheme, plan.recipe, plan.deployment))]
    return found if len(found) == len(choices) else []


def allows_trellis(settings: TensorSettings) -> bool:
    """Trellis codes take long to find and need a rotation, so a budget uses them only along with such an option."""
    return METHODS[settings.method or DEFAULT_METHOD].error_feedback if settings.hadamard is None else settings.hadamard


def _may_choose(choice: TensorChoice) -> bool:
    """The experts of one tensor have a fast kernel only if they share no band."""
    assert choice.qspec
    scheme, experts = choice.qspec.scheme, choice.tensor.shape[0] if len(choice.tensor.shape) == 3 else 0
    shared_band = choice.role == "expert" and experts and choice.shape[0] // experts % scheme.band_rows
    return not scheme.is_trellis or (allows_trellis(choice.settings) and not shared_band)


def recipe_with(plan: Plan, units: Sequence[Unit], schemes: Mapping[str, str]) -> Recipe:
    """The recipe that has no budget, and lists the `schemes` that were chosen for the units, by their names."""
    recipe, names, weights = plan.recipe, defaultdict[str, list[str]](list), Counter[str]()
    for unit in units:
        names[schemes[unit.name]] += [job.entry.name for job in unit.jobs]
        weights[schemes[unit.name]] += sum(job.source.size for job in unit.jobs) * (not unit.is_vocabulary)
    kept, settings = names.pop(KEEP, []), recipe.settings
    embeddings: str | None = recipe.embeddings or KEEP
    if recipe.mixes_embeddings:
        chosen = [schemes[unit.name] for unit in units if unit.is_vocabulary]
        default = None if plan.target.quantizes_embeddings and not chosen else KEEP
        embeddings = next((scheme for scheme in chosen if scheme != KEEP), default)
    if plan.target.name == "gguf":  # the file's metadata names one mix
        mixes = {mix.base: name for name, mix in MIXES.items() if name.endswith("_S") or name == mix.base == mix.name}
        settings = replace(settings, scheme=next((mixes[t] for t, _ in weights.most_common() if t in mixes), None))
    if not recipe.kv_cache and all(job.entry.rounding != CALIBRATED for job in plan.jobs):  # only the budget used it
        recipe = replace(recipe, calibration=None)
    overrides = tuple(Override(tuple(names[scheme]), TensorSettings(scheme)) for scheme in sorted(names))
    return replace(
        recipe, settings=settings, embeddings=embeddings, overrides=recipe.overrides + overrides,
        skip=recipe.skip + tuple(kept if embeddings != KEEP else ()), target_bits=None, target_size=None, max_kl=None,
    )  # fmt: skip
