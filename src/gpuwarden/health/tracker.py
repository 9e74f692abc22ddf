"""Keeps what has happened to each GPU, and works out each device's health state."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence

from msgspec.structs import replace

from gpuwarden.health import xid_counts
from gpuwarden.health.actions import Overrides
from gpuwarden.health.check_runner import GpuCheckRunner
from gpuwarden.health.file import Loaded
from gpuwarden.health.missing_gpus import bus_of
from gpuwarden.health.node import NodeTracker
from gpuwarden.health.xid_counts import overlaps, slice_ref_of
from gpuwarden.model import catalogue
from gpuwarden.model.checks import Check, NodeState
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.health import Action, GpuHealth, GpuState, HealthState, Issue, StoredIssue
from gpuwarden.model.sample import Readings, Xid
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device
from gpuwarden.model.xids import RECOVERY_XID

# The holders of the fence of a GPU that is being repaired, and of one that waits for that.
REPAIR, WAITING = "repair", "waiting"
# Of the wall clock.
SMALLEST_STEP = 0.1


class HealthTracker:
    """Keeps each GPU's issues and XID counts, without I/O. `wall` is a time on the wall clock."""

    def __init__(
        self,
        checks: Sequence[Check],
        node: NodeTracker,
        overrides: Overrides,
        selector: Selector,
        clock: Callable[[], float],
    ) -> None:
        self.node = node
        self.state = HealthState(node=node.stored)
        # Before `restore`, a device can be unhealthy but not healthy, and has no counts.
        self.is_restored = False
        # By UUID, whether NVML reports the GPU's events.
        self.watching: dict[str, bool] = {}
        # By GPU, what went wrong if a check raised on its last readings.
        self.check_failures: dict[Gpu, str] = {}
        self._checks = GpuCheckRunner(checks, overrides)
        self._clock = clock
        self._overrides = overrides
        self._selector = selector
        # By UUID, the GPUs of the last readings.
        self.gpus: dict[str, GpuState] = {}
        # By index, the GPUs that have never given their UUID. Nothing of theirs is stored.
        self._nameless: dict[int, GpuHealth] = defaultdict(GpuHealth)
        self._counted_before: dict[tuple[str, int], float] = {}
        self._unlogged_before: dict[str, dict[int, int]] = {}
        # By UUID and code, the wall time of the last fatal XID that the counts do not show as such.
        self._logged_fatal: dict[tuple[str, int], float] = {}
        self._last_wall = math.inf
        self._last_slice_xid: dict[str, float] = {}
        # By UUID, who keeps new work off the GPU. A fence does not change its health.
        self.fences: dict[str, set[str]] = defaultdict(set)

    def health_of(self, gpu_uuid: str) -> GpuHealth:
        """Return what is stored about a GPU, which is empty at first."""
        return self.state.gpus.get(gpu_uuid) or self.state.gpus.setdefault(gpu_uuid, GpuHealth())

    def take_xid(self, xid: Xid, wall_offset: float, *, may_be_fatal: bool = True) -> None:
        """Count an XID, and add an issue if it is serious. `wall_offset` gives its wall time."""
        health = self.health_of(xid.gpu_uuid)
        ref = slice_ref_of(xid, self.gpus.get(xid.gpu_uuid))
        if ref:
            self._last_slice_xid[xid.gpu_uuid] = xid.at
        xid_counts.count(health, ref, xid.code, xid.count, xid.at + wall_offset)
        if may_be_fatal:
            action = self._overrides.xid_rule(xid.code).action
            self._add_xid_issue(xid, action, wall_offset, has_logged_action=False)

    def take_counted_xid(self, xid: Xid, wall_offset: float) -> None:
        """Note a line that an earlier agent seems to have counted. It may be a repeat."""
        if self._overrides.xid_rule(xid.code).action.is_fatal:
            self._logged_fatal[xid.gpu_uuid, xid.code] = xid.at + wall_offset

    def take_logged_action(self, xid: Xid, logged: Action, wall_offset: float) -> None:
        """Act on what an XID's line calls for, whichever source has counted that XID."""
        if xid.code in self._overrides.xids:
            return
        health = self.health_of(xid.gpu_uuid)
        if xid.code == RECOVERY_XID:  # each of these lines replaces the last
            health.issues = [e for e in health.issues if e.xid != xid.code or e.action is logged]
        if logged.is_fatal:
            self._logged_fatal[xid.gpu_uuid, xid.code] = xid.at + wall_offset
        else:
            self._logged_fatal.pop((xid.gpu_uuid, xid.code), None)
        self._add_xid_issue(xid, logged, wall_offset, has_logged_action=True)

    def _add_xid_issue(
        self, xid: Xid, action: Action, wall_offset: float, *, has_logged_action: bool
    ) -> None:
        health = self.health_of(xid.gpu_uuid)
        ref = slice_ref_of(xid, self.gpus.get(xid.gpu_uuid))
        is_known = any((each.xid, each.slice) == (xid.code, ref) for each in health.issues)
        # A wall clock that was set back must not excuse an XID of this moment.
        is_cleared = xid.at + wall_offset < health.cleared_at <= self._last_wall
        if action.needs_operator and not (is_known or is_cleared):
            issue = StoredIssue(f"xid_{xid.code}", action, xid.first + wall_offset, xid.code, ref)
            health.issues.append(replace(issue, has_logged_action=has_logged_action))

    def make_latest(self, xid: Xid) -> None:
        """Note that an XID which is already counted came after all others."""
        if counts := self.health_of(xid.gpu_uuid).counts:
            self._move_up(xid, counts[-1].last)

    def place_after_counted(self, xid: Xid) -> None:
        """Order an XID from the log's past after those that earlier agents have counted.

        They may have dated theirs late, as after a freeze. If any of theirs still lacks its line,
        that line may follow, and the times stay as they are.
        """
        uuid, unlogged = xid.gpu_uuid, self._unlogged_before.get(xid.gpu_uuid, {})
        counted = {code: at for (gpu, code), at in self._counted_before.items() if gpu == uuid}
        if counted and all(unlogged.get(code) == 0 for code in counted):
            self._move_up(xid, max(counted.values()))

    def _move_up(self, xid: Xid, last: float) -> None:
        ref = slice_ref_of(xid, self.gpus.get(xid.gpu_uuid))
        health = self.health_of(xid.gpu_uuid)
        if any((each.slice, each.xid) == (ref, xid.code) for each in health.counts):
            xid_counts.count(health, ref, xid.code, 0, last)

    def move_times(self, seconds: float) -> None:
        """Shift the stored times after the wall clock was set, so that they keep their age."""
        self.node.move_times(seconds)
        unlisted = (each.health for each in self.state.node.unlisted.values())
        for health in (*self.state.gpus.values(), *unlisted):
            health.issues = [replace(e, since=e.since + seconds) for e in health.issues]
            health.cleared_at += seconds if health.cleared_at else 0.0
            for entry in health.counts:
                entry.last += seconds
        self.state.unplaced = [replace(e, at=e.at + seconds) for e in self.state.unplaced]
        self._counted_before = {key: at + seconds for key, at in self._counted_before.items()}
        self._logged_fatal = {key: at + seconds for key, at in self._logged_fatal.items()}
        self._last_wall += seconds

    def restore(self, loaded: Loaded, wall: float, booted_at: float) -> None:
        """Replace the state with an earlier agent's, shifted to the present wall clock."""
        stored, earlier_boot = loaded
        if earlier_boot:
            stored.node = self.node.after_reboot(earlier_boot.node)
            for uuid, health in earlier_boot.gpus.items():
                if lasting := self._checks.lasting(health.issues):
                    stored.gpus[uuid] = GpuHealth(lasting)
        self.node.stored, self.node.is_restored = stored.node, True
        for uuid, health in self.state.gpus.items():
            kept = stored.gpus.setdefault(uuid, GpuHealth())
            kept.setup = health.setup or kept.setup
        self.state, self.is_restored = stored, True
        self._counted_before = {
            (uuid, each.xid): each.last
            for uuid, health in stored.gpus.items()
            for each in health.counts
        }
        self._unlogged_before = {uuid: dict(each.unlogged) for uuid, each in stored.gpus.items()}
        if stored.booted_at is not None and abs(booted_at - stored.booted_at) > SMALLEST_STEP:
            self.move_times(booted_at - stored.booted_at)
        stored.booted_at = booted_at
        # An earlier release did not store that. The clock was then set back by this much at least.
        self.move_times(min(0.0, wall - max(self._counted_before.values(), default=wall)))

    def add_unlogged(self, gpu_uuid: str, code: int, change: int) -> None:
        """Keep track of how many counted XIDs still lack their lines, for the next agent."""
        unlogged = self.health_of(gpu_uuid).unlogged
        unlogged[code] = max(0, unlogged.get(code, 0) + change)

    def match_counted(self, gpu_uuid: str, code: int, since: float) -> bool:
        """Match a line to an XID that an earlier agent counted at that time or later, if any."""
        if self._counted_before.get((gpu_uuid, code), -math.inf) < since:
            return False
        unlogged = self._unlogged_before.get(gpu_uuid, {})
        if code not in unlogged:  # an earlier release did not store that
            return True
        if not unlogged[code]:
            return False
        unlogged[code] -= 1
        self.add_unlogged(gpu_uuid, code, -1)
        return True

    def merge(self, theirs: HealthState, written_at: float) -> None:
        """Adopt another process's state, but keep the issues that began after it was written."""
        for uuid, health in theirs.gpus.items():
            ours = self.health_of(uuid)
            known = {(each.reason, each.slice) for each in health.issues}
            later = (each for each in ours.issues if each.since > written_at)
            ours.issues = health.issues + [e for e in later if (e.reason, e.slice) not in known]
            ours.cleared_at = max(ours.cleared_at, health.cleared_at)
            ours.accepted_ecc_errors, ours.notes = health.accepted_ecc_errors, health.notes

    def take_node(self, node: NodeState, wall: float) -> None:
        """Follow each GPU's layout, and run the checks on the readings."""
        self.gpus, self.check_failures, self._last_wall, now = {}, {}, wall, self._clock()
        fenced = frozenset(uuid for uuid, holders in self.fences.items() if REPAIR in holders)
        self._adopt_unlisted(node.known)
        node = self.node.update(replace(node, under_repair=fenced), now, wall)
        failure_of_all = self._checks.compare(node, now)
        for gpu in node.gpus:
            if uuid := gpu.gpu.uuid:
                self.gpus[uuid] = gpu
                health = self.health_of(uuid)
                is_current = gpu.layout_read_from > self._last_slice_xid.get(uuid, -math.inf)
                is_watched = self._selector.watches_board(gpu.gpu)
                xid_counts.follow_layout(
                    health, gpu.slices, is_current=is_current, gpu_has_series=is_watched
                )
            else:
                health = self._nameless[gpu.gpu.index]
            failure = self._checks.update(gpu, health, now, wall, self.is_restored)
            if failure := failure or failure_of_all:
                self.check_failures[gpu.gpu] = failure
            _drop_logged_recovery(health)

    def _adopt_unlisted(self, known: Sequence[Gpu]) -> None:
        """Give each GPU that NVML has come to list the XIDs that it had before."""
        unlisted = self.state.node.unlisted
        for gpu in known if unlisted else ():
            if gpu.uuid and (entry := unlisted.pop(bus_of(gpu.pci_bus_id), None)):
                health = self.health_of(gpu.uuid)
                reasons = {each.reason for each in health.issues}
                health.issues += [e for e in entry.health.issues if e.reason not in reasons]
                for each in entry.health.counts:
                    xid_counts.count(health, None, each.xid, each.count, each.last)

    def add_issue(self, gpu_uuid: str, issue: Issue) -> None:
        """Keep an issue that no check looks for, until the GPU is cleared or reset."""
        self.remove_issues(gpu_uuid, (issue.reason,))
        stored = StoredIssue(issue.reason, issue.action, issue.since)
        stored = replace(stored, meaning=issue.meaning, remedy=issue.remedy)
        self.health_of(gpu_uuid).issues.append(stored)

    def remove_issues(self, gpu_uuid: str, reasons: Container[str]) -> None:
        health = self.health_of(gpu_uuid)
        health.issues = [each for each in health.issues if each.reason not in reasons]

    def fatal_xids(self, gpu_uuid: str, since: float) -> list[int]:
        """List the fatal XIDs that the GPU has had since that wall time."""
        health = self.health_of(gpu_uuid)
        codes = {each.xid for each in health.counts if each.last > since}
        # The counts of a slice go with it, but its issues stay.
        issues = (each for each in health.issues if not each.is_from_earlier_boot)
        codes.update(each.xid for each in issues if each.xid is not None and each.since > since)
        fatal = {code for code in codes if self._overrides.xid_rule(code).action.is_fatal}
        logged = (key for key, at in self._logged_fatal.items() if at > since)
        return sorted(fatal.union(code for uuid, code in logged if uuid == gpu_uuid))

    def clear(self, gpu_uuid: str, wall: float, *, was_reset: bool = False) -> None:
        """Remove the GPU's issues, apart from those that a check still finds."""
        health, gpu = self.health_of(gpu_uuid), self.gpus.get(gpu_uuid)
        health.cleared_at = wall
        self._checks.clear(gpu, health, self._clock(), was_reset=was_reset)

    def issues_of_gpu(self, gpu_uuid: str) -> list[Issue]:
        """List the issues of a GPU and of its slices."""
        index = self.gpus[gpu_uuid].gpu.index if gpu_uuid in self.gpus else gpu_uuid
        return self._checks.describe(self.health_of(gpu_uuid).issues, index)

    def last_xid(self, gpu_uuid: str) -> int | None:
        counts = self.health_of(gpu_uuid).counts if gpu_uuid else []
        return counts[-1].xid if counts else None

    def with_health(self, device: Device) -> Device:
        """Return the device with its health state, issues, XIDs and fence."""
        uuid, part, gpu = device.gpu.uuid, device.slice, self.gpus.get(device.gpu.uuid)
        health = self.health_of(uuid) if uuid else self._nameless[device.gpu.index]
        stands_for_gpu = part is not None and not self._selector.watches_board(device.gpu)
        issues = self._issues_of(health, device, gpu)
        is_known = device.up or (gpu and gpu.status is Status.RELEASED)
        if self.check_failures and device.gpu in self.check_failures:
            is_known = False
        is_unhealthy = bool(issues) and any(issue.action.is_fatal for issue in issues)
        if holders := self.fences.get(uuid):
            is_by_repair = REPAIR in holders or WAITING in holders
            device = replace(device, fenced=True, is_fenced_by_repair=is_by_repair)
        if not self.is_restored:
            healthy = False if is_unhealthy else None
            return replace(device, healthy=healthy, issues=issues)
        xids = seen = xid_counts.counts_of(health, part, with_gpus=part is None or stands_for_gpu)
        xids_of_gpu = device.xids_of_gpu
        if stands_for_gpu:
            xids = xid_counts.counts_of(health, part, with_gpus=False)
            xids_of_gpu = xid_counts.counts_of(health, None, with_gpus=True)
        return replace(
            device,
            readings=self._with_last_xid(device, seen[-1].code if seen else None),
            healthy=False if is_unhealthy else True if is_known else None,
            issues=issues,
            xids=xids,
            xids_of_gpu=xids_of_gpu,
            figures=self._checks.figures(gpu) if gpu and device.up and not part else None,
        )

    def _with_last_xid(self, device: Device, code: int | None) -> Readings:
        """Add the last XID to the readings. A GPU that is down keeps it, as the likely cause."""
        readings, part, watching = device.readings, device.slice, self.watching.get(device.gpu.uuid)
        # Without the privilege that placements need, NVML silently withholds a slice's events.
        if code is None and device.up and watching and (part is None or part.placement):
            code = 0
        if code is not None:
            return replace(readings, values=readings.values | {catalogue.LAST_XID: code})
        if device.up and watching is None and part is None:
            why = {catalogue.LAST_XID: "NVML reports no XID events for this device"}
            return replace(readings, absent=readings.absent | why)
        return readings

    def _issues_of(
        self, health: GpuHealth, device: Device, gpu: GpuState | None
    ) -> tuple[Issue, ...]:
        if not health.issues:
            return ()
        part = device.slice
        # A slice's fault shows on the GPU while no slice has it, so that it is not lost from sight.
        slices = [part] if part else gpu.slices if gpu else ()
        own = [
            each
            for each in health.issues
            if each.slice is None
            or any(overlaps(each.slice, other) for other in slices) == (part is not None)
        ]
        of_gpu = {each.reason for each in own if each.slice is None}
        return tuple(
            replace(issue, inherited=part is not None and issue.reason in of_gpu)
            for issue in self._checks.describe(own, device.gpu.index)
        )


def _drop_logged_recovery(health: GpuHealth) -> None:
    """Leave a recovery action to the driver once it reports the same, since it also ends it."""
    asked = [each.action for each in health.issues if each.reason == "recovery_action"]
    if asked:
        health.issues = [
            each
            for each in health.issues
            if not (each.has_logged_action and each.xid == RECOVERY_XID and each.action in asked)
        ]
