"""The plan: every job and every output byte offset, computed from headers and the recipe alone."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.entry import KEPT_PART, PLACEHOLDER_CHECKSUM, ManifestEntry, Part
from qconvert.checkpoint.folder import index_bytes, skipped_weights_notes
from qconvert.checkpoint.manifest import Manifest
from qconvert.checkpoint.merged import MergedCheckpoint
from qconvert.checkpoint.placement import TensorSlice, locate_part, stored_tensors
from qconvert.checkpoint.source import CONFIG, Checkpoint
from qconvert.checkpoint.staging import SINGLE_FILE
from qconvert.containers.files import checksum, json_bytes, require_valid_names
from qconvert.containers.safetensors import Header, TensorLocation, TensorSpec, build_header
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.methods import DEFAULT_METHOD
from qconvert.models.roles import ModelInfo, rule_for
from qconvert.models.transformers_limits import IMPORT_HINT
from qconvert.planning.chunking import IO_FRACTION, chunking_for
from qconvert.planning.collector import collector_paused
from qconvert.planning.embeddings import kept_embeddings_note, selected_embeddings
from qconvert.planning.gguf import choose_gguf, with_file_type
from qconvert.planning.head_importance import head_importance
from qconvert.planning.importance import ImportanceSource, match_importance
from qconvert.planning.jobs import ScaleJob, TensorJob, shared_scale_sets
from qconvert.planning.recipe import Recipe, TensorSettings
from qconvert.planning.repacking import REPACK
from qconvert.planning.runtime_scales import plan_runtime_scales, require_kv_cache
from qconvert.planning.selection import TensorChoice, choose, scheme_name_for
from qconvert.planning.smoothing import SmoothingPlan, plan_smoothing
from qconvert.planning.stacks import ALONE, plan_stacking
from qconvert.schemes.error_bounds import CALIBRATED
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.targets import TARGETS, Target, adapter
from qconvert.targets.runtimes import RUNTIMES, Deployment, deployment_for

if TYPE_CHECKING:
    from qconvert.planning.importance import Importance


@dataclass(frozen=True)
class Shard:
    file: Path
    """Relative to the output."""
    specs: Sequence[TensorSpec]
    source_metadata: Mapping[str, str]
    size: int


@dataclass(frozen=True)
class Plan:
    source: Checkpoint
    recipe: Recipe
    deployment: Deployment
    jobs: Sequence[TensorJob]
    shards: Sequence[Shard]
    manifest: Manifest
    """Its checksums and fold vectors are placeholders."""
    smoothing: SmoothingPlan
    scale_sets: Mapping[str, tuple[TensorJob, ...]]
    """For each tensor whose outermost scale is computed in a prepass, all the tensors that share that scale."""
    adapter: Shard | None
    written_files: Mapping[str, bytes]
    copied_files: Sequence[str]
    notes: Sequence[str]
    max_memory: int | None = None
    scale_jobs: Sequence[ScaleJob] = ()
    imatrix_checksum: str | None = None

    @property
    def model_entries(self) -> list[ManifestEntry]:
        """An entry for each tensor that the source model needs to run, including any that the output leaves out."""
        model, entries = ModelInfo(self.source.tensors, self.source.config), [job.entry for job in self.jobs]
        for name, reason in self.deployment.arrangement.dropped.items():
            if (role := rule_for(tensor := model.tensors[name], model).role) != "head":  # a head is a tied copy
                entries.append(ManifestEntry(tensor, 0, role, {}, kept=reason))
        return entries

    @property
    def target(self) -> Target:
        return TARGETS[self.recipe.layout]

    @property
    def weights_bytes(self) -> int:
        return sum(shard.size for shard in (*self.shards, self.adapter) if shard)

    @property
    def in_flight(self) -> int | None:
        """The maximum bytes of source tensors in memory at once."""
        return None if self.max_memory is None else int(self.max_memory * IO_FRACTION)

    @property
    def is_folder(self) -> bool:
        return bool(self.manifest.shards)

    @property
    def repacks(self) -> bool:
        return any(job.choice.method == REPACK for job in self.jobs)

    def resolved_recipe(self) -> Recipe:
        """The recipe with its defaults spelled out, so that it means the same to later releases."""
        if self.repacks or self.recipe.has_budget:
            return self.recipe
        defaults = TensorSettings(
            scheme_name_for(self.recipe.settings, self.target), method=DEFAULT_METHOD, rounding="nearest"
        )
        return replace(self.recipe, settings=defaults.overridden_by(self.recipe.settings))

    def headers(self, manifest: Manifest) -> dict[Path, bytes]:
        """Each shard's serialized header. Checksums have a fixed width, so the planned offsets stay valid."""
        entries, container = _by_shard(manifest.entries), self.deployment.arrangement.container
        headers = {
            shard.file: container.lay_out(shard.file, shard.specs, manifest, entries[i], shard.source_metadata).header
            for i, shard in enumerate(self.shards)
        }
        if shard := self.adapter:
            headers[shard.file] = build_header(shard.file, shard.specs, manifest.adapter_metadata())[0]
        return headers


