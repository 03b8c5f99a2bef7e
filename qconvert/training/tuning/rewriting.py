"""Writes a copy of a quantized checkpoint with new values for some of its tensors."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from qconvert.checkpoint import folder
from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry, Part
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, Manifest, conversion_id
from qconvert.checkpoint.source import Checkpoint
from qconvert.checkpoint.staging import SINGLE_FILE, Staging
from qconvert.containers.safetensors import Header, TensorLocation, build_header
from qconvert.errors import IntegrityError, QConvertError
from qconvert.fields import Json
from qconvert.formatting import plural
from qconvert.planning.jobs import TensorResult
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.readers.tensors import TensorReader
from qconvert.reports.card import with_paragraph
from qconvert.schemes.error_bounds import CALIBRATED, MAX_TUNED_ERROR, ErrorMetrics
from qconvert.targets import TARGETS
from qconvert.training.tuning.student import Snapshot
from qconvert.weights.measure import decoded_matrix, measure, nearly_equal
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.views import to_matrix

_FileLayout = tuple[Path, bytes, dict[str, TensorLocation]]
Change = tuple[dict[str, Tensor], ErrorMetrics | None]
"""A tensor's new stored parts, and its error against the original."""


def side_files(converted: QuantizedCheckpoint) -> list[str]:
    """The checkpoint's files other than weights, including any that were added after quantization."""
    if not converted.path.is_dir():
        return []
    recorded = converted.manifest_json["side_files"] if converted.manifest_json else ()
    listed = (name for name in recorded if name != folder.CARD)  # the user may have deleted it
    weights = [*converted.shard_names, *converted.own_files[:1]]
    found = (name for name in folder.side_files(converted.path, weights)[0] if name not in weights)
    configs = (name for name in converted.own_files[1:] if (converted.path / name).is_file())
    return list(dict.fromkeys([*listed, *found, *configs]))


def acceptable_changes(reader: TensorReader, source: Checkpoint, snapshot: Snapshot) -> dict[str, Change]:
    """Encode the trained tensors, omitting any that would fail `verify` or that the layout cannot store."""
    converted, device = reader.converted, reader.device
    target = TARGETS[converted.layout.name]
    changes: dict[str, Change] = {}
    for name, trained in snapshot.items():
        entry, (original, _) = converted.entries[name], device.load(source.tensors[name])
        with device.computing(name) as kernels:
            fold = reader.fold(entry)
            if not isinstance(trained, QuantizedWeight):
                expected = (fold.apply(original) if fold else original).to(trained.dtype)
                if nearly_equal(trained, expected, MAX_TUNED_ERROR):
                    changes[name] = {KEPT_PART: trained}, None
                continue
            decoded = decoded_matrix(trained, fold, kernels)
            found = measure(to_matrix(original, entry.view), decoded, trained, fold, CALIBRATED, kernels)
            if found.acceptable:
                with suppress(QConvertError):
                    changes[name] = target.codec_for(entry).write_with_low_rank(trained, kernels), found.error
    return changes


def rewrite(
    reader: TensorReader,
    changes: Mapping[str, Change],
    errors: Mapping[str, ErrorMetrics | None],
    about: Json,
    staging: Staging,
) -> list[TensorResult]:
    """`errors` holds each tensor's error before tuning, and `about` the tuning settings for the manifest."""
    converted = reader.converted
    old = [Manifest.from_header(header) for header in converted.headers]
    entries = [_mark_tuned(entry) if name in changes else entry for name, entry in converted.entries.items()]
    manifest = replace(old[0], entries=entries, folds=converted.vectors)
    targets = {
        name: location for _, _, locations in _files(converted, manifest) for name, location in locations.items()
    }

    results = []
    for entry in entries:
        (parts, error), stored = changes.get(entry.name, ({}, errors[entry.name])), {}
        for key, part in converted.parts[entry.name].items():
            target = targets[part.name]
            if key in parts:
                with staging.writing(target.file, target.offset) as sink:
                    checksum = reader.device.store(parts[key], sink)
            elif problem := converted.checksum_problem(entry, key, checksum := staging.copy(part, target)):
                raise IntegrityError(problem.message)
            stored[key] = Part(part.name, checksum)
        results.append(TensorResult(replace(entry, parts={key: stored[key] for key in entry.parts}), error))

    entries = [result.entry for result in results]
    manifest = replace(manifest, id=conversion_id(entries), entries=entries)
    for file, header, _ in _files(converted, manifest):
        staging.write(file, header)
    earlier = converted.manifest_json or {}
    tunings = earlier.get("tuning")
    fields = {
        "recipe": earlier.get("recipe", {}),
        **({"calibration": earlier["calibration"]} if "calibration" in earlier else {}),
        "tuning": [*(tunings if isinstance(tunings, list) else ()), about],
        "quantization_config": TARGETS[manifest.layout].config(entries),
    }
    sentence = f"It was then distilled from the original for {plural(about['steps_kept'], 'step')}, with qconvert tune."
    card = with_paragraph(converted.path / folder.CARD, "Tuning", sentence, obsolete=("Weights", "Outputs"))
    copied = {
        name: staging.write(Path(name), card)
        if card and name == folder.CARD
        else staging.copy_file(converted.path / name, Path(name))
        for name in side_files(converted)
    }
    pieces = manifest.file_pieces(fields, copied, map(TensorResult.measurements, results))
    staging.write_pieces(Path(FOLDER_MANIFEST), pieces)
    return results


def _mark_tuned(entry: ManifestEntry) -> ManifestEntry:
    return replace(entry, tuned=True, rounding=CALIBRATED if entry.qspec else entry.rounding)


def _files(converted: QuantizedCheckpoint, manifest: Manifest) -> Iterator[_FileLayout]:
    """Each weights file, with its header bytes and the locations of its tensors."""

    def laid_out(name: str, header: Header, metadata: Mapping[str, str]) -> _FileLayout:
        return Path(name), *build_header(Path(name), header.tensors.values(), metadata)

    names = manifest.shards or [str(SINGLE_FILE)]
    for index, (name, header) in enumerate(zip(names, converted.headers, strict=True)):
        held = [entry for entry in manifest.entries if entry.shard == index]
        yield laid_out(name, header, manifest.metadata(held, header.metadata))
    if converted.adapter:
        yield laid_out(manifest.adapter, converted.adapter, manifest.adapter_metadata())
