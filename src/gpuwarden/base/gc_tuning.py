"""Keeps the garbage collector's cost in proportion to the node."""

import contextlib
import gc
from collections.abc import Iterator

_PERIOD = 30.0


def tune_gc() -> None:
    """Make full collections rare. Call it once the process has loaded its code."""
    gc.freeze()
    # A cycle's objects live until the next cycle and so count as old, but need no collection.
    gc.set_threshold(10_000, 10, 50)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Put off collections during a block that makes many objects and frees as many."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class PeriodicGc:
    """Frees old reference cycles, such as closed connections, which would else stay for hours."""

    def __init__(self, now: float) -> None:
        self._due = now + _PERIOD

    def collect_if_due(self, now: float) -> None:
        if now >= self._due:
            self._due = now + _PERIOD
            gc.collect()
