"""Keeps the last minutes of each device's activity, memory and power, in a fixed space."""

import math
import time
from array import array
from collections.abc import Callable, Sequence

from gpuwarden.model import catalogue
from gpuwarden.model.output import Output
from gpuwarden.model.sample import Readings
from gpuwarden.model.snapshot import Device, Family, Snapshot
from gpuwarden.model.status import History

STEP_SECONDS, STEPS = 5, 60
_COLUMNS = 3


def activity_of(readings: Readings) -> tuple[float | None, str | None]:
    """Return a device's activity from 0 to 1, and where it comes from."""
    if (activity := readings.number(catalogue.ENGINE_ACTIVITY)) is not None:
        return activity, "profiling"
    if (percent := readings.number(catalogue.UTILISATION)) is not None:
        return percent / 100, "utilization"
    return None, None


class _Rows:
    """The means of one device, a row for each step, the latest last. NaN is a gap."""

    def __init__(self, step: int) -> None:
        self.step = step
        self._means = array("d", [math.nan]) * (STEPS * _COLUMNS)
        # How many readings each mean of the last row has, and when the last one was made.
        self._counts = [0] * _COLUMNS
        self._read_until: float | None = None

    def add(self, step: int, device: Device) -> None:
        if step > self.step:
            self._means, self._counts, self.step = self.until(step), [0] * _COLUMNS, step
        elif device.read_until == self._read_until:
            return
        self._read_until, readings, means = device.read_until, device.readings, self._means
        unified = readings.unified_memory
        memory = unified.used if unified else readings.number(catalogue.MEMORY_USED)
        power = None if device.slice else readings.number(catalogue.POWER)
        # The negative columns are those of the last row.
        for column, value in enumerate((activity_of(readings)[0], memory, power), -_COLUMNS):
            if value is not None:
                earlier = means[column] if self._counts[column] else value
                self._counts[column] += 1
                means[column] = earlier + (value - earlier) / self._counts[column]

    def until(self, step: int) -> "array[float]":
        """Return the rows that end with `step`."""
        passed = min(max(step - self.step, 0), STEPS) * _COLUMNS
        return self._means[passed:] + array("d", [math.nan]) * passed


class RecentValues(Output):
    """Averages each cycle's values into steps. A step without any stays a gap."""

    name = "recent_values"

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._rows: dict[object, _Rows] = {}

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        step, earlier = int(self._clock() // STEP_SECONDS), self._rows
        # A slice that has gone is forgotten at once, since its successor may get the same names.
        self._rows = {}
        for device in snapshot.devices:
            key = _key(device)
            self._rows[key] = rows = earlier.get(key) or _Rows(step)
            if device.up:
                rows.add(step, device)

    def history_of(self, device: Device) -> History:
        step, since_step = divmod(self._clock(), STEP_SECONDS)
        means = (self._rows.get(_key(device)) or _Rows(0)).until(int(step))
        activity, memory, power = (means[column::_COLUMNS] for column in range(_COLUMNS))
        sizes = tuple(None if math.isnan(e) else round(e) for e in memory)
        is_unified = device.gpu.has_unified_memory
        return History(
            start=round(time.time() - since_step - (STEPS - 1) * STEP_SECONDS, 3),
            step_seconds=STEP_SECONDS,
            activity_ratio=tuple(None if math.isnan(e) else round(e, 3) for e in activity),
            memory_used_bytes=(None,) * len(sizes) if is_unified else sizes,
            unified_memory_used_bytes=sizes if is_unified else None,
            power_watts=tuple(None if math.isnan(e) else round(e, 1) for e in power),
        )


def _key(device: Device) -> object:
    return device.key[0], device.slice and device.slice.identity
