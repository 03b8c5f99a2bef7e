"""Detecting input files that change while a command reads them, as when a trainer saves a model again."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from qconvert.checkpoint.folder import holds_tensors
from qconvert.containers.safetensors import FileStamp, Header, file_stamp
from qconvert.errors import QConvertError
from qconvert.formatting import short_list


@dataclass(frozen=True)
class InputFiles:
    """The files that an output is made from, each with its size and timestamps from when it was first read."""

    roots: tuple[Path, ...]
    """The checkpoints, as files or folders."""
    stamps: Mapping[Path, FileStamp | None]

    @classmethod
    def of(cls, roots: Iterable[Path], headers: Iterable[Header], others: Iterable[Path]) -> "InputFiles":
        """Of `others`, only tensor files and JSON files are watched. A log or a model card may change freely."""
        watched = (file for file in others if file.suffix == ".json" or holds_tensors(file.name))
        stamps = {file: file_stamp(file) for file in watched} | {header.file: header.stamp for header in headers}
        return cls(tuple(roots), stamps)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise when the block ends if a file has changed. That replaces any error that the change has caused."""
        try:
            yield
        except Exception:
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        if changed := [str(file) for file, stamp in self.stamps.items() if file_stamp(file) != stamp]:
            raise QConvertError(
                f"{short_list(changed, 3)} changed while qconvert was running, so no output was written. "
                "Wait until the checkpoint is completely saved, or work on a copy, and run the command again."
            ) from None
