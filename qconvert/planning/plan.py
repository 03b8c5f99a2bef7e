"""Plan: a pure function of headers and recipe, which gives every job and every output byte offset. Free of torch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qconvert.checkpoint.files import checksum, json_bytes
from qconvert.checkpoint.folder import index_bytes
from qconvert.checkpoint.header import Placed, Spec, lay_out
from qconvert.checkpoint.manifest import KEY, Description
from qconvert.checkpoint.record import BLANK, KEPT_PART, Part, Record
from qconvert.checkpoint.source import CONFIG, Checkpoint
from qconvert.checkpoint.staging import LONE_FILE
from qconvert.errors import QConvertError
from qconvert.layouts import LAYOUTS, Layout
from qconvert.planning.folding import Folding, plan_folds
from qconvert.planning.recipe import Recipe, Settings
from qconvert.planning.roles import Model, quantized_by
from qconvert.planning.selection import Choice, choose
from qconvert.schemes.quality import Error


@dataclass(frozen=True)
class Outcome:
    record: Record
    error: Error | None = None


@dataclass(frozen=True)
class Job:
    """One source tensor, and where its parts go. Jobs are independent of each other, and can be pickled."""

    source: Placed
    record: Record
    """With blank checksums."""
    targets: Mapping[str, Placed]
    choice: Choice
    seed: int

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
    written_files: Mapping[str, bytes]
    copied_files: Sequence[str]
    notes: Sequence[str]

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.recipe.layout]

    @property
    def weights_bytes(self) -> int:
        return sum(shard.size for shard in self.shards)

    def resolved_recipe(self) -> Recipe:
        """The recipe with its defaults spelled out, so that it means the same to later releases."""
        defaults = Settings(self.layout.default_scheme, method="search", rounding="nearest")
        return replace(self.recipe, settings=defaults.under(self.recipe.settings))

    def headers(self, description: Description) -> dict[Path, bytes]:
        """Each shard's opening bytes. Checksums have a fixed width, so these are as long as was planned."""
        records = _by_shard(description.records)
        return {
            shard.file: lay_out(shard.file, shard.specs, description.metadata(records[index], shard.carried))[0]
            for index, shard in enumerate(self.shards)
        }


def stored_specs(record: Record, layout: Layout) -> dict[str, Spec]:
    return layout.parts(record.name, record.form) if record.form else {KEPT_PART: record.source}


def make_plan(source: Checkpoint, recipe: Recipe) -> Plan:
    layout, model = LAYOUTS[recipe.layout], Model(source.tensors, source.config)
    if KEY in source.shards[0].metadata:
        raise QConvertError(f"{source.path} is already quantized, by qconvert. Convert the original model instead.")
    if tool := quantized_by(model):
        raise QConvertError(f"{source.path} is already quantized ({tool}). Convert the original model instead.")
    choices, notes = choose(model, recipe)
    folding = Folding() if layout.holds_extras else plan_folds(model, choices, source.is_folder)

    records: list[Record] = []
    specs: dict[str, dict[str, Spec]] = {}
    owners: dict[str, str] = {}
    for index, header in enumerate(source.shards):
        for name, tensor in header.tensors.items():
            c = choices[name]
            spec, fold = Spec(name, tensor.dtype, tensor.shape), folding.folds.get(name)
            record = Record(spec, index, c.role, {}, c.form, c.kept, c.view, c.rounding, fold)
            specs[name] = stored_specs(record, layout)
            records.append(replace(record, parts={key: Part(part.name) for key, part in specs[name].items()}))
            for part in specs[name].values():
                if (owner := owners.setdefault(part.name, name)) != name:
                    culprit = name if c.form else owner
                    raise QConvertError(f"{owner} and {name} would both be stored as {part.name}. --skip {culprit}.")

    names = source.shard_names()
    blank_folds = {name: bytes(4 * length) for name, length in folding.lengths.items()}
    description = Description(layout.name, names, BLANK, records, blank_folds)
    shards, jobs, held = [], [], _by_shard(records)
    for index, header in enumerate(source.shards):
        file = Path(names[index]) if names else LONE_FILE
        stored = [spec for record in held[index] for spec in specs[record.name].values()]
        start, placed = lay_out(file, stored, description.metadata(held[index], header.metadata))
        shards.append(Shard(file, stored, header.metadata, len(start) + sum(spec.nbytes for spec in stored)))
        for record in held[index]:
            targets = {key: placed[part.name] for key, part in record.parts.items()}
            seed = int(checksum(f"{recipe.seed} {record.name}".encode()), 16) % 2**31
            jobs.append(Job(header.tensors[record.name], record, targets, choices[record.name], seed))

    written = {}
    if source.is_folder and source.config is not None:
        written[CONFIG] = json_bytes(source.config | {"quantization_config": layout.config(records)})
    elif not layout.holds_extras:
        notes.append(
            "Runtimes need a config.json: convert the model's folder, or copy the manifest's quantization_config."
        )
    if source.index:
        written[source.index] = index_bytes({shard.file: shard.specs for shard in shards})
    if old := source.old_weights:
        more = f" and {len(old) - 5} more" if old[5:] else ""
        notes.append(f"Not carried over, as other copies of the weights: {', '.join(old[:5])}{more}.")
    copied = [name for name in source.side_files if name not in written]
    return Plan(source, recipe, jobs, shards, description, folding, written, copied, [*notes, *folding.notes])


def _by_shard(records: Sequence[Record]) -> dict[int, list[Record]]:
    shards = defaultdict(list)
    for record in records:
        shards[record.shard].append(record)
    return shards
