"""Adds DCGM's profiling to the devices that NVML cannot profile, unless NVML contradicts it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState, Slice
from gpuwarden.model.sample import DCGM_FALSE_ACTIVITY, NO_GPM, Outage, Readings, Sample
from gpuwarden.model.snapshot import Device, DeviceKey
from gpuwarden.model.units import Drop

# A "ghost" is activity that DCGM reports on a slice without a process. A new watch may end it, but
# costs a window, so a ghost that stays must not cost them all.
_WINDOWS_BETWEEN_WATCHES = 10
# A device that DCGM has not reported after so many windows and seconds is not just warming up.
_WARM_UP_WINDOWS, _WARM_UP_SECONDS = 4, 5.0
_NOT_REPORTED = "DCGM does not report this device; see that its engine runs as root on this node"


@dataclass
class _DeviceHistory:
    identity: object
    # Since when NVML has seen this very device, and since when without a process.
    since: float
    idle_since: float = math.inf
    unreported_since: float = math.inf
    busy_seconds: float = 0
    measured_seconds: float = 0
    # The start of the last window whose activity was held back, and of the last proven ghost.
    held_window: float = -math.inf
    ghost_window: float = -math.inf
    watch_restarted: float = -math.inf
    # DCGM's own identity of the slice, once NVML has seen the device after a window of it began.
    confirmed: object = None


class DcgmOverlay:
    """Keeps DCGM's latest readings, and merges them into NVML's devices."""

    def __init__(self, interval: float, restart_watch: Callable[[str, int | None], None]) -> None:
        self.dropped = Counter[Drop]()
        self._interval = interval
        self._restart_watch = restart_watch
        self._problem = ""
        self._latest: dict[DeviceKey, tuple[Slice | None, Readings]] = {}
        # The busy and the measured seconds that no device has got yet.
        self._pending_busy: dict[DeviceKey, tuple[float, float]] = {}
        self._histories: dict[DeviceKey, _DeviceHistory] = {}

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
                busy, measured = self._pending_busy.get(key, (0, 0))
                busy += each.readings.busy_seconds or 0
                self._pending_busy[key] = busy, measured + each.readings.measured_seconds

    def apply(self, devices: Sequence[Device], *, sees_processes: bool) -> tuple[Device, ...]:
        """Add the values. Ghosts are only detected if NVML's lists of processes are complete."""
        result = tuple(
            self._profiled(each, sees_processes) if lacks_gpm(each) else each for each in devices
        )
        present = {device.key for device in devices}
        self._histories = {key: each for key, each in self._histories.items() if key in present}
        for key in self._pending_busy.keys() - present:
            del self._pending_busy[key]
        return result

    def _profiled(self, device: Device, sees_processes: bool) -> Device:
        identity, history = device.slice and device.slice.identity, self._histories.get(device.key)
        if history is None or history.identity != identity:
            history = self._histories[device.key] = _DeviceHistory(identity, device.read_until)
        is_idle = sees_processes and device.slice and device.readings.processes == ()
        history.idle_since = min(history.idle_since, device.read_until) if is_idle else math.inf
        dcgm = self._accepted(device, history)
        own = device.readings
        readings = replace(
            own,
            values=own.values | dcgm.values,
            absent={n: why for n, why in own.absent.items() if n not in dcgm.values} | dcgm.absent,
            profiling=dcgm.profiling,
            profiling_problem=dcgm.profiling_problem,
            window_start=dcgm.window_start,
        )
        if not device.slice:  # a whole GPU has its utilisation for busy time
            return replace(device, readings=readings)
        total = None
        if catalogue.ENGINE_ACTIVITY in dcgm.values:
            busy, measured = self._pending_busy.pop(device.key, (0, 0))
            history.busy_seconds += busy
            history.measured_seconds += measured
            total = round(history.busy_seconds, 6)
        return replace(
            device,
            readings=readings,
            busy_seconds=total,
            measured_seconds=history.measured_seconds,
            profiled_at=dcgm.window_start + self._interval if dcgm.values else 0.0,
        )

    def _accepted(self, device: Device, history: _DeviceHistory) -> Readings:
        unreported_since, history.unreported_since = history.unreported_since, math.inf
        if self._problem:
            return Readings(profiling=ProfilingState.FAILING, profiling_problem=self._problem)
        part, dcgm = self._latest.get(device.key, (None, Readings()))
        is_another = part and device.slice and not set(part.uuids) <= set(device.slice.uuids)
        if part and dcgm.window_start <= device.read_until:
            history.confirmed = part.identity
        elif part and dcgm.values and part.identity != history.confirmed:
            # It may be a successor with the same id and UUID. The two libraries' names differ.
            return Readings(profiling=ProfilingState.WARMING)
        if not dcgm.profiling or is_another:
            history.unreported_since = min(unreported_since, device.read_until)
        if not dcgm.profiling or is_another or dcgm.window_start < history.since:
            self._pending_busy.pop(device.key, None)
            warm_up = _WARM_UP_WINDOWS * self._interval + _WARM_UP_SECONDS
            if device.read_until > history.unreported_since + warm_up:
                return Readings(profiling=ProfilingState.FAILING, profiling_problem=_NOT_REPORTED)
            return Readings(profiling=ProfilingState.WARMING)
        # DCGM may not know yet that the GPU is partitioned.
        wanted = {n: v for n, v in dcgm.values.items() if device.allocatable or not _is_activity(n)}
        active = [name for name, value in wanted.items() if _is_activity(name) and value]
        if active and history.idle_since <= dcgm.window_start:
            history.held_window = dcgm.window_start
            # It is held back until NVML has looked again: a job may have begun meanwhile.
            if device.read_from >= dcgm.window_start + self._interval:
                self._note_ghost(device, history, dcgm.window_start, len(active))
            why = dict.fromkeys(active, DCGM_FALSE_ACTIVITY)
            wanted = {name: value for name, value in wanted.items() if name not in active}
            return replace(dcgm, values=wanted, absent=dcgm.absent | why)
        if history.idle_since <= history.held_window:  # no job has come to explain it
            self._pending_busy.pop(device.key, None)
        return replace(dcgm, values=wanted)

    def _note_ghost(
        self, device: Device, history: _DeviceHistory, window: float, count: int
    ) -> None:
        self._pending_busy.pop(device.key, None)
        if window > history.ghost_window + self._interval / 2:
            history.ghost_window = window
            self.dropped[Drop.GHOST] += count
        if window > history.watch_restarted + _WINDOWS_BETWEEN_WATCHES * self._interval:
            history.watch_restarted = window
            self._restart_watch(*device.key)


def lacks_gpm(device: Device) -> bool:
    return device.readings.profiling_problem == NO_GPM


def _is_activity(name: str) -> bool:
    return catalogue.FIELDS[name].is_activity