@collector_paused()
def make_plan(
    source: Checkpoint, recipe: Recipe, max_memory: int | None = None, imatrix: ImportanceSource | None = None
) -> Plan:
    model = ModelInfo(source.tensors, source.config)
    recipe = recipe.for_model(model)
    target = TARGETS[recipe.layout]
    has_config = source.is_folder and source.config is not None and not target.single_file
    if source.gguf and target.name != "gguf":
        raise QConvertError(f"{source.path} can only be converted to GGUF. For another layout, dequantize it first.")
    arrangement = target.arrange(model, source)
    if arrangement.dropped:
        model = ModelInfo({n: t for n, t in source.tensors.items() if n not in arrangement.dropped}, source.config)
    deployment = deployment_for(target, model, recipe.runtime, recipe.tensor_parallel, has_config)
    deployment = replace(deployment, arrangement=arrangement)
    deployment.require_loadable_source()
    if recipe.kv_cache:
        require_kv_cache(source, deployment)
    if target.name == "gguf":
        deployment = with_file_type(deployment, recipe)
        choices, notes = choose_gguf(deployment, recipe, imatrix is not None)
    else:
        choices, notes = choose(deployment, recipe)
    importance, importance_notes = match_importance(imatrix, choices) if imatrix else ({}, [])
    importance = head_importance(selected_embeddings(deployment, recipe), choices, model, source.tensors) | importance
    choices |= {name: replace(choices[name], rounding=CALIBRATED) for name in importance}
    smoothing = SmoothingPlan()
    if not target.stores_transforms:
        smoothing = plan_smoothing(model, choices, source.is_whole, source.side_files)
    headers, names = source.shards, source.shard_names()
    if target.single_file:
        headers, names = (Header(source.path, source.tensors, source.shards[0].metadata),), ()
    entries, specs = _manifest_entries(headers, choices, smoothing, target)
    scale_plan = plan_runtime_scales(source, deployment, choices, smoothing, bool(recipe.kv_cache))
    shard_of = {entry.name: entry.shard for entry in entries}
    scale_entries = [scale.entry(shard_of[scale.beside]) for scale in scale_plan.scales]
    specs |= {entry.name: {KEPT_PART: entry.source} for entry in scale_entries}
    entries += scale_entries
    runtime_notes = deployment.checked_notes(entries)

    in_adapter = [spec for entry in entries for spec in target.adapter_specs(entry).values()]
    adapter_file = target.adapter_path(adapter.WEIGHTS) if in_adapter else ""
    placeholder_folds = {name: bytes(4 * length) for name, length in smoothing.lengths.items()}
    manifest = Manifest(
        target.name, names, PLACEHOLDER_CHECKSUM, entries, placeholder_folds, adapter_file, tuple(arrangement.dropped)
    )
    locations: dict[str, TensorLocation] = {}
    shards, by_shard, adapter_names, lora = [], _by_shard(entries), {spec.name for spec in in_adapter}, None
    for index, header in enumerate(headers):
        parts = (s for entry in by_shard[index] for s in specs[entry.name].values() if s.name not in adapter_names)
        file, stored = Path(names[index]) if names else SINGLE_FILE, stored_tensors(parts)
        laid_out = deployment.arrangement.container.lay_out(file, stored, manifest, by_shard[index], header.metadata)
        locations |= laid_out.locations
        shards.append(Shard(file, stored, header.metadata, laid_out.size))
    if in_adapter:
        header_bytes, in_file = build_header(Path(adapter_file), in_adapter, manifest.adapter_metadata())
        locations |= in_file
        lora = Shard(Path(adapter_file), in_adapter, {}, len(header_bytes) + sum(spec.nbytes for spec in in_adapter))
    jobs, stackings = [], plan_stacking(_to_round(entries, source, choices, importance), target, max_memory)
    for entry in (entry for entry in entries if not entry.is_runtime_scale):
        outputs = {key: locate_part(part, locations) for key, part in specs[entry.name].items()}
        seed = int(checksum(f"{recipe.seed} {entry.name}".encode()), 16) % 2**31
        tensor, squares = source.tensors[entry.name], importance.get(entry.name)
        chunking = chunking_for(tensor, entry, target, max_memory, entry.rounding == CALIBRATED and squares is None)
        stacking = stackings.get(entry.name, ALONE)
        jobs.append(TensorJob(tensor, entry, outputs, choices[entry.name], seed, chunking, squares, stacking))

    written = _written_files(source, arrangement.config or source.config, manifest, shards)
    copied = [name for name in source.side_files if names and name not in written]
    require_valid_names(source.path, copied)
    notes += [
        *arrangement.notes,
        *importance_notes,
        *_notes_on_files(source, target, written),
        *smoothing.notes,
        *scale_plan.notes,
        *runtime_notes,
        *_mostly_kept_warning(entries),
        *kept_embeddings_note(deployment, recipe, entries, sum(shard.size for shard in shards)),
    ]
    shared = shared_scale_sets(jobs, deployment)
    scale_jobs = [
        ScaleJob(entry, locations[entry.name], scale.source)
        for entry, scale in zip(scale_entries, scale_plan.scales, strict=True)
    ]
    return Plan(
        source, recipe, deployment, jobs, shards, manifest, smoothing, shared, lora, written, copied, notes, max_memory,
        scale_jobs, imatrix.checksum if imatrix else None,
    )  # fmt: skip


