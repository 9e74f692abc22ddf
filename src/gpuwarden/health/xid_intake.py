"""Passes XIDs and the kernel log's other lines on to the tracker, the log and the outputs."""

import logging
from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gpuwarden.health import kernel_log
from gpuwarden.health.actions import Overrides
from gpuwarden.health.kernel_lines import GpuLine, SwitchLine
from gpuwarden.health.tracker import HealthTracker
from gpuwarden.health.xid_deduplicator import NVML, XidDeduplicator
from gpuwarden.model.health import Action, LoggedXid, XidEvent
from gpuwarden.model.rate_limiter import RateLimiter
from gpuwarden.model.sample import Xid

log = logging.getLogger(__name__)

_MAX_EARLY_XIDS = 10_000
# Between the stamps that NVML's event and the kernel's line get for one XID.
_SAME_MOMENT = 2.0


class XidIntake:
    """Counts each XID once, whether NVML, the kernel log or both report it."""

    def __init__(
        self,
        tracker: HealthTracker,
        overrides: Overrides,
        clock: Callable[[], float],
        wall: Callable[[], float],
    ) -> None:
        # Called with each new XID, and after any has been counted.
        self.listeners: list[Callable[[XidEvent], None]] = []
        self.counted: Callable[[], None] = lambda: None
        self._tracker, self._overrides, self._clock, self._wall = tracker, overrides, clock, wall
        # Until the stored state is read: the XIDs to apply again on top of it.
        self._early_xids: deque[Xid] = deque(maxlen=_MAX_EARLY_XIDS)
        self._deduplicator = XidDeduplicator()
        self._log_limiter = RateLimiter(burst=20, period=10)

    def take_events(self, xids: Iterable[Xid]) -> None:
        for xid in xids:
            self._take_xid(self._placed(xid), NVML)
        self.log()

    def take_lines(self, found: kernel_log.NewLines) -> None:
        for uuid, logged in found.xids:
            self._take_logged_xid(uuid, logged)
        for logged in found.unlisted:
            self._tracker.node.take_xid(logged)
            if logged.may_be_fatal:
                action, meaning = self._overrides.xid_rule(logged.code, logged.action)
                title = f"GPU {logged.bus}.0, which NVML does not list,"
                self._announce(XidEvent(title, logged.code, 1, meaning, action, at=logged.at))
        for line, at, may_be_fatal in found.lines:
            self._take_line(line, at, may_be_fatal=may_be_fatal)
        self.log()

    def repeat_early_xids(self) -> None:
        """Count again what came before the stored state, which has just replaced the counts."""
        while self._early_xids:
            self._tracker.take_xid(self._early_xids.popleft(), self._wall() - self._clock())

    def note_repair(self, gpu_uuid: str, *, was_reset: bool) -> None:
        # A reset ends the worker, and with it the events that were still to come.
        self._deduplicator.shorten_window(gpu_uuid, self._clock(), awaits_nvml=not was_reset)

    def note_readings(self) -> None:
        self._deduplicator.note_readings(self._tracker.gpus, self._clock())

    def log(self) -> None:
        """Write as many of the waiting XIDs to the log as its rate allows."""
        while event := self._log_limiter.take(self._clock()):
            log.log(logging.WARNING if event.action.is_fatal else logging.INFO, "%s", event)

    def _placed(self, xid: Xid) -> Xid:
        gpu = self._tracker.gpus.get(xid.gpu_uuid)
        if gpu and gpu.partitioned is False and xid.slice is None:  # then the id means nothing
            return replace(xid, instance_id=None)
        return xid

    def _take_logged_xid(self, gpu_uuid: str, logged: LoggedXid) -> None:
        wall_offset = self._wall() - self._clock()
        at = logged.at - wall_offset
        xid = self._placed(Xid(gpu_uuid, logged.instance_id, logged.code, first=at, at=at))
        # An earlier agent may have had it from NVML, without getting to its line.
        is_counted = logged.is_from_the_past and self._tracker.match_counted(
            gpu_uuid, logged.code, since=logged.at - _SAME_MOMENT
        )
        if not is_counted:
            self._take_xid(xid, kernel_log.SOURCE, logged.action, may_be_fatal=logged.may_be_fatal)
        elif logged.may_be_fatal:
            self._tracker.take_counted_xid(xid, wall_offset)
        if logged.action and logged.may_be_fatal:
            self._tracker.take_logged_action(xid, logged.action, wall_offset)
        # Stamps tell when an XID was counted, by either source. The log has the true order.
        if not logged.is_from_the_past:
            self._tracker.make_latest(xid)
        elif not is_counted:
            self._tracker.place_after_counted(xid)

    def _take_line(self, line: SwitchLine | GpuLine, at: float, *, may_be_fatal: bool) -> None:
        if isinstance(line, GpuLine):
            self._tracker.node.take_gpu_line(line)
        elif self._tracker.node.take_switch_error(line, at, may_be_fatal=may_be_fatal):
            level = logging.WARNING if line.is_fatal else logging.INFO
            log.log(level, "the NVSwitch %s had SXid %d", line.pci_bus_id, line.code)

    def _take_xid(
        self, xid: Xid, source: str, logged: Action | None = None, *, may_be_fatal: bool = True
    ) -> None:
        now, gpu = self._clock(), self._tracker.gpus.get(xid.gpu_uuid)
        count = self._deduplicator.new_among(xid, source, now)
        change = count - xid.count if source == kernel_log.SOURCE else count
        self._tracker.add_unlogged(xid.gpu_uuid, xid.code, change)
        if not count:
            return
        xid, wall_offset = replace(xid, count=count), self._wall() - now
        self._tracker.take_xid(xid, wall_offset, may_be_fatal=may_be_fatal)
        if not self._tracker.is_restored:
            self._early_xids.append(xid)
        self.counted()
        if may_be_fatal:
            title = gpu.gpu.title if gpu else xid.gpu_uuid
            title += "" if xid.instance_id is None else f" slice {xid.instance_id}"
            action, meaning = self._overrides.xid_rule(xid.code, logged)
            origin = xid.gpu_uuid, xid.instance_id, xid.at + wall_offset
            self._announce(XidEvent(title, xid.code, count, meaning, action, *origin))

    def _announce(self, event: XidEvent) -> None:
        for listener in (self._log_limiter.put, *self.listeners):
            listener(event)
