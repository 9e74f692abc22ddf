"""Keeps the garbage collector's cost in proportion to the node."""

import gc

_PERIOD = 30.0


def tune_gc() -> None:
    """Make full collections rare. Call it once the process has loaded its code."""
    gc.freeze()
    # A cycle's objects live until the next cycle and so count as old, but need no collection.
    # The first number exceeds a full node's series, which are freed right after they are built.
    gc.set_threshold(10_000, 10, 50)


class PeriodicGc:
    """Frees old reference cycles, such as closed connections, which would else stay for hours."""

    def __init__(self, now: float) -> None:
        self._due = now + _PERIOD

    def collect_if_due(self, now: float) -> None:
        if now >= self._due:
            self._due = now + _PERIOD
            gc.collect()