def _to_round(
    entries: Sequence[ManifestEntry], source: Checkpoint, choices: Mapping[str, TensorChoice],
    importance: Mapping[str, "Importance"],
) -> Iterator[tuple[ManifestEntry, TensorLocation, Hashable]]:  # fmt: skip
    """The matrices that are not repacked, as `plan_stacking` takes them."""
    for entry in entries:
        if entry.qspec and (method := choices[entry.name].method) != REPACK:
            squares = importance.get(entry.name)
            yield entry, source.tensors[entry.name], (method, None if squares is None else squares.shape)


def _manifest_entries(
    headers: Sequence[Header], choices: Mapping[str, TensorChoice], smoothing: SmoothingPlan, target: Target
) -> tuple[list[ManifestEntry], dict[str, dict[str, TensorSpec]]]:
    entries: list[ManifestEntry] = []
    specs: dict[str, dict[str, TensorSpec]] = {}
    owners: dict[str, tuple[ManifestEntry, TensorSpec]] = {}
    schemes_by_name: dict[str, list[Scheme]] = defaultdict(list)
    for index, header in enumerate(headers):
        for name, tensor in header.tensors.items():
            if (c := choices.get(name)) is None:
                continue
            parts: dict[str, Part] = {}
            entry = ManifestEntry(
                TensorSpec(name, tensor.dtype, tensor.shape), index, c.role, parts,
                c.qspec and _with_unique_name(c.qspec, schemes_by_name), c.kept, c.view, c.rounding,
                smoothing.folds.get(name), split=c.split, placement=c.placement,
            )  # fmt: skip
            specs[name] = target.stored_specs(entry)
            for key, part in specs[name].items():
                parts[key] = Part(part.name)
                if (first := owners.setdefault(part.name, (entry, part)))[0].name != name:
                    _require_same_stack(*first, entry, part)
                    entry = replace(entry, shard=first[0].shard)
            entries.append(entry)
    return entries, specs


