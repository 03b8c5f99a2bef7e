"""Everything that depends on the operating system: locks, flushing, preallocation and free memory."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_libc = ctypes.CDLL(None)
_FALLOC_FL_KEEP_SIZE = 1


@contextmanager
def try_lock(file: Path, if_unsupported: bool = True) -> Iterator[bool]:
    """Hold a lock file, and yield whether that succeeded. It does not wait, and a killed process loses its locks.

    Some network file systems have no locks. There it yields `if_unsupported`.
    """
    import filelock

    lock = filelock.FileLock(file, blocking=False, thread_local=False)
    try:
        lock.acquire()
        acquired = True
    except OSError as error:
        acquired = if_unsupported and not isinstance(error, filelock.Timeout)
    try:
        yield acquired
    finally:
        if acquired:
            file.unlink(missing_ok=True)
        lock.release()


def fsync(path: Path) -> None:
    """Flush a file or a folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data` at a byte offset. Threads may write to different offsets of one file at once."""
    while data:
        count = os.pwrite(descriptor, data, offset)
        offset, data = offset + count, data[count:]


def preallocate(descriptor: int, size: int) -> None:
    """Reserve disk blocks for a file, which makes writing and flushing it faster.

    This is Linux's `fallocate`. `os.posix_fallocate` would write the whole file where the file system lacks it.
    """
    with suppress(AttributeError):
        _libc.fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))


def disk_usage(file: Path) -> int:
    """The bytes that a file takes on disk, which differ from its size if it is sparse or preallocated."""
    return file.stat().st_blocks * 512


def trim_heap() -> None:
    """Return freed memory to the system. glibc keeps large freed blocks that lie between small live ones."""
    with suppress(AttributeError):
        _libc.malloc_trim(0)


def total_ram() -> int:
    import psutil

    return int(psutil.virtual_memory().total)
