"""Keeps the garbage collector's cost in proportion to the node."""

import gc

_SWEEP_PERIOD = 30.0


def tune_gc() -> None:
    """For a process that has loaded its code, and will now go round in cycles."""
    gc.freeze()
    # A cycle's objects live until the next one, and so pass for old. They are freed all the same.
    gc.set_threshold(2000, 10, 50)


class PeriodicGc:
    """Frees old rings of objects, such as closed connections, which would else lie for hours."""

    def __init__(self, now: float) -> None:
        self._due = now + _SWEEP_PERIOD

    def collect_if_due(self, now: float) -> None:
        if now >= self._due:
            self._due = now + _SWEEP_PERIOD
            gc.collect()
