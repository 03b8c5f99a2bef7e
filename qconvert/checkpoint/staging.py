"""Building an output under a hidden name, and publishing it by rename once it is whole and on disk."""

import ctypes
import fcntl
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.destination import Destination
from qconvert.checkpoint.files import Sink, checksum, stream, whole_file
from qconvert.checkpoint.header import Placed
from qconvert.checkpoint.journal import Journal
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, manifest_beside
from qconvert.errors import OutOfMemory, QConvertError, explained_os_errors

LONE_FILE = Path("weights.safetensors")
"""The name under which a lone file is planned and staged."""
_NEW, _OLD, _OLD_MANIFEST, _JOURNAL = "new", "old", "old-manifest", "journal"

_allocate = getattr(ctypes.CDLL(None), "fallocate", None)
"""Linux's own call. Where a file system lacks it, `os.posix_fallocate` would write the whole file instead."""
_KEEP_SIZE = 1


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Flusher:
    """Pushes written files to the disk while the run goes on, so that little is left to flush at its end."""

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
                sync(file)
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
    """The files of an output in the making. Its methods may be called from several threads."""

    def __init__(self, folder: Path, written: Callable[[Path], None] | None = None) -> None:
        self._folder, self._written = folder, written

    def __reduce__(self) -> tuple[object, ...]:
        """Another process gets the files alone, and flushes them itself."""
        return StagedFiles, (self._folder,)

    def _open(self, file: Path) -> int:
        try:
            return os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
        except FileNotFoundError:
            file.parent.mkdir(parents=True, exist_ok=True)
            return os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)

    @contextmanager
    def writing(self, name: Path, offset: int = 0) -> Iterator[Sink]:
        descriptor = self._open(file := self._folder / name)

        def write(position: int, data: memoryview) -> None:
            while data:
                count = os.pwrite(descriptor, data, offset + position)
                position, data = position + count, data[count:]
                if self._written:
                    self._written(file)

        try:
            yield write
        finally:
            os.close(descriptor)

    def write(self, name: Path, data: bytes) -> str:
        with self.writing(name) as sink:
            sink(0, memoryview(data))
        return checksum(data)

    def copy(self, source: Placed, target: Placed) -> str:
        with self.writing(target.file, target.offset) as sink:
            return stream(source, sink)

    def copy_file(self, source: Path, name: Path) -> str:
        with self.writing(name) as sink:
            return stream(whole_file(source), sink)

    def path(self, name: Path) -> Path:
        """Where a part of the output lies meanwhile."""
        return self._folder / name

    def placed(self, target: Placed) -> Placed:
        """Where to read a tensor that has been written."""
        return replace(target, file=self._folder / target.file)

    def rewrite(self, target: Placed) -> str | None:
        """The checksum of a tensor that an earlier run staged, if it is there.

        Its bytes are written again, since after a failed flush the kernel keeps pages that never reach the disk.
        """
        staged = self.placed(target)
        if not staged.file.is_file() or staged.file.stat().st_size < staged.offset + staged.nbytes:
            return None
        return self.copy(staged, target)


class Staging(StagedFiles):
    """Those files, as the run that owns them has them."""

    def __init__(self, folder: Path, flusher: _Flusher, journal: Journal) -> None:
        super().__init__(folder, flusher.touch)
        self.journal = journal
        self.worth_keeping = False
        """Whether the journal has work that a later run could take up."""

    def reserve(self, name: Path, size: int) -> None:
        """Set a file's blocks aside where that can be done, which makes writing and flushing it faster."""
        if _allocate:
            descriptor = self._open(self.path(name))
            _allocate(descriptor, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))
            os.close(descriptor)

    def keep_only(self, names: Collection[Path]) -> None:
        for file in list(self._folder.rglob("*")):
            if file.is_file() and file.relative_to(self._folder) not in names:
                file.unlink()


