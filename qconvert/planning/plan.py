"""Plan: a pure function of headers and recipe, which gives every job and every output byte offset. Free of torch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qconvert.checkpoint.entry import BLANK, KEPT_PART, Part, Record
from qconvert.checkpoint.folder import index_bytes, left_behind
from qconvert.checkpoint.manifest import Description
from qconvert.checkpoint.source import CONFIG, Checkpoint
from qconvert.checkpoint.staging import LONE_FILE
from qconvert.containers.files import checksum, json_bytes, require_listable
from qconvert.containers.safetensors import Header, Placed, Spec, lay_out
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.layouts import LAYOUTS, Layout, adapter
from qconvert.layouts.quantized_tensor import Encoded
from qconvert.models.module_names import fused_into
from qconvert.models.roles import Model
from qconvert.planning.chunking import WAITING_SHARE, Chunking, chunking_for
from qconvert.planning.recipe import Recipe, Settings
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import Choice, choose, scheme_text
from qconvert.planning.smoothing import Folding, plan_folds
from qconvert.schemes.error_bounds import CALIBRATED, Error, json_number
from qconvert.schemes.scheme import Form, Scheme


@dataclass(frozen=True)
class Outcome:
    record: Record
    error: Error | None = None
    output_error: float | None = None
    fallback: str | None = None
    """Why a calibrated tensor got less than its method."""

    def measurements(self) -> Json:
        """What the manifest adds to the record."""
        found = {"error": self.error and self.error.to_json(), "fallback": self.fallback}
        output = {} if self.output_error is None else {"output_error": json_number(self.output_error)}
        return {key: value for key, value in found.items() if value} | output


@dataclass(frozen=True)
class Job:
    """One source tensor, and where its parts go. Jobs are independent of each other, and can be pickled."""

    source: Placed
    record: Record
    """With blank checksums."""
    targets: Mapping[str, Placed]
    choice: Choice
    seed: int
    chunking: Chunking

    @property
    def copied(self) -> bool:
        """Whether the source's bytes are all there is to write."""
        return self.record.copied and not isinstance(self.source, Encoded)

    @property
    def form(self) -> Form:
        assert self.record.form
        return self.record.form

    @property
    def calibrated(self) -> bool:
        return self.record.rounding == CALIBRATED

    def finished(self, source_checksum: str, checksums: Mapping[str, str], error: Error | None = None) -> Outcome:
        parts = {key: Part(part.name, checksums[key]) for key, part in self.record.parts.items()}
        return Outcome(replace(self.record, parts=parts, source_checksum=source_checksum), error)


@dataclass(frozen=True)
class Shard:
    file: Path
    """Relative to the output."""
    specs: Sequence[Spec]
    carried: Mapping[str, str]
    size: int


@dataclass(frozen=True)
class Plan:
    source: Checkpoint
    recipe: Recipe
    jobs: Sequence[Job]
    shards: Sequence[Shard]
    description: Description
    """With blank checksums and fold vectors."""
    folding: Folding
    scale_sharers: Sequence[Sequence[str]]
    """Sets of tensors that share their outermost scale: that of all weights, or of all scales."""
    adapter: Shard | None
    written_files: Mapping[str, bytes]
    copied_files: Sequence[str]
    notes: Sequence[str]
    max_memory: int | None = None

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.recipe.layout]

    @property
    def weights_bytes(self) -> int:
        return sum(shard.size for shard in (*self.shards, self.adapter) if shard)

    @property
    def in_flight(self) -> int | None:
        """The most bytes of source tensors that may be held at once."""
        return None if self.max_memory is None else int(self.max_memory * WAITING_SHARE)

    @property
    def is_folder(self) -> bool:
        return bool(self.description.shards)

    @property
    def repacks(self) -> bool:
        return any(job.choice.method == REPACK for job in self.jobs)

    def resolved_recipe(self) -> Recipe:
        """The recipe with its defaults spelled out, so that it means the same to later releases."""
        if self.repacks:
            return self.recipe
        defaults = Settings(scheme_text(self.recipe.settings, self.layout), method="search", rounding="nearest")
        return replace(self.recipe, settings=defaults.under(self.recipe.settings))

    def headers(self, description: Description) -> dict[Path, bytes]:
        """Each shard's opening bytes. Checksums have a fixed width, so these are as long as was planned."""
        records = _by_shard(description.records)
        headers = {
            shard.file: lay_out(shard.file, shard.specs, description.metadata(records[index], shard.carried))[0]
            for index, shard in enumerate(self.shards)
        }
        if shard := self.adapter:
            headers[shard.file] = lay_out(shard.file, shard.specs, description.adapter_metadata())[0]
        return headers


def stored_specs(record: Record, layout: Layout) -> dict[str, Spec]:
    if (form := record.form) is None:
        return {KEPT_PART: record.source}
    return {**layout.parts(record.name, form), **layout.constants(record, form), **adapter_specs(record, layout)}


def adapter_specs(record: Record, layout: Layout) -> dict[str, Spec]:
    """Those of `stored_specs` that lie in the adapter's file, and not in the record's shard."""
    return adapter.parts(record.name, record.form, layout) if record.form else {}


