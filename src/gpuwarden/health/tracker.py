"""Keeps what has happened to each GPU, and puts the verdicts on the devices."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuwarden.health import xid_counts
from gpuwarden.health.check_runner import CheckRunner
from gpuwarden.health.slice_refs import mark_of, overlaps
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.health import (
    Check,
    Fault,
    GpuHealth,
    GpuState,
    HealthState,
    Issue,
    StoredIssue,
)
from gpuwarden.model.sample import Readings, Xid
from gpuwarden.model.selector import Selector
from gpuwarden.model.setups import Setup
from gpuwarden.model.snapshot import Device
from gpuwarden.model.xids import XidRule, rule_for


class HealthTracker:
    """`wall` arguments are times on the wall clock."""

    def __init__(
        self,
        checks: Sequence[Check],
        overrides: Mapping[int, XidRule],
        selector: Selector,
        clock: Callable[[], float],
    ) -> None:
        self.state = HealthState()
        # Before `restore` it can condemn a device, but knows no counts and calls none healthy.
        self.is_restored = False
        # By UUID, whether NVML passes on the GPU's events.
        self.watching: dict[str, bool] = {}
        # By GPU, what went wrong if a check raised on its last readings.
        self.check_failures: dict[Gpu, str] = {}
        self._checks = CheckRunner(checks)
        self._clock = clock
        self._overrides = overrides
        self._selector = selector
        self._boards: dict[str, GpuState] = {}
        # By index, the GPUs that have never given their UUID. Nothing of theirs is stored.
        self._nameless: dict[int, GpuHealth] = defaultdict(GpuHealth)
        self._heard_before: dict[tuple[str, int], float] = {}
        self._last_wall = math.inf
        self._last_slice_xid: dict[str, float] = {}
        self._fences: dict[str, set[str]] = defaultdict(set)

    @property
    def boards(self) -> Iterable[GpuState]:
        return self._boards.values()

    def board(self, gpu_uuid: str) -> GpuState | None:
        return self._boards.get(gpu_uuid)

    def take_xid(self, xid: Xid, wall_offset: float, *, may_be_fatal: bool = True) -> XidRule:
        """`wall_offset` is how far the wall clock is ahead of the XID's."""
        health = self._health_of(xid.gpu_uuid)
        mark = mark_of(xid, self._boards.get(xid.gpu_uuid))
        if mark:
            self._last_slice_xid[xid.gpu_uuid] = xid.at
        xid_counts.count(health, mark, xid.code, xid.count, xid.at + wall_offset)
        rule = rule_for(xid.code, self._overrides)
        is_known = any((each.xid, each.slice) == (xid.code, mark) for each in health.issues)
        # A wall clock that was set back must not excuse an XID of this moment.
        is_cleared = xid.at + wall_offset < health.cleared_at <= self._last_wall
        if may_be_fatal and rule.action.is_fatal and not (is_known or is_cleared):
            since = xid.first + wall_offset
            health.issues.append(StoredIssue(f"xid_{xid.code}", rule.action, since, xid.code, mark))
        return rule

    def make_latest(self, xid: Xid) -> None:
        """It is counted already, and came after all others."""
        mark = mark_of(xid, self._boards.get(xid.gpu_uuid))
        xid_counts.make_latest(self._health_of(xid.gpu_uuid), mark, xid.code)

    def move_times(self, seconds: float) -> None:
        """The wall clock was set. What is stored must keep its age, or the future hides news."""
        for health in self.state.gpus.values():
            health.issues = [replace(e, since=e.since + seconds) for e in health.issues]
            health.cleared_at += seconds if health.cleared_at else 0.0
            for entry in health.counts:
                entry.last += seconds
        self.state.unplaced = [replace(e, at=e.at + seconds) for e in self.state.unplaced]
        self._heard_before = {key: at + seconds for key, at in self._heard_before.items()}
        self._last_wall += seconds

    def restore(self, stored: HealthState, wall: float) -> None:
        """Replace the state with an earlier agent's, shifted so that none of it lies ahead."""
        for uuid, health in self.state.gpus.items():
            kept = stored.gpus.setdefault(uuid, GpuHealth())
            kept.setup = health.setup or kept.setup
        self.state, self.is_restored = stored, True
        self._heard_before = {
            (uuid, each.xid): each.last
            for uuid, health in stored.gpus.items()
            for each in health.counts
        }
        # The clock may have been set back while no agent ran, by this much at least.
        self.move_times(min(0.0, wall - max(self._heard_before.values(), default=wall)))

    def had_heard(self, gpu_uuid: str, code: int, since: float) -> bool:
        """Whether an earlier agent counted that XID at that time or later."""
        return self._heard_before.get((gpu_uuid, code), -math.inf) >= since

    def merge(self, theirs: HealthState, written_at: float) -> None:
        """Another process's word stands, apart from what has happened since it wrote."""
        for uuid, health in theirs.gpus.items():
            ours = self._health_of(uuid)
            known = {(each.reason, each.slice) for each in health.issues}
            later = (each for each in ours.issues if each.since > written_at)
            ours.issues = health.issues + [e for e in later if (e.reason, e.slice) not in known]
            ours.cleared_at = max(ours.cleared_at, health.cleared_at)
            ours.accepted_ecc_errors = health.accepted_ecc_errors

    def take_gpus(self, boards: Iterable[GpuState], wall: float) -> None:
        """Follow each GPU's layout, and run the checks on its readings."""
        self._boards, self.check_failures, self._last_wall, now = {}, {}, wall, self._clock()
        for board in boards:
            if uuid := board.gpu.uuid:
                self._boards[uuid] = board
                health = self._health_of(uuid)
                is_current = board.layout_read_from > self._last_slice_xid.get(uuid, -math.inf)
                xid_counts.follow_layout(
                    health,
                    board.slices,
                    is_current=is_current,
                    gpu_has_series=self._selector.watches_board(board.gpu),
                )
            else:
                health = self._nameless[board.gpu.index]
            if failure := self._checks.update(
                board, health, now, wall, is_restored=self.is_restored
            ):
                self.check_failures[board.gpu] = failure

    def add_issue(self, gpu_uuid: str, issue: Issue) -> None:
        """Keep an issue that no check looks for, until the GPU is cleared or reset."""
        issues = self._health_of(gpu_uuid).issues
        if all(each.reason != issue.reason for each in issues):
            texts = issue.meaning, issue.remedy
            issues.append(StoredIssue(issue.reason, issue.action, issue.since, None, None, *texts))

    def note_setup(self, gpu_uuid: str, setup: Setup) -> None:
        self._health_of(gpu_uuid).setup = setup

    def saved_setup(self, gpu_uuid: str) -> Setup | None:
        return self._health_of(gpu_uuid).setup

    def condemning_xids(self, gpu_uuid: str, since: float) -> list[int]:
        codes = {each.xid for each in self._health_of(gpu_uuid).counts if each.last > since}
        return sorted(code for code in codes if rule_for(code, self._overrides).action.is_fatal)

    def clear(self, gpu_uuid: str, wall: float, *, was_reset: bool = False) -> None:
        """Whatever the driver still reports comes back, apart from the errors counted so far."""
        health, board = self._health_of(gpu_uuid), self._boards.get(gpu_uuid)
        health.cleared_at = wall
        self._checks.clear(board, health, self._clock(), was_reset=was_reset)

    def fence(self, gpu_uuid: str, holder: str) -> None:
        """Keep new work off a GPU until every holder has lifted its fence. Health is untouched."""
        self._fences[gpu_uuid].add(holder)

    def lift_fence(self, gpu_uuid: str, holder: str) -> None:
        self._fences[gpu_uuid].discard(holder)

    def issues_of_gpu(self, gpu_uuid: str) -> list[Issue]:
        """Those of its slices too."""
        board = self._boards.get(gpu_uuid)
        return self._in_words(
            self._health_of(gpu_uuid).issues, board.gpu.index if board else gpu_uuid
        )

    def last_xid(self, gpu_uuid: str) -> int | None:
        counts = self._health_of(gpu_uuid).counts if gpu_uuid else []
        return counts[-1].xid if counts else None

    def with_health(self, device: Device) -> Device:
        uuid, part, board = device.gpu.uuid, device.slice, self._boards.get(device.gpu.uuid)
        health = self._health_of(uuid) if uuid else self._nameless[device.gpu.index]
        stands_for_gpu = part is not None and not self._selector.watches_board(device.gpu)
        issues = self._issues_of(health, device, board)
        is_vouched_for = device.up or (board and board.status is Status.RELEASED)
        if self.check_failures and device.gpu in self.check_failures:
            is_vouched_for = False
        condemned = any(issue.action.is_fatal for issue in issues)
        fenced = bool(self._fences.get(uuid))
        if not self.is_restored:
            healthy = False if condemned else None
            return replace(device, healthy=healthy, issues=issues, fenced=fenced)
        seen = xid_counts.counts_of(health, part, with_gpus=part is None or stands_for_gpu)
        return replace(
            device,
            readings=self._with_last_xid(device, seen[-1].code if seen else None),
            healthy=False if condemned else True if is_vouched_for else None,
            issues=issues,
            xids=xid_counts.counts_of(health, part, with_gpus=False) if stands_for_gpu else seen,
            xids_of_gpu=xid_counts.counts_of(health, None, with_gpus=True)
            if stands_for_gpu
            else (),
            fenced=fenced,
        )

    def _with_last_xid(self, device: Device, code: int | None) -> Readings:
        """A GPU that is down keeps it, since that is often why."""
        readings, part, watching = device.readings, device.slice, self.watching.get(device.gpu.uuid)
        # Without the privilege that placements need, NVML silently withholds a slice's events.
        if code is None and device.up and watching and (part is None or part.placement):
            code = 0
        if code is not None:
            return replace(readings, values=readings.values | {catalogue.LAST_XID: code})
        if device.up and watching is None and part is None:
            why = {catalogue.LAST_XID: "NVML gives no events for it"}
            return replace(readings, absent=readings.absent | why)
        return readings

    def _issues_of(
        self, health: GpuHealth, device: Device, board: GpuState | None
    ) -> tuple[Issue, ...]:
        if not health.issues:
            return ()
        part = device.slice
        # A slice's fault shows on the GPU while no slice has it, so that it is not lost from sight.
        bearers = [part] if part else board.slices if board else ()
        own = [
            each
            for each in health.issues
            if each.slice is None
            or any(overlaps(each.slice, bearer) for bearer in bearers) == (part is not None)
        ]
        of_gpu = {each.reason for each in own if each.slice is None}
        return tuple(
            replace(issue, inherited=part is not None and issue.reason in of_gpu)
            for issue in self._in_words(own, device.gpu.index)
        )

    def _in_words(self, stored: Iterable[StoredIssue], gpu_index: int | str) -> list[Issue]:
        issues: dict[str, Issue] = {}
        for each in stored:
            if each.xid is None:
                fault = self._checks.fault_of(each)
            else:
                fault = Fault(each.reason, *rule_for(each.xid, self._overrides))
            if each.xid is None or fault.action.is_fatal:
                issues.setdefault(each.reason, fault.as_issue(gpu_index, each.since, each.xid))
        return list(issues.values())

    def _health_of(self, gpu_uuid: str) -> GpuHealth:
        return self.state.gpus.setdefault(gpu_uuid, GpuHealth())
