"""`dequantize`: write an unquantized checkpoint with the original shards, tensor names and shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from qconvert.checkpoint import folder
from qconvert.checkpoint.destination import Destination
from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry
from qconvert.checkpoint.manifest import DEQUANTIZED_KEY, copied_metadata
from qconvert.checkpoint.pipeline import is_pipeline
from qconvert.checkpoint.publishing import Output
from qconvert.checkpoint.source import CONFIG, PathLike, locate, read_config
from qconvert.checkpoint.staging import SINGLE_FILE, Staging
from qconvert.commands.hub_notes import with_hub_notes
from qconvert.commands.pipelines.reading import dequantize_pipeline
from qconvert.containers.dtypes import DTYPE_NAMES, FLOAT_DTYPES
from qconvert.containers.files import json_bytes
from qconvert.containers.safetensors import TensorLocation, TensorSpec, build_header
from qconvert.errors import IntegrityError, QConvertError, explained_os_errors
from qconvert.execution.scheduler import Progress, Scheduler
from qconvert.execution.startup import start_device
from qconvert.models.gguf import plain_name
from qconvert.readers.checkpoint import from_gguf_contents, open_quantized
from qconvert.readers.detection import unquantized
from qconvert.readers.gguf import read_contents, transformers_files
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.readers.source import checked_gguf_contents
from qconvert.reports.card import dequantized_card
from qconvert.reports.report import Report, TensorReport

_WEIGHTS = "model.safetensors"


@with_hub_notes
def dequantize(
    src: PathLike,
    output: PathLike,
    *,
    dtype: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    dtype = None if dtype is None else str(dtype).lower()
    if dtype is not None and dtype not in DTYPE_NAMES:
        raise QConvertError(f"There is no dtype '{dtype}'. Choose from: {', '.join(DTYPE_NAMES)}.")
    with explained_os_errors():
        if is_pipeline(src := locate(src)):
            dequantize_component = partial(dequantize, dtype=dtype, device=device, progress=progress)
            return dequantize_pipeline(src, output, overwrite, dequantize_component)
        checkpoint = open_quantized(src)
        checkpoint.require_intact()
        names, written, notes = {name: name for name in checkpoint.model_entries}, dict[Path, bytes](), list[str]()
        notes += [problem.message for problem in checkpoint.side_file_problems()]
        if checkpoint.gguf:
            checkpoint, names, side_files, more_notes = _as_transformers_model(checkpoint)
            written, notes = {Path(name): data for name, data in side_files.items()}, notes + more_notes
        is_folder = checkpoint.path.is_dir()
        name = checkpoint.path.resolve().name if is_folder else checkpoint.path.stem
        destination = Destination.choose(output, f"{name}.dequantized", is_folder or bool(written))
        files = list(map(Path, checkpoint.shard_names)) or [Path(_WEIGHTS) if written else SINGLE_FILE]

        specs: dict[Path, list[TensorSpec]] = {file: [] for file in files}
        for entry in checkpoint.model_entries.values():
            cast = DTYPE_NAMES[dtype] if dtype and entry.source.dtype in FLOAT_DTYPES else entry.source.dtype
            specs[files[entry.shard]].append(replace(entry.source, name=names[entry.name], dtype=cast))
        written |= _rewritten_files(checkpoint, specs, dtype) if is_folder else {}
        targets: dict[str, TensorLocation] = {}
        headers = checkpoint.third_party.shards if checkpoint.third_party else checkpoint.headers
        for file, header in zip(files, headers, strict=not checkpoint.gguf):  # a split GGUF becomes one file
            metadata = copied_metadata(header.metadata) | {DEQUANTIZED_KEY: "1"}
            written[file], locations = build_header(file, specs[file], metadata)
            targets |= locations
        targets = {name: targets[new_name] for name, new_name in names.items()}
        dropped = [*map(str, written), *checkpoint.own_files]
        dropped += [header.file.relative_to(checkpoint.path).as_posix() for header in checkpoint.headers if is_folder]
        copied = folder.side_files(checkpoint.path, dropped)[0] if is_folder else []

        inputs, nbytes = checkpoint.input_files(copied), sum(target.nbytes for target in targets.values())
        with Output(destination, inputs, [*map(str, written), *copied], nbytes, overwrite).staged() as staging:
            _write_tensors(checkpoint, targets, staging, device, progress)
            for file, data in written.items():
                staging.write(file, data)
            for name in copied:
                staging.copy_file(checkpoint.path / name, Path(name))

    tensors = [
        TensorReport(targets[name], r.role, targets[name].nbytes) for name, r in checkpoint.model_entries.items()
    ]
    return Report(path=destination.path, layout=None, tensors=tensors, notes=notes)


def _as_transformers_model(
    checkpoint: QuantizedCheckpoint,
) -> tuple[QuantizedCheckpoint, dict[str, str], dict[str, bytes], list[str]]:
    """A GGUF file's tensors, the name that its config implies for each, its config and tokenizer files, and notes."""
    assert checkpoint.gguf is not None
    contents = read_contents(checkpoint.gguf)
    files, notes = transformers_files(contents.checkpoint)
    expected = {(plain_name(name), tensor.shape): name for name, tensor in contents.checkpoint.tensors.items()}
    found = {name: (plain_name(name), entry.source.shape) for name, entry in checkpoint.entries.items()}
    if files and set(found.values()) != expected.keys():  # the source had its experts fused, and the config does not
        checkpoint = from_gguf_contents(checked_gguf_contents(checkpoint))
        found.clear()
    names = {name: expected[found[name]] if files and found else name for name in checkpoint.entries}
    return checkpoint, names, files, [*contents.notes, *notes]


