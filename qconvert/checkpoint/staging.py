"""Writing the files of an output in its staging folder. `publishing` gives them their final name."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from qconvert import _os
from qconvert.checkpoint.journal import Journal
from qconvert.containers.files import Sink, checksum, joining_small_writes, stream, whole_file
from qconvert.containers.safetensors import TensorLocation

SINGLE_FILE = Path("weights.safetensors")
"""The name under which a single-file output is planned and staged."""


class Flusher:
    """Calls fsync on written files in a background thread, so that little is left to flush when the run ends."""

    def __init__(self) -> None:
        self._dirty: dict[Path, None] = {}
        self._changed = threading.Condition()
        self._closing = False
        self._failure: OSError | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def touch(self, file: Path) -> None:
        with self._changed:
            self._dirty[file] = None
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._dirty or self._closing)
                if not self._dirty:
                    return
                del self._dirty[file := next(iter(self._dirty))]
            try:
                _os.fsync(file)
            except OSError as error:  # the kernel reports a failed write only once
                self._failure = error

    def finish(self, flush: bool) -> None:
        with self._changed:
            self._closing = True
            if not flush:
                self._dirty.clear()
            self._changed.notify()
        self._thread.join()
        if flush and self._failure:
            raise self._failure


class StagedFiles:
    """The files of an unfinished output. Its methods may be called from several threads."""

    def __init__(self, folder: Path, written: Callable[[Path], None] | None = None) -> None:
        self._folder, self._written = folder, written

    def __reduce__(self) -> tuple[object, ...]:
        """Pickled without the flush callback: another process flushes its own writes."""
        return StagedFiles, (self._folder,)

    def _open(self, file: Path) -> int:
        try:
            return _os.open_for_writing(file)
        except FileNotFoundError:
            file.parent.mkdir(parents=True, exist_ok=True)
            return _os.open_for_writing(file)

    @contextmanager
    def writing(self, name: Path, offset: int = 0) -> Iterator[Sink]:
        """What is written must not overlap, and may not reach the file before the block ends."""
        descriptor = self._open(file := self._folder / name)

        def write(position: int, data: memoryview) -> None:
            _os.write_at(descriptor, data, offset + position)
            if self._written:
                self._written(file)

        try:
            with joining_small_writes(write) as sink:
                yield sink
        finally:
            os.close(descriptor)

    def write(self, name: Path, data: bytes) -> str:
        self.write_pieces(name, [data])
        return checksum(data)

    def write_pieces(self, name: Path, pieces: Iterable[bytes]) -> None:
        position = 0
        with self.writing(name) as sink:
            for piece in pieces:
                sink(position, memoryview(piece))
                position += len(piece)

    def copy(self, source: TensorLocation, target: TensorLocation) -> str:
        with self.writing(target.file, target.offset) as sink:
            return stream(source, sink)

    def copy_file(self, source: Path, name: Path) -> str:
        with self.writing(name) as sink:
            return stream(whole_file(source), sink)

    def path(self, name: Path) -> Path:
        """The path of an output file while it is staged."""
        return self._folder / name

    def location(self, target: TensorLocation) -> TensorLocation:
        """Where to read a tensor that has been written."""
        return replace(target, file=self._folder / target.file)

    def rewrite(self, target: TensorLocation) -> str | None:
        """The checksum of a tensor that an earlier run staged, if it is there.

        Its bytes are written again, since after a failed flush the kernel keeps pages that never reach the disk.
        """
        staged = self.location(target)
        if not staged.file.is_file() or staged.file.stat().st_size < staged.offset + staged.nbytes:
            return None
        return self.copy(staged, target)


class Staging(StagedFiles):
    """The staged files together with their journal, for the process that will publish them."""

    def __init__(self, folder: Path, flusher: Flusher, journal: Journal) -> None:
        super().__init__(folder, flusher.touch)
        self.journal = journal
        self.resumable = False
        """Whether the journal has work that a later run could resume from."""
        self.complete = False
        """Whether the output is finished, and only a file at the destination prevented publishing it."""

    def reserve(self, name: Path, size: int) -> None:
        descriptor = self._open(self.path(name))
        _os.preallocate(descriptor, size)
        os.close(descriptor)

    def keep_only(self, names: Collection[Path]) -> None:
        for file in list(self._folder.rglob("*")):
            if file.is_file() and file.relative_to(self._folder) not in names:
                file.unlink()
