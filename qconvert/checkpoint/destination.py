"""The output path, and the rules for what an output may replace."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qconvert import _os
from qconvert.checkpoint.folder import SUFFIX
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, KEY, manifest_beside, written_by_qconvert
from qconvert.checkpoint.source import PathLike, local_path
from qconvert.containers.files import read_json
from qconvert.errors import QConvertError
from qconvert.formatting import format_bytes


class OutputExistsError(QConvertError):
    """Something is at the output path that may not be replaced."""


@dataclass(frozen=True)
class Destination:
    path: Path
    is_folder: bool

    @classmethod
    def choose(cls, output: PathLike | None, default_name: str, is_folder: bool, suffix: str = SUFFIX) -> "Destination":
        """A folder source needs a folder. For a single file, `output` is that file or the folder to put it in."""
        try:
            local_path(output or "").resolve()
        except (RuntimeError, ValueError) as error:  # a symlink loop, or a NUL character
            raise QConvertError(f"{os.fspath(output or '')!r} cannot be the output: {error}.") from None
        if is_folder:
            path = local_path(default_name if output is None else output)
            if path.suffix == SUFFIX:
                raise QConvertError(f"A folder or Hub id is converted to a folder, but the output {path} is a file.")
            return cls(path, True)
        path = local_path(output or "")
        if path.suffix == SUFFIX != suffix:
            raise QConvertError(f"The output is a {suffix} file, so it cannot be named {path}.")
        return cls(path if path.suffix.lower() == suffix else path / (default_name + suffix), False)

    @property
    def target(self) -> Path:
        return self.path.resolve() if self.is_folder else self.path.absolute()

    @property
    def work(self) -> Path:
        """The hidden folder in which the output is staged."""
        return self.target.with_name(f".{self.target.name}.partial")

    def check(self, sources: Collection[Path], names: Collection[str], overwrite: bool) -> bool:
        """Raise if writing would destroy a source or a user's file. Return whether there is an output to replace.

        `names` are the files that a new output folder will hold.
        """
        real = self.path.resolve()
        inputs = {path for source in map(Path.resolve, sources) for path in (source, *source.parents)}
        if any(_same_path(real, path) for path in inputs):
            raise QConvertError(f"The output {self.path} is the source, or contains it. Choose another with -o.")
        if self.is_folder and (_same_path(real, Path.cwd()) or os.path.ismount(real)):
            raise QConvertError(
                f"The output cannot be the current folder or a mount point. Name a new folder in {self.path}."
            )

        present = [self.path] if self.is_folder else [self.path, manifest_beside(self.path)]
        present = [path for path in present if path.exists() or (path.is_symlink() and not self.is_folder)]
        if not present:
            return False
        if self._is_empty_folder():
            return any(self.path.iterdir())
        if unknown := self.unknown_file(names):
            raise _not_ours(unknown)
        if not overwrite:
            raise OutputExistsError(f"{present[0]} exists. Replace it with --overwrite, or choose another with -o.")
        return True

    def _is_empty_folder(self) -> bool:
        """Whether it looks empty in a file manager."""
        return self.is_folder and self.path.is_dir() and all(map(_is_file_managers, self.path.iterdir()))

    def check_space(self, needed: int) -> None:
        real = self.path.resolve()
        disk = next(filter(Path.exists, real.parents), real)  # on Windows even the drive may be missing
        free = shutil.disk_usage(disk).free
        with suppress(OSError):  # files that an interrupted run staged are either reused or deleted
            free += sum(_os.disk_usage(file) for file in self.work.rglob("*") if file.is_file())
        if needed > free:
            raise QConvertError(f"The output needs {format_bytes(needed)}, and {disk} has {format_bytes(free)} free.")

    def unknown_file(self, names: Collection[str]) -> Path | None:
        """A path at the destination that is not part of an earlier output."""
        if not self.is_folder:
            manifest = manifest_beside(self.path)
            if manifest.exists() and not _manifest_files(manifest) and not written_by_qconvert(self.path):
                return manifest
            damaged = self.path.is_file() and _manifest_files(manifest) and written_by_qconvert(self.path) is None
            return self.path if self.path.exists() and not (written_by_qconvert(self.path) or damaged) else None
        if self._is_empty_folder():
            return None

        # A dequantized folder has no manifest. It is recognized by holding only files that the new output also has.
        listed = _manifest_files(self.path / FOLDER_MANIFEST)
        if not listed and not any(written_by_qconvert(self.path / name) for name in names if name.endswith(SUFFIX)):
            return self.path
        known = {self.path / name for name in (*(listed or names), FOLDER_MANIFEST)}
        files = (file for file in sorted(self.path.rglob("*")) if file.is_symlink() or not file.is_dir())
        return next((file for file in files if file not in known and not _is_file_managers(file)), None)


def _is_file_managers(file: Path) -> bool:
    return file.name in _os.FILE_MANAGER_FILES and not file.is_dir()


def _same_path(first: Path, second: Path) -> bool:
    """Whether two resolved paths are one. On macOS they can differ in letter case."""
    alike = str(first).casefold() == str(second).casefold()
    return first == second or (alike and first.exists() and second.exists() and first.samefile(second))


def check_side_output(file: Path, suffix: str, overwrite: bool) -> None:
    """Check the path of a recipe or a report before any work. The suffix keeps it from replacing a checkpoint."""
    if file.suffix.lower() != suffix:
        raise QConvertError(f"{file} must have a name that ends in {suffix}.")
    if not file.parent.is_dir():
        raise QConvertError(f"The folder for {file} does not exist.")
    _require_replaceable(file, overwrite)


def check_companion(file: Path, text: str, overwrite: bool) -> None:
    """Check the path of a file that goes beside the output. The first line of `text` marks it as qconvert's own."""
    if file.exists() or file.is_symlink():
        mark = text.partition("\n")[0].encode()
        if file.is_symlink() or not file.is_file() or not file.read_bytes().startswith(mark):
            raise _not_ours(file)
    _require_replaceable(file, overwrite)


def _not_ours(path: Path) -> OutputExistsError:
    return OutputExistsError(
        f"{path} exists and is not qconvert's own output, so even --overwrite leaves it alone. "
        "Move it, or choose another output with -o."
    )


def _require_replaceable(file: Path, overwrite: bool) -> None:
    if file.exists() and not overwrite:
        raise QConvertError(f"{file} exists. Replace it with --overwrite, or choose another name.")


def write_side_output(file: Path, text: str, overwrite: bool) -> None:
    """Without `overwrite`, a file that has appeared since `check_side_output` is an error."""
    with file.open("w" if overwrite else "x", encoding="utf-8", errors="replace", newline="\n") as opened:
        opened.write(text)


def _manifest_files(manifest: Path) -> list[str]:
    """The files that a qconvert manifest lists, including itself. Empty for any other file."""
    with suppress(QConvertError, OSError, KeyError, TypeError):
        document = read_json(manifest)
        if document["format"] == KEY:
            adapter = [str(document["adapter"])] if "adapter" in document else []
            return [manifest.name, *map(str, document["shards"]), *adapter, *document["side_files"]]
    return []