@contextmanager
def staged(destination: Destination, resume: bool = False) -> Iterator[Staging]:
    """Stage an output, and publish it if the block ends well. With `resume`, go on from what a stopped run staged.

    A lone file is staged as LONE_FILE, and its manifest, if it has one, as FOLDER_MANIFEST.
    """
    target, work = destination.target, destination.work
    created = [folder for folder in target.parents if not folder.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(work, target), _staging(work, target, resume) as (staging, flusher):
            yield staging
            flusher.finish(flush=True)
            if destination.is_folder:
                _publish_folder(work / _NEW, work / _OLD, target)
            else:
                _publish_file(work / _NEW, work / _OLD_MANIFEST, target)
            staging.worth_keeping = False
            sync(target.parent)
    except BaseException:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()
        raise


@contextmanager
def _staging(work: Path, target: Path, resume: bool) -> Iterator[tuple[Staging, _Flusher]]:
    """Leaves nothing behind, unless there is work to resume. Bad input leaves none: mending it changes the run."""
    _put_back(work, target)
    if not resume:
        _clear(work)
    flusher, staging, resumed, keep = _Flusher(), None, (work / _JOURNAL).exists(), False
    try:
        with explained_os_errors(), closing(Journal(work / _JOURNAL)) as journal:
            (work / _NEW).mkdir(exist_ok=True)
            yield (staging := Staging(work / _NEW, flusher, journal)), flusher
    except BaseException as error:
        passing = isinstance(error, OutOfMemory) or isinstance(error.__cause__, OSError)
        bad_input = isinstance(error, QConvertError) and not passing
        if keep := resumed or (staging is not None and staging.worth_keeping and not bad_input):
            advice = "" if bad_input else ": run the same command with --resume, or delete that folder"
            error.add_note(f"The work so far is kept in {work}{advice}.")
        raise
    finally:
        flusher.finish(flush=False)
        _put_back(work, target)
        if not keep:
            _clear(work)
            with suppress(OSError):  # someone else has put a file there
                work.rmdir()


@contextmanager
def _locked(work: Path, target: Path) -> Iterator[None]:
    """Hold the work folder. The lock dies with its process, so a killed run blocks no later one."""
    work.mkdir(exist_ok=True)
    descriptor = os.open(work, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = not os.path.samestat(os.fstat(descriptor), work.stat())
        except (BlockingIOError, FileNotFoundError):
            taken = True
        except OSError:  # some network file systems have no locks
            taken = False
        if taken:
            raise QConvertError(f"Another run is writing {target}. Wait for it, or choose another output with -o.")
        yield
    finally:
        os.close(descriptor)


def _put_back(work: Path, target: Path) -> None:
    """An earlier output that was stopped between two renames gets its name back. One that was replaced goes."""
    if (old := work / _OLD).exists():
        if target.exists():
            shutil.rmtree(old)
        else:
            old.rename(target)
    if (old := work / _OLD_MANIFEST).exists():
        # A lone file gets the manifest of whichever weights bear its name.
        own = old if (work / _NEW / LONE_FILE).exists() else work / _NEW / FOLDER_MANIFEST
        if own.exists() and target.exists() and not manifest_beside(target).exists():
            own.replace(manifest_beside(target))
        old.unlink(missing_ok=True)


def _clear(work: Path) -> None:
    (work / _JOURNAL).unlink(missing_ok=True)
    if (work / _NEW).exists():
        shutil.rmtree(work / _NEW)


def _publish_folder(new: Path, old: Path, target: Path) -> None:
    for folder in (new, *(path for path in new.rglob("*") if path.is_dir())):
        sync(folder)
    if target.exists():
        target.rename(old)
    new.rename(target)


def _publish_file(new: Path, old_manifest: Path, target: Path) -> None:
    # Weights stand without a manifest, but not beside the wrong one: hence this order.
    with suppress(FileNotFoundError):
        manifest_beside(target).replace(old_manifest)
    (new / LONE_FILE).replace(target)
    if (new / FOLDER_MANIFEST).exists():
        (new / FOLDER_MANIFEST).replace(manifest_beside(target))
