"""The runs that the schedulers list, and their times on the monotonic clock."""

from collections.abc import Iterable

from gpuwarden.model.owners import subject_of
from gpuwarden.model.usage import Run, Scheduler
from gpuwarden.usage.holding import Subject

RunKey = tuple[Subject, str]


class ListedRuns:
    """Keeps the runs by their subject and id, each with the moment of its first listing."""

    def __init__(self) -> None:
        self.by_key: dict[RunKey, Run] = {}
        # That moment, and how far the wall clock was ahead then.
        self.first_listed: dict[RunKey, tuple[float, float]] = {}

    def update(self, schedulers: Iterable[Scheduler], now: float, offset: float) -> None:
        self.by_key = {
            ((scheduler.name, subject_of(run.labels)), run.id): run
            for scheduler in schedulers
            for run in scheduler.runs()
        }
        listed, current = self.first_listed, (now, offset)
        self.first_listed = {key: listed.get(key, current) for key in self.by_key}


def moment_of(wall: float, offsets: Iterable[float], earliest: float, latest: float) -> float:
    """Convert a scheduler's time with the offset that brings it nearest to the expected span.

    If the wall clock has been set meanwhile, the scheduler's may or may not have been.
    """
    moments = (wall - each for each in offsets)
    return min(moments, key=lambda each: max(earliest - each, each - latest, 0))
