"""Everything that depends on the operating system.

Each function uses Linux's own call where there is one, and otherwise does what macOS or Windows allows. Windows differs
most: a file that is open cannot be renamed or deleted, and a rename does not replace a folder.
"""

import ctypes
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

WINDOWS = sys.platform == "win32"

CUDA_DRIVER = "nvcuda.dll" if WINDOWS else "libcuda.so.1"
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGBREAK") if hasattr(signal, name)]
"""The signals other than Ctrl-C that ask a program to stop."""
MAX_WAIT_SECONDS = 0.5 if WINDOWS else None
"""The timeout for a long wait on the main thread. On Windows, Ctrl-C takes effect only when a wait ends."""
FILE_MANAGER_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")
"""Finder and Explorer add these to folders that they show."""

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_FALLOC_FL_KEEP_SIZE = 1
_BINARY = getattr(os, "O_BINARY", 0)
_seek_locks = defaultdict[int, threading.Lock](threading.Lock)
_RETRY_DELAYS = (0.05, 0.2, 0.75, 2.0)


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
        if acquired and not WINDOWS:
            file.unlink(missing_ok=True)
        lock.release()
        if acquired and WINDOWS:
            with suppress(OSError):  # this fails if another process has taken the lock since
                file.unlink()


def open_for_writing(file: Path) -> int:
    """A descriptor of a file that is created if need be, and is never emptied. It can be read too."""
    return os.open(file, os.O_RDWR | os.O_CREAT | _BINARY, 0o666)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data` at a byte offset. Threads may write to different offsets of one file at once."""
    while data:
        if hasattr(os, "pwrite"):
            count = os.pwrite(descriptor, data, offset)
        else:
            with _seek_locks[descriptor]:
                os.lseek(descriptor, offset, os.SEEK_SET)
                count = os.write(descriptor, data)
        offset, data = offset + count, data[count:]


def preallocate(descriptor: int, size: int) -> None:
    """Reserve disk blocks for a file, which makes writing and flushing it faster. Only Linux does.

    This is `fallocate`. `os.posix_fallocate`, like `os.ftruncate` on Windows, could fill the whole file with zeros.
    """
    if _libc and hasattr(_libc, "fallocate"):
        _libc.fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))


def fsync(path: Path) -> None:
    """Flush a file or a folder to disk. Windows flushes only what is open for writing, which a folder cannot be."""
    if WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, (os.O_RDWR if WINDOWS else os.O_RDONLY) | _BINARY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # there fsync leaves the data in the drive's cache
            import fcntl

            with suppress(OSError):  # network file systems lack it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def replace_file(file: Path, target: Path) -> None:
    """Rename a file, and replace any file that has the new name."""
    _when_closed(lambda: file.replace(target))


def rename_folder(folder: Path, target: Path) -> None:
    """Rename a folder. This replaces an empty folder, and fails on anything else."""
    if WINDOWS and target.is_dir():
        _when_closed(target.rmdir)
    _when_closed(lambda: folder.rename(target))


def remove_folder(folder: Path) -> None:
    _when_closed(lambda: shutil.rmtree(folder))


def _when_closed(change: Callable[[], object]) -> None:
    """Rename or delete. Windows refuses while a file is open, and virus scanners open every new file for a moment."""
    if not WINDOWS:
        change()
        return
    for delay in _RETRY_DELAYS:
        with suppress(PermissionError):
            change()
            return
        time.sleep(delay)
    try:
        change()
    except PermissionError as error:
        advice = f"{str(error.strerror).rstrip('.')}. Close any program that is using it"
        raise PermissionError(error.errno, advice, error.filename2 or error.filename) from None


def disk_usage(file: Path) -> int:
    """The bytes that a file takes on disk, which differ from its size if it is sparse or preallocated."""
    blocks: int | None = getattr(status := file.stat(), "st_blocks", None)
    return status.st_size if blocks is None else 512 * blocks


def relative_name(file: Path, root: Path) -> str:
    """A file's path from `root`, with forward slashes. A file on another drive has only an absolute path."""
    try:
        return Path(os.path.relpath(file, root)).as_posix()
    except ValueError:
        return file.absolute().as_posix()


def trim_heap() -> None:
    """Return freed memory to the system. glibc keeps large freed blocks that lie between small live ones."""
    if _libc and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def total_ram() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def torch_library(extension: str) -> ctypes.CDLL:
    """torch's C functions, given `torch._C.__file__`. Windows does not look for a symbol in a library's imports."""
    return ctypes.CDLL(str(Path(extension).parent / "lib" / "torch_cpu.dll") if WINDOWS else extension)


def triton_has_compiler() -> bool:
    """Whether Triton will find a C compiler for its launchers. triton-windows comes with one."""
    return bool(WINDOWS or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))


def shell_command(words: Iterable[str]) -> str:
    """A command to print, quoted so that it can be pasted into this system's shell."""
    return " ".join(map(_quoted_for_windows if WINDOWS else _quoted_for_posix, words))


def _quoted_for_posix(word: str) -> str:
    """A word with an invisible character, such as a no-break space, is written as $'...'."""

    def escape(character: str) -> str:
        plain = character.isprintable() and character not in "'\\"
        return character if plain else "".join(f"\\{byte:03o}" for byte in os.fsencode(character))

    return shlex.quote(word) if word.isprintable() else f"$'{''.join(map(escape, word))}'"


def _quoted_for_windows(word: str) -> str:
    """Double quotes suit both cmd and PowerShell. A word that either would expand in them is quoted for PowerShell."""
    if re.fullmatch(r"[\w+:./\\-]+", word, re.ASCII):
        return word
    if not word.isprintable():  # PowerShell 7 has escapes for invisible characters
        escaped = (c if c.isprintable() and c not in '$`%"\u201c\u201d\u201e' else f"`u{{{ord(c):x}}}" for c in word)
        return f'"{"".join(escaped)}"'
    if re.search('[$`%"\u201c-\u201e]', word):  # PowerShell takes typographic quotes for plain ones
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", word) + '"'  # a single backslash would escape the closing quote
