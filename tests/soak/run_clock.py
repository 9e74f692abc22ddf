"""A clock that stands still while one of our processes waits for a CPU.

A busy machine delays the agent through no fault of its own, so delays are measured on this.
It is also stopped while the agent is frozen or gone.
"""

import asyncio
import contextlib
import os
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path


def process_ids() -> list[int]:
    """Return all processes of the PID namespace, oldest first."""
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())  # noqa: PTH208


class RunClock:
    """Converts between monotonic time and running time."""

    def __init__(self) -> None:
        self._moments, self._running_times = [time.monotonic()], [0.0]
        self._waits = _waits()
        self._waited = self._late = self._stopped_seconds = 0.0
        self._is_stopped = False

    @property
    def share(self) -> float:
        """How much of the time in which it was not stopped has counted."""
        real = self._moments[-1] - self._moments[0] - self._stopped_seconds
        return self._running_times[-1] / real

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self.tick()
        self._is_stopped = True
        yield
        self.tick()
        self._is_stopped = False

    def add_lateness(self, late: float) -> None:
        """Note a late wake-up. A virtual machine also waits for its host, unseen by its kernel."""
        self._late = late

    def tick(self) -> None:
        """Advance the clock by the time since the last tick, less the longest wait for a CPU."""
        now, before, self._waits = time.monotonic(), self._waits, _waits()
        longest: dict[int, float] = defaultdict(float)
        for (pid, thread), waited in self._waits.items():
            longest[pid] = max(longest[pid], waited - before.get((pid, thread), 0.0))
        # The kernel records a wait at its end, so it can be longer than this step.
        self._waited += max(*longest.values(), self._late)
        step = now - self._moments[-1]
        paid = min(step, self._waited)
        self._waited -= paid
        if self._is_stopped:
            paid = step
            self._stopped_seconds += step
        self._moments.append(now)
        self._running_times.append(self._running_times[-1] + step - paid)

    def before(self, moment: float, delay: float) -> float:
        """Return the monotonic time that lies `delay` seconds of running time before `moment`."""
        wanted = _interpolate(self._moments, self._running_times, moment) - delay
        return _interpolate(self._running_times, self._moments, wanted) - self._waited

    def after(self, moment: float, delay: float) -> float:
        """Return the monotonic time that lies `delay` seconds of running time after `moment`."""
        wanted = _interpolate(self._moments, self._running_times, moment) + delay
        return max(moment, _interpolate(self._running_times, self._moments, wanted))

    def between(self, earlier: float, later: float) -> float:
        if self._is_stopped:
            earlier, later = min(earlier, self._moments[-1]), min(later, self._moments[-1])
        first, last = (
            _interpolate(self._moments, self._running_times, each) for each in (earlier, later)
        )
        return last - first - self._waited

    async def sleep(self, seconds: float) -> None:
        began = time.monotonic()
        while self.between(began, time.monotonic()) < seconds:  # noqa: ASYNC110 (it has no events)
            await asyncio.sleep(0.05)


def _interpolate(given: list[float], sought: list[float], at: float) -> float:
    after = bisect_left(given, at)
    if after in (0, len(given)):
        edge = -1 if after else 0
        return sought[edge] + at - given[edge]
    part = (at - given[after - 1]) / (given[after] - given[after - 1])
    return sought[after - 1] + part * (sought[after] - sought[after - 1])


def _waits() -> dict[tuple[int, str], float]:
    """For each thread, the seconds for which it was ready to run and did not."""
    found = {}
    for pid in process_ids():
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            for task in Path(f"/proc/{pid}/task").iterdir():
                found[pid, task.name] = int((task / "schedstat").read_bytes().split()[1]) / 1e9
    return found
