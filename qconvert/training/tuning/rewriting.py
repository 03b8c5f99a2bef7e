"""Writing a converted checkpoint again, with new values for some of its tensors."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from qconvert.checkpoint import folder
from qconvert.checkpoint.entry import KEPT_PART, Part, Record
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, Description, conversion_id
from qconvert.checkpoint.source import Checkpoint
from qconvert.checkpoint.staging import LONE_FILE, Staging
from qconvert.containers.safetensors import Header, Placed, lay_out
from qconvert.errors import IntegrityError, QConvertError
from qconvert.fields import Json
from qconvert.layouts import LAYOUTS
from qconvert.planning.plan import Outcome
from qconvert.readers.checkpoint import Converted
from qconvert.readers.tensors import Reader
from qconvert.schemes.error_bounds import CALIBRATED, TUNED_CEILING, Error, ceiling
from qconvert.training.tuning.student import Snapshot
from qconvert.weights.measure import decoded_matrix, measure, nearly_equal
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.views import to_matrix

Change = tuple[dict[str, Tensor], Error | None]
"""New parts, and the error that they have."""


def side_files(converted: Converted) -> list[str]:
    """Those that were added after the conversion too."""
    if not converted.path.is_dir():
        return []
    listed = converted.manifest["side_files"] if converted.manifest else ()
    weights = [*converted.shard_names, *converted.own_files[:1]]
    found = (name for name in folder.side_files(converted.path, weights)[0] if name not in weights)
    configs = (name for name in converted.own_files[1:] if (converted.path / name).is_file())
    return list(dict.fromkeys([*listed, *found, *configs]))


def sound_changes(reader: Reader, source: Checkpoint, snapshot: Snapshot) -> dict[str, Change]:
    """Leaves out what `verify` would fail, or the layout cannot hold. Such a tensor stays as it was."""
    converted, device = reader.converted, reader.device
    changes: dict[str, Change] = {}
    for name, trained in snapshot.items():
        record, (original, _) = converted.records[name], device.load(source.tensors[name])
        with device.computing(name) as kernels:
            fold = reader.fold(record)
            if not isinstance(trained, QuantizedWeight):
                expected = (fold.apply(original) if fold else original).to(trained.dtype)
                if nearly_equal(trained, expected, TUNED_CEILING):
                    changes[name] = {KEPT_PART: trained}, None
                continue
            decoded = decoded_matrix(trained, fold, kernels)
            found = measure(to_matrix(original, record.view), decoded, trained, fold, CALIBRATED, kernels)
            limit = min(found.bound, ceiling(trained.scheme, CALIBRATED))
            if found.ruined_row is None and found.error.relative <= limit:
                with suppress(QConvertError):
                    changes[name] = LAYOUTS[converted.layout.name].write_corrected(trained, kernels), found.error
    return changes


def rewrite(
    reader: Reader, changes: Mapping[str, Change], errors: Mapping[str, Error | None], about: Json, staging: Staging
) -> list[Outcome]:
    """`errors` are those of the tensors as they were, and `about` says how the others were tuned."""
    converted = reader.converted
    old = [Description.from_header(header) for header in converted.headers]
    records = [_marked(record) if name in changes else record for name, record in converted.records.items()]
    description = replace(old[0], records=records, folds=converted.vectors)
    targets = {name: place for _, _, places in _files(converted, description) for name, place in places.items()}

    outcomes = []
    for record in records:
        (parts, error), stored = changes.get(record.name, ({}, errors[record.name])), {}
        for key, part in converted.parts[record.name].items():
            target = targets[part.name]
            if key in parts:
                with staging.writing(target.file, target.offset) as sink:
                    checksum = reader.device.store(parts[key], sink)
            elif problem := converted.checksum_problem(record, key, checksum := staging.copy(part, target)):
                raise IntegrityError(problem.message)
            stored[key] = Part(part.name, checksum)
        outcomes.append(Outcome(replace(record, parts={key: stored[key] for key in record.parts}), error))

    records = [outcome.record for outcome in outcomes]
    description = replace(description, id=conversion_id(records), records=records)
    for file, header, _ in _files(converted, description):
        staging.write(file, header)
    earlier = converted.manifest or {}
    tunings = earlier.get("tuning")
    facts = {
        "recipe": earlier.get("recipe", {}),
        **({"calibration": earlier["calibration"]} if "calibration" in earlier else {}),
        "tuning": [*(tunings if isinstance(tunings, list) else ()), about],
        "quantization_config": LAYOUTS[description.layout].config(records),
    }
    copied = {name: staging.copy_file(converted.path / name, Path(name)) for name in side_files(converted)}
    measurements = {outcome.record.name: outcome.measurements() for outcome in outcomes}
    staging.write(Path(FOLDER_MANIFEST), description.manifest(facts, copied, measurements))
    return outcomes


def _marked(record: Record) -> Record:
    return replace(record, tuned=True, rounding=CALIBRATED if record.form else record.rounding)


def _files(converted: Converted, description: Description) -> Iterator[tuple[Path, bytes, dict[str, Placed]]]:
    """Each weights file, with its opening bytes and the places of its tensors."""

    def laid_out(name: str, header: Header, metadata: Mapping[str, str]) -> tuple[Path, bytes, dict[str, Placed]]:
        return Path(name), *lay_out(Path(name), header.tensors.values(), metadata)

    names = description.shards or [str(LONE_FILE)]
    for index, (name, header) in enumerate(zip(names, converted.headers, strict=True)):
        held = [record for record in description.records if record.shard == index]
        yield laid_out(name, header, description.metadata(held, header.metadata))
    if converted.adapter:
        yield laid_out(description.adapter, converted.adapter, description.adapter_metadata())