def make_plan(source: Checkpoint, recipe: Recipe, max_memory: int | None = None) -> Plan:
    layout, model = LAYOUTS[recipe.layout], Model(source.tensors, source.config)
    choices, notes = choose(model, recipe)
    folding = Folding() if layout.holds_extras else plan_folds(model, choices, source.is_folder)
    headers, names = source.shards, source.shard_names()
    if layout.one_file:
        headers, names = (Header(source.path, source.tensors, source.shards[0].metadata),), ()
    records, specs = _records(headers, choices, folding, layout)

    in_adapter = [spec for record in records for spec in adapter_specs(record, layout).values()]
    adapter_file = adapter.place(layout, adapter.WEIGHTS) if in_adapter else ""
    blank_folds = {name: bytes(4 * length) for name, length in folding.lengths.items()}
    description = Description(layout.name, names, BLANK, records, blank_folds, adapter_file)
    placed: dict[str, Placed] = {}

    def shard(file: Path, stored: Sequence[Spec], carried: Mapping[str, str], metadata: Mapping[str, str]) -> Shard:
        start, places = lay_out(file, stored, metadata)
        placed.update(places)
        return Shard(file, stored, carried, len(start) + sum(spec.nbytes for spec in stored))

    shards, held, elsewhere = [], _by_shard(records), set(in_adapter)
    for index, header in enumerate(headers):
        stored = [spec for record in held[index] for spec in specs[record.name].values() if spec not in elsewhere]
        metadata = description.metadata(held[index], header.metadata)
        shards.append(shard(Path(names[index]) if names else LONE_FILE, stored, header.metadata, metadata))
    lora = shard(Path(adapter_file), in_adapter, {}, description.adapter_metadata()) if in_adapter else None
    jobs = []
    for record in records:
        targets = {key: placed[part.name] for key, part in record.parts.items()}
        seed = int(checksum(f"{recipe.seed} {record.name}".encode()), 16) % 2**31
        tensor = source.tensors[record.name]
        chunking = chunking_for(tensor, record, layout, max_memory)
        jobs.append(Job(tensor, record, targets, choices[record.name], seed, chunking))

    written = _written_files(source, description, shards)
    copied = [name for name in source.side_files if names and name not in written]
    require_listable(source.path, copied)
    notes += [*_notes_on_files(source, layout, written), *folding.notes]
    notes += filter(None, [layout.misreading(records)])
    sharers = _scale_sharers(jobs, layout)
    return Plan(source, recipe, jobs, shards, description, folding, sharers, lora, written, copied, notes, max_memory)


def _records(
    headers: Sequence[Header], choices: Mapping[str, Choice], folding: Folding, layout: Layout
) -> tuple[list[Record], dict[str, dict[str, Spec]]]:
    records: list[Record] = []
    specs: dict[str, dict[str, Spec]] = {}
    owners: dict[str, str] = {}
    namesakes: dict[str, list[Scheme]] = defaultdict(list)
    for index, header in enumerate(headers):
        for name, tensor in header.tensors.items():
            c = choices[name]
            spec, form = Spec(name, tensor.dtype, tensor.shape), c.form and _labelled(c.form, namesakes)
            record = Record(spec, index, c.role, {}, form, c.kept, c.view, c.rounding, folding.folds.get(name))
            specs[name] = stored_specs(record, layout)
            records.append(replace(record, parts={key: Part(part.name) for key, part in specs[name].items()}))
            for part in specs[name].values():
                if (owner := owners.setdefault(part.name, name)) != name:
                    culprit = name if c.form else owner
                    raise QConvertError(f"{owner} and {name} would both be stored as {part.name}. --skip {culprit}.")
    return records, specs


def _labelled(form: Form, namesakes: dict[str, list[Scheme]]) -> Form:
    """Files list schemes by name. Those of a repacked source may share one, and differ in their scales."""
    known = namesakes[form.scheme.name]
    if form.scheme not in known:
        known.append(form.scheme)
    if index := known.index(form.scheme):
        return replace(form, scheme=replace(form.scheme, name=f"{form.scheme.name}#{index + 1}"))
    return form


def _scale_sharers(jobs: Sequence[Job], layout: Layout) -> list[list[str]]:
    sharers = defaultdict(list)
    for job in jobs:
        if (form := job.record.form) and job.choice.method != REPACK and layout.shares_tensor_scale(form.scheme):
            sharers[fused_into(job.record.name) or job.record.name].append(job)
    # A plain scale that nothing shares is left to the search.
    shared = (group for group in sharers.values() if group[1:] or isinstance(group[0].form.scheme.scale, Scheme))
    return [[job.record.name for job in group] for group in shared]


def _written_files(source: Checkpoint, description: Description, shards: Sequence[Shard]) -> dict[str, bytes]:
    layout, written = LAYOUTS[description.layout], {}
    if description.shards and source.config is not None:
        written[CONFIG] = json_bytes(source.config | {"quantization_config": layout.config(description.records)})
    if description.shards and source.index:
        written[source.index] = index_bytes({shard.file: shard.specs for shard in shards})
    if description.adapter:
        way_out = "Drop --rank, or use --layout native."
        if not source.is_folder:
            raise QConvertError(f"--layout {layout.name} puts --rank in a LoRA adapter, in a model's folder. {way_out}")
        if description.adapter in source.side_files:
            raise QConvertError(f"{source.path} has a LoRA adapter where --rank would put one. {way_out}")
        written[adapter.place(layout, adapter.CONFIG)] = json_bytes(adapter.config(description.records))
    return written


def _notes_on_files(source: Checkpoint, layout: Layout, written: Mapping[str, bytes]) -> Iterator[str]:
    if layout.one_file:
        if "_diffusers_version" in (source.config or {}):
            yield "The tensors keep diffusers' names. ComfyUI loads a quantized model only under its own."
        return
    if CONFIG not in written and not layout.holds_extras:
        yield "Runtimes need a config.json: convert the model's folder, or copy the manifest's quantization_config."
    if not layout.serves(source.config or {}):
        yield f"WARNING: diffusers does not load the {layout.name} layout; only qconvert will. It loads --layout bnb."
    yield from left_behind(source.old_weights)


def _by_shard(records: Sequence[Record]) -> dict[int, list[Record]]:
    shards = defaultdict(list)
    for record in records:
        shards[record.shard].append(record)
    return shards
