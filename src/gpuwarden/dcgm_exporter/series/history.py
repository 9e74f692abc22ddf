"""Remembers the recent XIDs and readings."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from gpuwarden.dcgm_exporter.series.derived import CLOCK_REASONS, GROWING
from gpuwarden.model.health import XidCount
from gpuwarden.model.snapshot import Device, DeviceKey

# As long as DCGM keeps its samples, which caps dcgm-exporter's windows too.
_KEPT_SECONDS = 600.0
# In the order of their bits.
_CLOCK_EVENTS = (
    *("gpu_idle", "clocks_setting", "power_cap", "hw_slowdown", "sync_boost", "sw_thermal"),
    *("hw_thermal", "hw_power_brake", "display_clocks"),
)


class _Reading(NamedTuple):
    at: float
    values: dict[str, int]


class RecentHistory:
    """The last ten minutes of each GPU. Times are on the wall clock."""

    def __init__(self, began: float) -> None:
        self._began = self._now = began
        self._xid_totals: dict[tuple[DeviceKey, int], int] = {}
        self._xids: dict[DeviceKey, deque[XidCount]] = defaultdict(deque)
        self._readings: dict[str, deque[_Reading]] = defaultdict(deque)
        self.clock_totals: dict[str, Counter[str]] = defaultdict(Counter)

    def take(self, devices: Sequence[Device], now: float) -> None:
        """Record the new XIDs and readings of one snapshot."""
        self._now = now
        totals: dict[DeviceKey, Sequence[XidCount]] = {}
        for device in devices:
            totals[device.key] = device.xids
            if device.xids_of_gpu:
                totals[device.key[0], None] = device.xids_of_gpu
            self._take_reading(device)
        for key, counts in totals.items():
            for each in counts:
                self._take_xid(key, each)
        # A new slice with the id of an old one starts from zero.
        present = {(key, each.code) for key, counts in totals.items() for each in counts}
        self._xid_totals = {key: n for key, n in self._xid_totals.items() if key in present}
        for key in [key for key in self._xids if not totals.get(key)]:
            del self._xids[key]

    def xids(self, device: Device, seconds: float) -> Counter[int]:
        """Count the XIDs of the last seconds by code. A slice also gets those of its GPU."""
        found = Counter[int]()
        for key in {device.key, (device.key[0], None)}:
            for each in self._xids.get(key, ()):
                if self._is_within(each.last, seconds):
                    found[each.code] += each.count
        return found

    def clock_events(self, uuid: str, seconds: float, period: float = 0) -> Counter[str]:
        """Count the readings of the last seconds that had each clock event, one in each period."""
        spaced = {e.at // period if period else e.at: e for e in reversed(self._readings[uuid])}
        readings = (each for each in spaced.values() if self._is_within(each.at, seconds))
        return Counter(event for reading in readings for event in _events_in(reading))

    def growth(self, uuid: str, field: str) -> float:
        """Give a counter's growth per minute, over the last minute or else two readings."""
        readings = self._readings[uuid]
        recent = list(takewhile(lambda each: self._is_within(each.at, 60), reversed(readings)))
        recent = recent if len(recent) > 1 else list(islice(reversed(readings), 2))
        recent = [each for each in recent if field in each.values]
        if len(recent) < 2:
            return 0
        last, first = recent[0], recent[-1]
        return (last.values[field] - first.values[field]) * 60 / max(60, last.at - first.at)

    def _is_within(self, moment: float, seconds: float) -> bool:
        return self._now - moment <= min(seconds, _KEPT_SECONDS)

    def _take_xid(self, key: DeviceKey, total: XidCount) -> None:
        known = self._xid_totals.get((key, total.code))
        if known is None or known > total.count:
            # Of those before the start, only the last one's time is known.
            known = total.count - 1 if total.last < self._began else 0
        self._xid_totals[key, total.code] = total.count
        events = self._xids[key]
        if total.count > known:
            events.append(XidCount(total.code, total.count - known, total.last))
        while events and not self._is_within(events[0].last, _KEPT_SECONDS):
            events.popleft()

    def _take_reading(self, device: Device) -> None:
        readings, board = self._readings[device.gpu.uuid], device.board.values
        if device.read_at is None or (readings and abs(readings[-1].at - device.read_at) < 0.1):
            return
        values = {n: v for n in (CLOCK_REASONS, *GROWING) if isinstance(v := board.get(n), int)}
        reading = _Reading(device.read_at, values)
        if readings and CLOCK_REASONS in readings[-1].values:
            begun = _events_in(reading) - _events_in(readings[-1])
            self.clock_totals[device.gpu.uuid].update(begun)
        readings.append(reading)
        while len(readings) > 2 and not self._is_within(readings[0].at, _KEPT_SECONDS):
            readings.popleft()


def _events_in(reading: _Reading) -> set[str]:
    bits = reading.values.get(CLOCK_REASONS, 0)
    return {event for bit, event in enumerate(_CLOCK_EVENTS) if bits >> bit & 1}
