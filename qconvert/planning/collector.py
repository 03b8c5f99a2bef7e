"""Pausing Python's garbage collector, which takes a quarter of the time when a checkpoint has 100,000 tensors."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For code that builds many small objects, and no tensors."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Move the new objects to the oldest generation, so that each younger one does not scan them in turn.
        if not gc.get_freeze_count():  # what the program has frozen must stay so
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()
