"""The journal of a staged output: one line of JSON for each thing that is done.

It is never flushed, and so costs a run next to nothing. In return it is not trusted: each line has a checksum, and
whoever takes up an entry must check the staged bytes that it speaks of.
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
    """It may be appended to from several threads."""

    def __init__(self, file: Path) -> None:
        self.earlier: list[Json] = []
        """What earlier runs wrote, up to the first line that is torn."""
        self._end = 0
        self._lock = threading.Lock()
        self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        with open(self._descriptor, "rb", closefd=False) as lines:
            for line in lines:
                seal, _, text = line.partition(b" ")
                if seal != checksum(text).encode():
                    break
                self.earlier.append(json.loads(text))
                self._end += len(line)
        os.ftruncate(self._descriptor, self._end)

    def append(self, entry: Json) -> None:
        text = json.dumps(entry).encode() + b"\n"
        line = checksum(text).encode() + b" " + text
        with self._lock:  # the end moves only past a whole line, so the next one overwrites a torn one
            _os.write_at(self._descriptor, line, self._end)
            self._end += len(line)

    def agree(self, facts: Json) -> None:
        """Note what the output's bytes depend on, or refuse if the stopped run noted otherwise."""
        known = {what: then for entry in self.earlier for what, then in entry.get("facts", {}).items()}
        for what, now in facts.items():
            if (then := known.get(what, now)) != now:
                raise refusal(what, _difference(then, now))
        if new := {what: now for what, now in facts.items() if what not in known}:
            self.append({"facts": new})

    def close(self) -> None:
        with self._lock:  # after a second Ctrl-C a job may still be running, and must not write to a reused number
            os.close(self._descriptor)
            self._descriptor = -1


def stamps(root: Path, files: Iterable[Path]) -> Json:
    """Each file's size and time, as a fact to agree on."""
    return {os.path.relpath(file, root): [(now := file.stat()).st_size, now.st_mtime_ns] for file in files}


def refusal(what: str, how: str) -> QConvertError:
    return QConvertError(
        f"Cannot resume: {what} changed since the stopped run ({how}). Undo that, or drop --resume to start again."
    )


def _difference(then: object, now: object) -> str:
    if isinstance(then, dict) and isinstance(now, dict):
        return ", ".join([key for key in then | now if then.get(key) != now.get(key)][:5])
    return f"it was {then}, and is {now}"
