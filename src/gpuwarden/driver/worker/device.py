"""Reads one GPU or slice."""

import math
from collections.abc import Callable, Iterable

from gpuwarden.driver.protocol import CHECK_PERIOD
from gpuwarden.driver.worker.batch import BatchReader
from gpuwarden.driver.worker.getters import GetterReader
from gpuwarden.driver.worker.processes import ProcessReader
from gpuwarden.driver.worker.profiler import Profiler, Target
from gpuwarden.driver.worker.read_result import ReadResult, Window, Windows
from gpuwarden.model import catalogue
from gpuwarden.model.field import Field, Role
from gpuwarden.model.sample import Readings


class BusyTime:
    """Adds up a device's busy seconds, from profiling or else from samples of its utilisation."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._noted_at: float | None = None
        self._estimate = 0.0

    def note_utilisation(self, percent: object, now: float) -> bool:
        """Count the time since the last call. Returns False if `percent` is not a reading."""
        before, self._noted_at = self._noted_at, now
        if not isinstance(percent, int):
            return False
        # One instant says nothing about a gap before it.
        if before is not None and now - before <= self._windows.longest:
            self._estimate += percent / 100 * (now - before)
        return True

    def take(
        self, activity: object, window: Window | None, percent: object, now: float
    ) -> float | None:
        """Return the busy seconds since the last call, or None if they were not measured."""
        estimated = self.note_utilisation(percent, now)
        estimate, self._estimate = self._estimate, 0.0
        if window and isinstance(activity, int | float):
            return activity * (window.end - window.start)
        return estimate if estimated else None


class DeviceReader:
    """Reads the fields, the profiling and the processes of one GPU or slice."""

    def __init__(
        self, fields: Iterable[Field], role: Role, windows: Windows, clock: Callable[[], float]
    ) -> None:
        self._role = role
        self._windows = windows
        self._clock = clock
        self._batch = BatchReader((), windows, clock)
        self._profiler: Profiler | None = None
        self._processes = ProcessReader(windows.interval, is_slice=role is Role.SLICE)
        self._busy = BusyTime(Windows(min(windows.interval, CHECK_PERIOD)))
        self.choose(fields)

    def choose(self, fields: Iterable[Field]) -> None:
        """Read these fields from now on, as far as they apply to this kind of device."""
        own = [field for field in fields if field.scope.covers(self._role)]
        self._getters = GetterReader(own)
        self._utilisation = GetterReader(each for each in own if each.name == catalogue.UTILISATION)
        self._batch.choose(own)
        profiled = [field for field in own if field.is_profiled]
        if self._profiler and profiled:
            self._profiler.choose(profiled)
            return
        self.close()
        self._profiler = (
            Profiler(profiled, self._role, self._windows, self._clock) if profiled else None
        )

    def read(self, target: Target, result: ReadResult, with_processes: bool) -> Readings:
        self._getters.read(target.handle, self._clock(), result)
        self._batch.read(target.handle, result)
        profiler = self._profiler
        window = profiler.read(target, result) if profiler else None
        processes, has_utilisation = None, False
        if with_processes:
            processes, has_utilisation = self._processes.read(target.mig_handles or [target.gpu])
        return Readings(
            values=result.values,
            absent=result.absent,
            profiling=profiler.state if profiler else None,
            profiling_problem=profiler.problem if profiler else "",
            busy_seconds=self._busy.take(
                result.values.get(catalogue.ENGINE_ACTIVITY),
                window,
                result.values.get(catalogue.UTILISATION),
                self._clock(),
            ),
            window_start=window.start if window else math.inf,
            processes=processes,
            has_process_utilisation=has_utilisation,
        )

    def note_utilisation(self, target: Target) -> None:
        """Sample the utilisation between readings, so that no instant stands for a long time."""
        result = ReadResult()
        self._utilisation.read(target.handle, self._clock(), result)
        self._busy.note_utilisation(result.values.get(catalogue.UTILISATION), self._clock())

    def drop_baseline(self) -> None:
        if self._profiler:
            self._profiler.drop_baseline()

    def forget(self) -> None:
        """Ask again for constants, and for whatever was refused."""
        self._getters.forget()
        self._utilisation.forget()
        self._batch.forget()
        self._processes.forget()
        if self._profiler:
            self._profiler.forget()

    def close(self) -> None:
        if self._profiler:
            self._profiler.close()
