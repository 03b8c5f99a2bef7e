"""The journal from which an interrupted run resumes: one line of JSON for each finished piece of work.

It is never flushed, so it costs almost no time, but it may be ahead of the data. Each line has a checksum, and a run
that reuses an entry must also check the staged bytes that the entry describes.
"""

import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path

from qconvert import _os
from qconvert.containers.files import checksum
from qconvert.errors import QConvertError
from qconvert.fields import Json


class Journal:
    """Several threads may append to it at once."""

    def __init__(self, file: Path) -> None:
        self.earlier: list[Json] = []
        """The entries of earlier runs, up to the first incomplete line."""
        self._end = 0
        self._lock = threading.Lock()
        self._descriptor = _os.open_for_writing(file)
        with open(self._descriptor, "rb", closefd=False) as lines:
            for line in lines:
                line_checksum, _, text = line.partition(b" ")
                if line_checksum != checksum(text).encode():
                    break
                self.earlier.append(json.loads(text))
                self._end += len(line)
        os.ftruncate(self._descriptor, self._end)

    def append(self, entry: Json) -> None:
        text = json.dumps(entry).encode() + b"\n"
        line = checksum(text).encode() + b" " + text
        with self._lock:  # the end advances only after a complete line, so a partial one gets overwritten
            _os.write_at(self._descriptor, line, self._end)
            self._end += len(line)

    def check_inputs(self, facts: Json) -> None:
        """Record the inputs that determine the output. Raise if the interrupted run recorded different values."""
        known = {key: before for entry in self.earlier for key, before in entry.get("facts", {}).items()}
        for key, now in facts.items():
            if (before := known.get(key, now)) != now:
                raise resume_error(key, _difference(before, now))
        if new := {key: now for key, now in facts.items() if key not in known}:
            self.append({"facts": new})

    def close(self) -> None:
        with self._lock:  # a job may outlive a second Ctrl-C, and must not write to a reused descriptor
            os.close(self._descriptor)
            self._descriptor = -1


def stamps(root: Path, files: Iterable[Path]) -> Json:
    """Each file's size and modification time, for `Journal.check_inputs`."""
    return {_os.relative_name(file, root): [(now := file.stat()).st_size, now.st_mtime_ns] for file in files}


def resume_error(key: str, detail: str) -> QConvertError:
    return QConvertError(
        f"Cannot resume: {key} changed since the stopped run ({detail}). Undo that, or drop --resume to start again."
    )


def _difference(before: object, now: object) -> str:
    if isinstance(before, dict) and isinstance(now, dict):
        return ", ".join([key for key in before | now if before.get(key) != now.get(key)][:5])
    return f"it was {before}, and is {now}"
