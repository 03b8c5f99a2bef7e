"""Back to ordinary tensors: in memory (`load_state_dict`), or as a checkpoint (`dequantize`)."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.checkpoint.destination import Destination
from qconvert.checkpoint.files import json_bytes
from qconvert.checkpoint.folder import index_bytes
from qconvert.checkpoint.header import FLOAT_DTYPES, Placed, Spec, lay_out
from qconvert.checkpoint.manifest import DEQUANTIZED_KEY, foreign_metadata
from qconvert.checkpoint.record import KEPT_PART, Record
from qconvert.checkpoint.source import CONFIG, Checkpoint, PathLike, open_checkpoint
from qconvert.checkpoint.staging import LONE_FILE, staged
from qconvert.converted import open_converted
from qconvert.engine.crew import Crew, Progress
from qconvert.engine.startup import start_device
from qconvert.errors import IntegrityError, QConvertError, explained_os_errors
from qconvert.reports.report import Report, TensorReport

if TYPE_CHECKING:
    import torch

DTYPE_NAMES = dict(zip(("float64", "float32", "float16", "bfloat16"), FLOAT_DTYPES, strict=True))


def _decoded_bytes(record: Record) -> int:
    return record.source.nbytes


def load_state_dict(
    path: PathLike, *, dtype: torch.dtype | None = None, device: str | torch.device = "cpu"
) -> dict[str, torch.Tensor]:
    """Decode a converted checkpoint into ordinary tensors, under the source's names and shapes.

    Floats come back in the source's dtype, or in `dtype`. Raises IntegrityError if a checksum fails or
    a tensor is missing.
    """
    if dtype is not None and (isinstance(dtype, str) or str(dtype).removeprefix("torch.") not in DTYPE_NAMES):
        raise QConvertError(f"dtype must be None or one of torch.{', torch.'.join(DTYPE_NAMES)}, not {dtype!r}.")
    with explained_os_errors():
        converted = open_converted(path)
        converted.require_sound()
        opened = start_device(device)
        from qconvert.engine.reader import Reader

        reader, records = Reader(converted, opened), converted.records
        with Crew(0, None) as crew:
            tensors = crew.start(lambda r: reader.tensor(r, dtype), records.values(), _decoded_bytes, opened.threads)()
        opened.wait()
        return dict(zip(records, tensors, strict=True))


def dequantize(
    src: PathLike,
    output: PathLike,
    *,
    dtype: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write a converted checkpoint out as an ordinary one, with the source's shards, names and shapes."""
    if dtype is not None and dtype not in DTYPE_NAMES:
        raise QConvertError(f"There is no dtype '{dtype}'. Choose from: {', '.join(DTYPE_NAMES)}.")
    with explained_os_errors():
        converted = open_converted(src)
        converted.require_sound()
        source = open_checkpoint(converted.path)
        destination = Destination.choose(output, f"{source.name}.dequantized", source.is_folder)
        files = [Path(name) for name in source.shard_names()] if source.is_folder else [LONE_FILE]

        specs: dict[Path, list[Spec]] = {file: [] for file in files}
        for record in converted.records.values():
            cast = DTYPE_NAMES[dtype] if dtype and record.source.dtype in FLOAT_DTYPES else record.source.dtype
            specs[files[record.shard]].append(replace(record.source, dtype=cast))
        written = _side_files(source, specs, dtype)
        targets: dict[str, Placed] = {}
        for file, header in zip(files, converted.headers, strict=True):
            written[file], placed = lay_out(
                file, specs[file], foreign_metadata(header.metadata) | {DEQUANTIZED_KEY: "1"}
            )
            targets |= placed
        copied = [name for name in source.side_files if Path(name) not in written]

        def check() -> None:
            destination.check([source.path], [*map(str, written), *copied], overwrite)

        check()
        destination.check_space(sum(target.nbytes for target in targets.values()))
        with (
            staged(destination) as staging,
            Crew(sum(map(_decoded_bytes, converted.records.values())), progress) as crew,
        ):
            check()
            opened = start_device(device)
            from qconvert.engine.reader import Reader
            from qconvert.weight import TORCH_DTYPES

            reader = Reader(converted, opened)

            def write(record: Record) -> None:
                target = targets[record.name]
                if record.copied and target.dtype == record.source.dtype:
                    checksum = staging.copy(converted.parts[record.name][KEPT_PART], target)
                    if problem := converted.checksum_problem(record, KEPT_PART, checksum):
                        raise IntegrityError(problem.message)
                else:
                    with staging.writing(target.file, target.offset) as sink:
                        opened.store(reader.tensor(record, TORCH_DTYPES[target.dtype]), sink)

            crew.start(write, converted.records.values(), _decoded_bytes, opened.threads)()
            for file, data in written.items():
                staging.write(file, data)
            for name in copied:
                staging.copy_file(source.path / name, Path(name))

    tensors = [TensorReport(targets[name], r.role, targets[name].nbytes) for name, r in converted.records.items()]
    return Report(path=destination.path, layout=None, tensors=tensors)


def _side_files(source: Checkpoint, specs: dict[Path, list[Spec]], dtype: str | None) -> dict[Path, bytes]:
    written = {Path(source.index): index_bytes(specs)} if source.index else {}
    if source.is_folder and source.config is not None:
        config = {key: value for key, value in source.config.items() if key != "quantization_config"}
        config |= {key: dtype for key in ("dtype", "torch_dtype") if dtype and key in config}
        written[Path(CONFIG)] = json_bytes(config)
    return written
