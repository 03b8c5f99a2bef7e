"""Run a Python script on Linux, without Triton, and with qconvert held to what Windows offers.

qconvert's own modules get a standard library that lacks the POSIX-only and Linux-only names. Other packages keep
theirs, since each has its own code for Windows. Below the current folder, everyone is held to Windows' rules for files.
"""

import builtins
import ctypes
import errno
import fcntl
import io
import os
import runpy
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType

MISSING_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
MISSING_NAMES = {
    "os": """chown copy_file_range fchdir fchmod fchown fdatasync fork fstatvfs getegid geteuid getgid getloadavg
        getpgid getuid killpg lockf memfd_create mkfifo nice O_CLOEXEC O_DIRECT O_DIRECTORY O_NOFOLLOW O_NONBLOCK
        O_TMPFILE pathconf posix_fadvise posix_fallocate pread preadv pwrite pwritev readv register_at_fork
        sched_getaffinity sched_setaffinity SEEK_DATA SEEK_HOLE sendfile setsid splice statvfs sync sysconf uname wait
        wait4 writev""",
    "signal": "alarm pause pthread_kill pthread_sigmask setitimer SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1",
    "mmap": "MADV_DONTNEED MADV_SEQUENTIAL MADV_WILLNEED MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
    "socket": "AF_UNIX",
}
O_BINARY = 1 << 30
ROOT = Path.cwd()


def refuse(path):
    raise PermissionError(errno.EACCES, "Access is denied", str(path))


def open_descriptor(path, flags, mode=0o777):
    assert flags & O_BINARY, f"Windows would change the line endings of {path}"
    return refuse(path) if Path(path).is_dir() else os.open(path, flags & ~O_BINARY, mode)


def fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    os.fsync(descriptor)


def load_library(name):
    if not str(name).endswith(".dll"):
        raise OSError(f"Could not find module '{name}'")
    return ctypes.CDLL(name.replace("torch_cpu.dll", "libtorch_cpu.so"))


REPLACED_NAMES = {
    "os": {"name": "nt", "O_BINARY": O_BINARY, "open": open_descriptor, "fsync": fsync, "_exit": sys.exit},
    "sys": {"platform": "win32"},
    "ctypes": {"CDLL": load_library},
}


class Restricted(ModuleType):
    def __getattr__(self, name):
        if name in MISSING_NAMES.get(self.__name__, "").split():
            raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")
        return REPLACED_NAMES.get(self.__name__, {}).get(name) or getattr(sys.modules[self.__name__], name)


def restricted_import(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    ours = (globals or {}).get("__name__", "").startswith("qconvert")
    if ours and name in MISSING_MODULES:
        raise ModuleNotFoundError(f"No module named '{name}'")
    module = real(name, globals, locals, fromlist, level)
    return Restricted(name) if ours and name in MISSING_NAMES | REPLACED_NAMES else module


def files_in_use():
    """The files that this process has open or mapped."""
    with open("/proc/self/maps", "rb") as maps:  # noqa: PTH123
        files = {os.fsdecode(line[line.index(b"/") : -1]) for line in maps if os.fsencode(ROOT) in line}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.is_file():
                files.add(str(descriptor.readlink()))
    return map(Path, files)


def absolute(path, folder_descriptor):
    folder = Path.cwd() if folder_descriptor == -1 else Path(f"/proc/self/fd/{folder_descriptor}").readlink()
    return Path(os.path.normpath(folder / os.fsdecode(path)))


def require_unused(path):
    if path.is_relative_to(ROOT) and any(file.is_relative_to(path) for file in files_in_use()):
        refuse(path)


def require_valid_name(path):
    if path.is_relative_to(ROOT) and set(str(path.relative_to(ROOT))) & set('<>:"|?*'):
        raise OSError(errno.EINVAL, "The filename syntax is incorrect", str(path))


def apply_file_rules(event, arguments):
    if event == "os.remove":
        require_unused(absolute(*arguments))
    elif event == "os.rename":
        old, new = absolute(arguments[0], arguments[2]), absolute(arguments[1], arguments[3])
        require_unused(old), require_unused(new), require_valid_name(new)
        if new.is_dir():
            refuse(new)
    elif event == "os.symlink":
        raise OSError(errno.EINVAL, "A required privilege is not held by the client")
    elif event == "os.mkdir":
        require_valid_name(absolute(arguments[0], arguments[2]))


def rename(old, new, real=os.rename, **options):
    if os.path.lexists(new):
        raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists", str(new))
    real(old, new, **options)


if __name__ == "__main__":
    assert sys.flags.warn_default_encoding, "run this with -X warn_default_encoding"
    warnings.simplefilter("ignore", EncodingWarning)
    warnings.filterwarnings("error", category=EncodingWarning, module="qconvert")
    sys.modules["triton"] = None
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer, "cp1252", newline="\r\n")
    builtins.__import__, os.rename = restricted_import, rename
    sys.addaudithook(apply_file_rules)
    runpy.run_path(sys.argv[1])
