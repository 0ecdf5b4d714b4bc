"""Keeps Python's cycle collector out of the way while a graph is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 100_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses Python's garbage collector within a block or a decorated function, and then restores it.

    A large graph is millions of objects without a cycle. The collector would walk them all again
    and again as they are made, and free none.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _age_if_many()
            gc.enable()


def _age_if_many() -> None:
    """Moves all objects to the garbage collector's oldest generation if many are new, to avoid repeated scans.

    Objects that the program itself has frozen must stay so.
    """
    young_count = gc.get_count()[0]
    if young_count > _MANY_OBJECTS and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
