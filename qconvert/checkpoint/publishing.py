"""Check the destination, stage an output under a hidden name, and publish it by rename. Every command writes this way.

The work folder `.NAME.partial` is beside the output. It holds the staged files, the journal, a lock file and, during
the final renames, the earlier output that is being replaced.
"""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from qconvert import _os
from qconvert.checkpoint.destination import Destination, OutputExistsError
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.journal import Journal
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, manifest_beside
from qconvert.checkpoint.staging import SINGLE_FILE, Flusher, Staging
from qconvert.errors import OutOfMemory, QConvertError, explained_os_errors

_NEW, _OLD, _OLD_MANIFEST, _JOURNAL, _LOCK = "new", "old", "old-manifest", "journal", "lock"


@dataclass(frozen=True)
class Output:
    """What a command is about to write."""

    destination: Destination
    inputs: InputFiles
    names: Collection[str]
    """The files that the output will hold, if it is a folder."""
    nbytes: int
    overwrite: bool

    def check(self) -> bool:
        """Refuse a destination that holds an input or a user's files. Return whether an earlier output is there."""
        return self.destination.check([*self.inputs.roots, *self.inputs.stamps], self.names, self.overwrite)

    @contextmanager
    def staged(self, resume: bool = False) -> Iterator[Staging]:
        """Yield a staging folder, and publish it if the block succeeds and no input has changed.

        With `resume`, the folder holds what an interrupted run staged. A single-file output is staged as
        SINGLE_FILE, and its manifest, if it has one, as FOLDER_MANIFEST.
        """
        self.check()
        self.destination.check_space(self.nbytes)
        target, work = self.destination.target, self.destination.work
        with _locked(work, target), _staging(work, target, resume) as (staging, flusher):
            self.check()  # another run may have published before this one got the lock
            with self.inputs.unchanged():
                yield staging
            flusher.finish(flush=True)
            try:
                (self._publish_folder if self.destination.is_folder else self._publish_file)(work, target)
            except OutputExistsError:
                staging.complete = True
                raise
            staging.resumable = False
            _os.fsync(target.parent)

    def _publish_folder(self, work: Path, target: Path) -> None:
        new, old = work / _NEW, work / _OLD
        for folder in (new, *(path for path in new.rglob("*") if path.is_dir())):
            _os.fsync(folder)
        if self.check():
            _os.rename_folder(target, old)
            # Nothing can be added under its old name now, so this look is final. A refusal puts the folder back.
            if added := replace(self.destination, path=old).unknown_file(self.names):
                raise OutputExistsError(f"{target / added.relative_to(old)} has appeared in the output. Move it.")
        _os.rename_folder(new, target)

    def _publish_file(self, work: Path, target: Path) -> None:
        self.check()
        # Weights load without a manifest, but not beside the wrong one, so the old manifest goes first.
        with suppress(FileNotFoundError):
            _os.replace_file(manifest_beside(target), work / _OLD_MANIFEST)
        _os.replace_file(work / _NEW / SINGLE_FILE, target)
        if (manifest := work / _NEW / FOLDER_MANIFEST).exists():
            _os.replace_file(manifest, manifest_beside(target))


@contextmanager
def _locked(work: Path, target: Path) -> Iterator[None]:
    """Create and lock the work folder. Afterwards remove it, and any parents that were created for it, if empty."""
    created = [work, *(folder for folder in work.parents if not folder.exists())]
    work.mkdir(parents=True, exist_ok=True)
    try:
        with _os.try_lock(work / _LOCK) as acquired:
            if not acquired:
                raise QConvertError(f"Another run is writing {target}. Wait for it, or choose another output with -o.")
            yield
    finally:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def _staging(work: Path, target: Path, resume: bool) -> Iterator[tuple[Staging, Flusher]]:
    """After a failure, keep the staged work unless the cause was bad input, whose repair would invalidate it."""
    _restore_earlier_output(work, target)
    if (work / _OLD).exists():
        raise QConvertError(f"An interrupted run left the earlier output in {work / _OLD}. Move or delete it.")
    if not resume:
        _clear(work)
    flusher, staging, resumed, keep = Flusher(), None, (work / _JOURNAL).exists(), False
    try:
        with explained_os_errors(), closing(Journal(work / _JOURNAL)) as journal:
            (work / _NEW).mkdir(exist_ok=True)
            yield (staging := Staging(work / _NEW, flusher, journal)), flusher
    except BaseException as error:
        transient = isinstance(error, OutOfMemory | OutputExistsError) or isinstance(error.__cause__, OSError)
        bad_input = isinstance(error, QConvertError) and not transient
        if keep := resumed or (staging is not None and staging.resumable and not bad_input):
            advice = "" if bad_input else ": run the same command with --resume, or delete that folder"
            error.add_note(f"The work so far is kept in {work}{advice}.")
        elif keep := staging is not None and staging.complete:
            error.add_note(f"The finished output is kept in {work / _NEW}.")
        raise
    finally:
        flusher.finish(flush=False)
        _restore_earlier_output(work, target)
        if not keep:
            _clear(work)


def _restore_earlier_output(work: Path, target: Path) -> None:
    """Finish or undo the renames of a run that stopped between them. An output that was replaced is deleted."""
    if (old := work / _OLD).exists():
        if not target.exists():
            _os.rename_folder(old, target)
        elif not (work / _NEW).exists():
            _os.remove_folder(old)
    if (old := work / _OLD_MANIFEST).exists():
        # A single file gets the manifest of whichever weights have its name.
        own = old if (work / _NEW / SINGLE_FILE).exists() else work / _NEW / FOLDER_MANIFEST
        if own.exists() and target.exists() and not manifest_beside(target).exists():
            _os.replace_file(own, manifest_beside(target))
        old.unlink(missing_ok=True)


def _clear(work: Path) -> None:
    (work / _JOURNAL).unlink(missing_ok=True)
    if (work / _NEW).exists() and not (work / _OLD).exists():  # together they show that `old` was not replaced
        _os.remove_folder(work / _NEW)