def _require_same_stack(owner: ManifestEntry, owned: TensorSpec, entry: ManifestEntry, part: TensorSpec) -> None:
    """Two entries may use one stored tensor only if they are slices of it in the same format, as experts are."""
    if not (isinstance(owned, TensorSlice) and isinstance(part, TensorSlice)) or owned.start == part.start:
        to_skip = entry.name if entry.qspec else owner.name
        raise QConvertError(f"{owner.name} and {entry.name} would both be stored as {part.name}. --skip {to_skip}.")
    if owned.whole != part.whole or (owner.qspec and owner.qspec.scheme) != (entry.qspec and entry.qspec.scheme):
        raise QConvertError(
            f"{owner.name} and {entry.name} are stored together, as {part.name}, so they need the same scheme. "
            "Make --set and --skip match both."
        )


def _with_unique_name(qspec: QuantSpec, schemes_by_name: dict[str, list[Scheme]]) -> QuantSpec:
    """Add a suffix if another scheme has the same name, as in a repacked source. Files list schemes by name."""
    known = schemes_by_name[qspec.scheme.name]
    if qspec.scheme not in known:
        known.append(qspec.scheme)
    if index := known.index(qspec.scheme):
        return replace(qspec, scheme=replace(qspec.scheme, name=f"{qspec.scheme.name}#{index + 1}"))
    return qspec


def _written_files(
    source: Checkpoint, config: Json | None, manifest: Manifest, shards: Sequence[Shard]
) -> dict[str, bytes]:
    target, written = TARGETS[manifest.layout], {}
    if manifest.shards and config is not None:
        hint = IMPORT_HINT if target.stores_transforms and "model_type" in config else {}
        written[CONFIG] = json_bytes(config | hint | target.config_entries(manifest.entries))
    if manifest.shards and isinstance(source, MergedCheckpoint):
        written |= {name: file.read_bytes() for name, file in source.adapter_files.items()}
    if manifest.shards and source.index:
        written[source.index] = index_bytes({shard.file: shard.specs for shard in shards})
    if manifest.adapter:
        remedy = "Drop --rank, or use --layout native."
        if not source.is_folder:
            raise QConvertError(f"--layout {target.name} puts --rank in a LoRA adapter, in a model's folder. {remedy}")
        if manifest.adapter in source.side_files:
            raise QConvertError(f"{source.path} has a LoRA adapter where --rank would put one. {remedy}")
        written[target.adapter_path(adapter.CONFIG)] = json_bytes(adapter.config(manifest.entries))
    return written


def _notes_on_files(source: Checkpoint, target: Target, written: Mapping[str, bytes]) -> Iterator[str]:
    if target.single_file:
        if target.name == "comfyui" and "_diffusers_version" in (source.config or {}):
            yield "The tensors keep diffusers' names. ComfyUI loads a quantized model only with its own names."
        return
    if CONFIG not in written and not target.stores_transforms:
        yield "Runtimes need a config.json: convert the model's folder, or copy the manifest's quantization_config."
    if "_class_name" in (source.config or {}) and target.name not in RUNTIMES["diffusers"].layouts:
        yield f"WARNING: diffusers does not load the {target.name} layout; only qconvert will. It loads --layout bnb."
    yield from skipped_weights_notes(source.redundant_weights)


def _mostly_kept_warning(entries: Sequence[ManifestEntry]) -> Iterator[str]:
    kept: Counter[str] = Counter()
    for entry in entries:
        if entry.kept:
            kept[entry.kept] += entry.source.nbytes
    total = sum(entry.source.nbytes for entry in entries)
    if kept.total() < total < 2 * kept.total():
        [(reason, nbytes)] = kept.most_common(1)
        yield (
            f"WARNING: {kept.total() / total:.0%} of the model's bytes are not quantized. "
            f"The largest part, {nbytes / total:.0%}, is: {reason}."
        )


def _by_shard(entries: Sequence[ManifestEntry]) -> dict[int, list[ManifestEntry]]:
    shards = defaultdict(list)
    for entry in entries:
        shards[entry.shard].append(entry)
    return shards
