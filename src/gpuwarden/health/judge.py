"""Keeps what has happened to each GPU, and puts the verdicts on the devices."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuwarden.health import tally
from gpuwarden.health.conditions import MEANINGS, conditions
from gpuwarden.health.marks import afflicts, mark_of
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Slice
from gpuwarden.model.health import Board, GpuHealth, HealthState, Issue, StoredIssue
from gpuwarden.model.sample import Xid
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device
from gpuwarden.model.xids import XidRule, rule_for


class Judge:
    """`wall` arguments are times on the wall clock."""

    def __init__(
        self, state: HealthState, overrides: Mapping[int, XidRule], selector: Selector
    ) -> None:
        self.state = state
        # By UUID, whether NVML passes on the GPU's events.
        self.watching: dict[str, bool] = {}
        self._overrides = overrides
        self._selector = selector
        self._boards: dict[str, Board] = {}
        # By index, the GPUs that have never given their UUID. Nothing of theirs is stored.
        self._nameless: dict[int, GpuHealth] = defaultdict(GpuHealth)
        self._last_slice_xid: dict[str, float] = {}
        self._fences: dict[str, set[str]] = defaultdict(set)

    @property
    def boards(self) -> Iterable[Board]:
        return self._boards.values()

    def take_xid(self, xid: Xid, wall: float, *, may_condemn: bool = True) -> XidRule:
        health = self._health_of(xid.gpu_uuid)
        mark = mark_of(xid, self._boards.get(xid.gpu_uuid))
        if mark:
            self._last_slice_xid[xid.gpu_uuid] = xid.at
        tally.count(health, mark, xid.code, xid.count, wall)
        rule = rule_for(xid.code, self._overrides)
        is_known = any((each.xid, each.slice) == (xid.code, mark) for each in health.issues)
        if may_condemn and rule.action.condemns and not is_known:
            health.issues.append(StoredIssue(f"xid_{xid.code}", rule.action, wall, xid.code, mark))
        return rule

    def take_boards(self, boards: Iterable[Board], wall: float) -> None:
        self._boards = {}
        for board in boards:
            if not (uuid := board.gpu.uuid):
                _poll(self._nameless[board.gpu.index], board, wall)
                continue
            self._boards[uuid] = board
            health = self._health_of(uuid)
            is_current = board.layout_read_from > self._last_slice_xid.get(uuid, -math.inf)
            tally.follow_layout(health, board.slices, is_current=is_current)
            _poll(health, board, wall)

    def clear(self, gpu_uuid: str) -> None:
        """Whatever the driver still reports comes back, apart from the errors counted so far."""
        health, board = self._health_of(gpu_uuid), self._boards.get(gpu_uuid)
        errors = board and board.values.get(catalogue.UNCORRECTABLE_ECC)
        if isinstance(errors, int):
            health.accepted_ecc_errors = errors
        lasting = conditions(board, health.accepted_ecc_errors) if board else {}
        health.issues = [each for each in health.issues if lasting.get(each.reason)]

    def fence(self, gpu_uuid: str, holder: str) -> None:
        """Keep new work off a GPU until every holder has lifted its fence. Health is untouched."""
        self._fences[gpu_uuid].add(holder)

    def lift_fence(self, gpu_uuid: str, holder: str) -> None:
        self._fences[gpu_uuid].discard(holder)

    def issues_of_gpu(self, gpu_uuid: str) -> list[Issue]:
        """Those of its slices too."""
        return self._in_words(self._health_of(gpu_uuid).issues)

    def last_xid(self, gpu_uuid: str) -> int | None:
        counts = self._health_of(gpu_uuid).counts if gpu_uuid else []
        return counts[-1].xid if counts else None

    def judged(self, device: Device) -> Device:
        uuid, part = device.gpu.uuid, device.slice
        health = self._health_of(uuid) if uuid else self._nameless[device.gpu.index]
        stands_for_gpu = part is None or not self._selector.watches_board(device.gpu)
        issues = self._issues_of(health, part, self._boards.get(uuid))
        counts = tally.counts_of(health, part, with_gpus=stands_for_gpu)

        readings = device.readings
        # Without the privilege that placements need, NVML silently withholds a slice's events.
        audible = self.watching.get(uuid) and (part is None or part.placement is not None)
        if device.up and (counts or audible):
            last = {catalogue.LAST_XID: counts[-1].code if counts else 0}
            readings = replace(readings, values=readings.values | last)
        condemned = any(issue.action.condemns for issue in issues)
        return replace(
            device,
            readings=readings,
            healthy=False if condemned else device.up or None,
            issues=issues,
            xids=counts,
            fenced=bool(self._fences.get(uuid)),
        )

    def _issues_of(
        self, health: GpuHealth, part: Slice | None, board: Board | None
    ) -> tuple[Issue, ...]:
        if not health.issues:
            return ()
        # A slice's fault shows on the GPU while no slice has it, so that it is not lost from sight.
        bearers = [part] if part else board.slices if board else ()
        own = [
            each
            for each in health.issues
            if each.slice is None
            or any(afflicts(each.slice, bearer) for bearer in bearers) == (part is not None)
        ]
        of_gpu = {each.reason for each in own if each.slice is None}
        return tuple(
            replace(issue, inherited=part is not None and issue.reason in of_gpu)
            for issue in self._in_words(own)
        )

    def _in_words(self, stored: Iterable[StoredIssue]) -> list[Issue]:
        issues: dict[str, Issue] = {}
        for each in stored:
            rule = XidRule(each.action, MEANINGS.get(each.reason, each.reason))
            if each.xid is not None:
                rule = rule_for(each.xid, self._overrides)
            if each.xid is None or rule.action.condemns:
                issues.setdefault(each.reason, Issue(each.reason, *rule, each.since))
        return list(issues.values())

    def _health_of(self, gpu_uuid: str) -> GpuHealth:
        return self.state.gpus.setdefault(gpu_uuid, GpuHealth())


def _poll(health: GpuHealth, board: Board, wall: float) -> None:
    errors = board.values.get(catalogue.UNCORRECTABLE_ECC)
    if isinstance(errors, int) and errors < health.accepted_ecc_errors:  # it was reset
        health.accepted_ecc_errors = 0
    found = conditions(board, health.accepted_ecc_errors)
    kept = [
        replace(each, action=action)
        for each in health.issues
        if (action := found.pop(each.reason, each.action))
    ]
    health.issues = kept + [StoredIssue(why, how, wall) for why, how in found.items() if how]
