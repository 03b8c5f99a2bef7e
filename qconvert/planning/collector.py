"""Limiting Python's garbage collector, which takes a quarter of the time when a checkpoint has 100,000 tensors."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_PER_JOB = 20
"""About how many objects that the collector tracks a plan has for each tensor."""
_MANY_OBJECTS = 50_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """For code that builds many small objects, and no tensors."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        with collecting_only_new(gc.get_count()[0]):  # or each young generation would scan what was built
            if enabled:
                gc.enable()


@contextmanager
def collecting_only_new(built: int) -> Iterator[None]:
    """The collector skips the objects that exist now. Afterwards they are in its oldest generation.

    That also delays freeing the program's own garbage, so it is done only if many objects were just `built`.
    """
    if built < _MANY_OBJECTS or gc.get_freeze_count():  # what the program has frozen must stay so
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
