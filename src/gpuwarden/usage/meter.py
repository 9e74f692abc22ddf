"""Works out what a device did between two readings, and how much of that is one owner's."""

from collections.abc import Mapping

from msgspec import Struct

from gpuwarden.model import catalogue
from gpuwarden.model.snapshot import Device

# A reading that follows a change of hands later than this is no help in dividing the window.
_LONGEST_DOUBT = 3.0
_ROUNDING = 1e-6


class Reading(Struct, frozen=True, gc=False):
    """One reading of a device. Its counters and values are None where they were not measured."""

    identity: object
    began: float
    at: float
    busy_seconds: float | None
    measured_seconds: float
    # When the profiled values began, which is earlier than the last reading if DCGM gives them.
    profiled_from: float
    # The part of `measured_seconds` that this reading has added.
    added_seconds: float
    utilisation: float | None
    # Of the whole GPU.
    joules: float | None
    watts: float | None
    throttled_seconds: Mapping[str, float]
    pids: frozenset[int] | None
    is_free: bool

    @classmethod
    def of(cls, device: Device, throttled_seconds: Mapping[str, float]) -> "Reading":
        readings, millijoules = device.readings, device.board.number(catalogue.ENERGY)
        percent, processes = readings.number(catalogue.UTILISATION), readings.processes
        # Some schedulers never tell that a device is free.
        is_unused = device.allocated is False or (device.allocated is None and processes == ())
        return cls(
            identity=device.slice and device.slice.identity,
            began=device.read_from,
            at=device.read_until,
            busy_seconds=device.busy_seconds,
            measured_seconds=device.measured_seconds,
            profiled_from=readings.window_start,
            added_seconds=readings.measured_seconds,
            utilisation=None if percent is None else percent / 100,
            joules=None if millijoules is None else millijoules / 1000,
            watts=device.board.number(catalogue.POWER),
            throttled_seconds=throttled_seconds,
            pids=None if processes is None else frozenset([each.pid for each in processes]),
            is_free=is_unused and not device.owners,
        )


class Use(Struct, frozen=True, gc=False):
    """Seconds of one device, and the energy of its whole GPU."""

    measured: float = 0.0
    busy: float = 0.0
    joules: float | None = None


class Window:
    """The time between two readings of the same device."""

    __slots__ = ("first", "last", "seconds", "throttled", "whole")

    def __init__(self, first: Reading, last: Reading) -> None:
        self.first, self.last, self.seconds = first, last, last.at - first.at
        self.whole, self.throttled = self._whole(), self._throttled()

    def _whole(self) -> Use:
        first, last = self.first, self.last
        joules = None
        # The counter starts again when the GPU is reset.
        if first.joules is not None and last.joules is not None and last.joules >= first.joules:
            joules = last.joules - first.joules
        measured = last.measured_seconds - first.measured_seconds
        # The busy counter is absent until it has measured something, and while it measures nothing.
        is_known = first.busy_seconds is not None or not first.measured_seconds
        if measured <= 0 or last.busy_seconds is None or not is_known:
            return Use(joules=joules)
        busy = last.busy_seconds - (first.busy_seconds or 0.0)
        return Use(measured, min(max(busy, 0.0), measured), joules)

    def _throttled(self) -> dict[str, float]:
        before = self.first.throttled_seconds
        return {
            reason: seconds - before[reason]
            for reason, seconds in self.last.throttled_seconds.items()
            if seconds > before.get(reason, seconds)
        }

    def after(self, moment: float) -> Use:
        """Return the use of an owner that got a free device at `moment`."""
        own = self.last.at - max(moment, self.first.at)
        if own <= 0 or not self.first.is_free:
            return Use()
        whole = self.whole
        joules = _less(whole.joules, self.first.watts, self.seconds - own)
        if not (span := self._summed_span()):
            return self._sampled(self.last.utilisation, own, joules)
        measured = max(span[1] - max(moment, span[0]), 0.0)
        return Use(measured, min(whole.busy, measured), joules)

    def before(self, earliest: float, latest: float) -> Use:
        """Return the use of an owner that left between two moments.

        If the device has a new owner, the most that this can have used is taken off, and the
        old one counts as measured for that much less.
        """
        whole, end = self.whole, self.last.at
        if self.last.is_free:
            left, watts = min((earliest + latest) / 2, end), self.last.watts
        else:
            left = min(earliest, end)
            watts = self.last.watts and max(self.last.watts, (whole.joules or 0) / self.seconds)
        if (own := left - self.first.at) <= 0:
            return Use()
        is_clear = self.last.is_free or end - left <= _LONGEST_DOUBT
        joules = _less(whole.joules, watts, end - left) if is_clear else None
        if not (span := self._summed_span()):
            return self._sampled(self.first.utilisation, own, joules)
        own = min(left, span[1]) - span[0]
        doubt = 0.0 if self.last.is_free else max(span[1] - left, 0.0)
        measured = max(own - doubt, 0.0) if whole.busy else own
        return Use(measured, min(max(whole.busy - doubt, 0.0), measured), joules)

    def _summed_span(self) -> tuple[float, float] | None:
        """Return from when to when the GPU has added up this window's busy time, if it has.

        A slow reading ends long after its sample, and a late cycle skips readings.
        """
        end = self.last.profiled_from + self.last.added_seconds
        start = end - self.whole.measured
        fits = self.first.began - _ROUNDING <= start <= self.first.at + _ROUNDING
        return (start, end) if fits and self.whole.measured > 0 else None

    def _sampled(self, utilisation: float | None, seconds: float, joules: float | None) -> Use:
        """Let a sample stand for some seconds, unless the readings were too far apart to count."""
        if utilisation is None or not self.whole.measured:
            return Use(joules=joules)
        return Use(seconds, utilisation * seconds, joules)


def _less(joules: float | None, watts: float | None, seconds: float) -> float | None:
    """Take the energy of some seconds off."""
    if joules is None or (watts is None and seconds > 0):
        return None
    return max(joules - (watts or 0.0) * seconds, 0.0)
