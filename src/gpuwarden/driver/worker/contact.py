"""Follows whether a GPU answers the calls of a reading, and cuts the reading short if not."""

import math
import time
from collections.abc import Callable

# The indexes of this worker's paused GPUs, for a reading of one GPU that would call another.
paused_indexes: set[int] = set()


class PausedError(Exception):
    """The agent has said to call this GPU no more."""


class Contact:
    """Shared by the thread that reads a GPU and the collector, which watches that thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # A reading that is slow but moves on shows a lack of CPU time, not a hang.
        self.answered_at = -math.inf
        self.is_paused = False

    def note_answer(self) -> None:
        self.answered_at = self._clock()

    def raise_if_paused(self) -> None:
        if self.is_paused:
            raise PausedError