def _rewritten_files(
    checkpoint: QuantizedCheckpoint, specs: Mapping[Path, Sequence[TensorSpec]], dtype: str | None
) -> dict[Path, bytes]:
    """The contents of a folder's index, model card and config for the dequantized weights."""
    written = {}
    names = checkpoint.manifest_json["side_files"] if checkpoint.manifest_json else folder.list_files(checkpoint.path)
    indexes = [name for name in names if folder.is_index(name) and "/" not in name]
    if checkpoint.third_party:
        indexes = [checkpoint.third_party.index] if checkpoint.third_party.index else []
    if indexes or len(specs) > 1:
        written[Path(indexes[0] if indexes else folder.STANDARD_WEIGHT_FILES[0])] = folder.index_bytes(specs)
    if card := dequantized_card(checkpoint.path / folder.CARD):
        written[Path(folder.CARD)] = card
    if (config := read_config(checkpoint.path)) is not None:
        config = unquantized(config)
        written[Path(CONFIG)] = json_bytes(
            config | {key: dtype for key in ("dtype", "torch_dtype") if dtype and key in config}
        )
    return written


def _write_tensors(
    checkpoint: QuantizedCheckpoint,
    targets: Mapping[str, TensorLocation],
    staging: Staging,
    device: str,
    progress: Progress | None,
) -> None:
    opened = start_device(device)
    from qconvert.readers.tensors import TensorReader
    from qconvert.weights.quantized import TORCH_DTYPES

    reader = TensorReader(checkpoint, opened)

    def write(entry: ManifestEntry) -> None:
        target = targets[entry.name]
        if entry.copied and target.dtype == entry.source.dtype:
            checksum = staging.copy(checkpoint.parts[entry.name][KEPT_PART], target)
            if problem := checkpoint.checksum_problem(entry, KEPT_PART, checksum):
                raise IntegrityError(problem.message)
        else:
            with staging.writing(target.file, target.offset) as sink:
                opened.store(reader.tensor(entry, TORCH_DTYPES[target.dtype]), sink)

    with Scheduler(sum(target.nbytes for target in targets.values()), progress) as scheduler:
        scheduler.start(
            write, checkpoint.model_entries.values(), lambda entry: targets[entry.name].nbytes, opened.threads
        )()
