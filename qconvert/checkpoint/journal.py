"""The journal of a staged output: one line of JSON for each thing that is done.

It is never flushed, and so costs a run next to nothing. In return it is not trusted: each line has a checksum, and
whoever takes up an entry must check the staged bytes that it speaks of.
"""

import json
import os
import threading
from pathlib import Path

from qconvert.checkpoint.files import checksum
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
            written = 0
            while written < len(line):
                written += os.pwrite(self._descriptor, line[written:], self._end + written)
            self._end += written

    def close(self) -> None:
        with self._lock:  # after a second Ctrl-C a job may still be running, and must not write to a reused number
            os.close(self._descriptor)
            self._descriptor = -1
