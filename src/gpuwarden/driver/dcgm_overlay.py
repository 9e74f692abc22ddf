"""Puts DCGM's profiling on the devices that NVML cannot profile, as far as it is believable."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState, Slice
from gpuwarden.model.sample import NO_GPM, Outage, Readings, Sample
from gpuwarden.model.snapshot import Device, DeviceKey
from gpuwarden.model.units import Drop

# A new watch costs a window, so a ghost that stays must not cost them all.
_WINDOWS_BETWEEN_WATCHES = 10
# A device that DCGM has not reported after so many windows and seconds is not just warming up.
_WARM_UP_WINDOWS, _WARM_UP_SECONDS = 4, 5.0
_NOT_REPORTED = "DCGM does not report this device; see that its engine runs as root on this node"


@dataclass
class _Memory:
    identity: object
    # Since when NVML has seen this very device, and since when without a process.
    since: float
    idle_since: float = math.inf
    unreported_since: float = math.inf
    busy_seconds: float | None = None
    # The start of the last window whose activity was held back, and of the last proven ghost.
    held_window: float = -math.inf
    ghost_window: float = -math.inf
    watched_anew: float = -math.inf


class DcgmOverlay:
    def __init__(self, interval: float, watch_anew: Callable[[str, int | None], None]) -> None:
        self.dropped = Counter[Drop]()
        self._interval = interval
        self._watch_anew = watch_anew
        self._problem = ""
        self._latest: dict[DeviceKey, tuple[Slice | None, Readings]] = {}
        self._unbooked: dict[DeviceKey, float] = {}
        self._memories: dict[DeviceKey, _Memory] = {}

    def take(self, message: Sample | Outage) -> None:
        self._latest, self._problem = {}, ""
        if isinstance(message, Outage) and not message.is_release:
            self._problem = message.reason
        for report in message.reports if isinstance(message, Sample) else ():
            self.dropped.update(report.dropped)
            self._latest[report.gpu.uuid, None] = (None, report.board)
            for each in report.slices:
                key = report.gpu.uuid, each.slice.instance_id
                self._latest[key] = (each.slice, each.readings)
                self._unbooked[key] = self._unbooked.get(key, 0) + (each.readings.busy_seconds or 0)

    def apply(self, devices: Sequence[Device], *, sees_processes: bool) -> tuple[Device, ...]:
        result = tuple(
            self._profiled(each, sees_processes) if lacks_gpm(each) else each for each in devices
        )
        present = {device.key for device in devices}
        self._memories = {key: each for key, each in self._memories.items() if key in present}
        self._unbooked = {key: each for key, each in self._unbooked.items() if key in present}
        return result

    def _profiled(self, device: Device, sees_processes: bool) -> Device:
        identity, memory = device.slice and device.slice.identity, self._memories.get(device.key)
        if memory is None or memory.identity != identity:
            memory = self._memories[device.key] = _Memory(identity, device.read_until)
        is_idle = sees_processes and device.slice and device.readings.processes == ()
        memory.idle_since = min(memory.idle_since, device.read_until) if is_idle else math.inf
        theirs = self._believed(device, memory)
        own = device.readings
        readings = replace(
            own,
            values=own.values | theirs.values,
            absent={n: why for n, why in own.absent.items() if n not in theirs.values}
            | theirs.absent,
            profiling=theirs.profiling,
            profiling_problem=theirs.profiling_problem,
            window_start=theirs.window_start,
        )
        if not device.slice:  # a whole GPU has its utilisation for busy time
            return replace(device, readings=readings)
        is_measured = catalogue.ENGINE_ACTIVITY in theirs.values
        if is_measured:
            memory.busy_seconds = (memory.busy_seconds or 0) + self._unbooked.pop(device.key, 0)
        busy = round(memory.busy_seconds or 0, 6) if is_measured else None
        return replace(device, readings=readings, busy_seconds=busy)

    def _believed(self, device: Device, memory: _Memory) -> Readings:
        unreported_since, memory.unreported_since = memory.unreported_since, math.inf
        if self._problem:
            return Readings(profiling=ProfilingState.FAILING, profiling_problem=self._problem)
        part, theirs = self._latest.get(device.key, (None, Readings()))
        is_another = part and device.slice and not set(part.uuids) <= set(device.slice.uuids)
        if not theirs.profiling or is_another:
            memory.unreported_since = min(unreported_since, device.read_until)
        if not theirs.profiling or is_another or theirs.window_start < memory.since:
            self._unbooked.pop(device.key, None)
            warm_up = _WARM_UP_WINDOWS * self._interval + _WARM_UP_SECONDS
            if device.read_until > memory.unreported_since + warm_up:
                return Readings(profiling=ProfilingState.FAILING, profiling_problem=_NOT_REPORTED)
            return Readings(profiling=ProfilingState.WARMING)
        # DCGM may not know yet that the GPU is partitioned.
        wanted = {
            n: v for n, v in theirs.values.items() if device.allocatable or not _is_activity(n)
        }
        active = [name for name, value in wanted.items() if _is_activity(name) and value]
        if active and memory.idle_since <= theirs.window_start:
            memory.held_window = theirs.window_start
            # It is held back until NVML has looked again: a job may have begun meanwhile.
            if device.read_from >= theirs.window_start + self._interval:
                self._note_ghost(device, memory, theirs.window_start, len(active))
            why = dict.fromkeys(active, "DCGM reports activity, but it has no process")
            wanted = {name: value for name, value in wanted.items() if name not in active}
            return replace(theirs, values=wanted, absent=theirs.absent | why)
        if memory.idle_since <= memory.held_window:  # no job has come to explain it
            self._unbooked.pop(device.key, None)
        return replace(theirs, values=wanted)

    def _note_ghost(self, device: Device, memory: _Memory, window: float, count: int) -> None:
        self._unbooked.pop(device.key, None)
        if window > memory.ghost_window + self._interval / 2:
            memory.ghost_window = window
            self.dropped[Drop.GHOST] += count
        if window > memory.watched_anew + _WINDOWS_BETWEEN_WATCHES * self._interval:
            memory.watched_anew = window
            self._watch_anew(*device.key)


def lacks_gpm(device: Device) -> bool:
    return device.readings.profiling_problem == NO_GPM


def _is_activity(name: str) -> bool:
    return catalogue.FIELDS[name].is_activity
