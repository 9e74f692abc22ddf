"""Tells a GPU that hangs from one that only waits, for the driver or for the agent itself.

One GPU can hold a lock of the whole driver, so silence alone is no evidence against a GPU.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gpuwarden.driver.protocol import CHECK_PERIOD, READ_DEADLINE

# A node's only GPU has no neighbour to compare with. This outlasts a few firmware timeouts.
ONLY_GPU_SILENCE = 30.0
# Messages come more often than this, unless the worker or the agent was not running.
_LONGEST_GAP = CHECK_PERIOD + READ_DEADLINE
# A healthy driver answers a call sooner than this.
_SLOW_CALL = 1.0


class _Suspect(NamedTuple):
    gpu_index: int
    silent_since: float
    # When it was first seen to be the only silent GPU.
    alone_since: float


class StallJudge:
    """Follows the GPUs that are silent and not yet known to hang. Only watched time counts."""

    def __init__(self) -> None:
        # For how long the driver as a whole has kept the agent waiting. None once it answers.
        self.stalled_seconds: float | None = 0.0
        self._suspect: _Suspect | None = None
        self._last_message = -math.inf

    def take_sample(
        self, now: float, silent: Mapping[int, float], *, others_answered: bool, is_only_gpu: bool
    ) -> int | None:
        """Return the index of a GPU that is now shown to hang.

        `silent` has, by index, when each silent GPU last answered a call.
        """
        watched = self._watched_seconds(now)
        if not silent or (len(silent) == 1 and others_answered):
            self.stalled_seconds = None
        elif now - min(silent.values()) >= _SLOW_CALL:
            self.stalled_seconds = (self.stalled_seconds or 0.0) + (watched or 0.0)
        if len(silent) != 1:
            self._suspect = None
            return None
        (candidate,) = silent.items()
        if watched is None or (self._suspect and self._suspect[:2] != candidate):
            self._suspect = None
        if not (others_answered or is_only_gpu):
            return None
        self._suspect = suspect = self._suspect or _Suspect(*candidate, now)
        needed = ONLY_GPU_SILENCE if is_only_gpu else READ_DEADLINE
        return suspect.gpu_index if now - suspect.alone_since >= needed else None

    def take_outage(self, now: float, *, is_stall: bool) -> None:
        watched, self._suspect = self._watched_seconds(now) or 0.0, None
        self.stalled_seconds = (self.stalled_seconds or 0.0) + watched if is_stall else None

    def _watched_seconds(self, now: float) -> float | None:
        gap, self._last_message = now - self._last_message, now
        return max(gap, 0.0) if gap <= _LONGEST_GAP else None
