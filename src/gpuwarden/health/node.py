"""Keeps what has happened to the node itself, and works out its health state."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuwarden.health import missing_gpus, xid_counts
from gpuwarden.health.actions import Overrides
from gpuwarden.health.check_runner import CheckRunner
from gpuwarden.health.kernel_lines import GpuLine, SwitchLine
from gpuwarden.health.missing_gpus import MissingGpus
from gpuwarden.model.checks import NodeCheck, NodeState
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import (
    NODE,
    Action,
    Fault,
    Issue,
    LoggedXid,
    NodeHealth,
    StoredIssue,
    SwitchErrors,
    UnlistedGpu,
)
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import MissingGpu, NodeVerdict

# The links of every GPU may go down with a switch, and no reset of a GPU brings them back.
SWITCH_FAULT = Fault(
    "nvswitch_error", Action.REBOOT, "An NVSwitch had a fatal error", stops_auto_reset=True
)
# The faults that no check finds.
OWN_FAULTS = (missing_gpus.MISSING, SWITCH_FAULT)
_MAX_SWITCH_SERIES, _MAX_UNLISTED = 256, 64


class NodeTracker:
    """Keeps the node's issues, its missing GPUs and its switches' errors, without I/O."""

    def __init__(
        self,
        checks: Sequence[NodeCheck],
        overrides: Overrides,
        selector: Selector,
        missing: MissingGpus,
    ) -> None:
        # Part of the health tracker's state, which replaces it with the stored one.
        self.stored = NodeHealth()
        self.is_restored = False
        # How a check has failed on the last readings.
        self.check_failure: str | None = None
        self.missing = missing
        self._checks = CheckRunner[NodeState, NodeHealth](checks, overrides, (SWITCH_FAULT,))
        self._overrides = overrides
        self._selector = selector
        self._node: NodeState | None = None

    def after_reboot(self, earlier: NodeHealth) -> NodeHealth:
        """Return what an earlier boot's state means for this one."""
        was_missing = [bus for bus, each in earlier.unlisted.items() if each.missing_since]
        return NodeHealth(
            issues=self._checks.lasting(earlier.issues),
            earlier_gpu_count=max(earlier.gpu_count, earlier.earlier_gpu_count),
            missing_before=sorted({*was_missing, *earlier.missing_before})[:_MAX_UNLISTED],
        )

    def update(self, node: NodeState, now: float, wall: float) -> NodeState:
        """Look for missing GPUs, and run the checks. Returns the node with its `present_count`."""
        if self.is_restored:
            self.missing.update(node, self.stored, now, wall)
        if node.listed_count is not None and (aside := self.missing.set_aside(node)) is not None:
            node = replace(node, present_count=node.listed_count + aside)
        self._node = node
        self.check_failure = self._checks.update(node, self.stored, now, wall, self.is_restored)
        return node

    def take_switch_error(self, line: SwitchLine, wall: float, *, may_be_fatal: bool) -> bool:
        """Count an SXid, and add an issue if it is fatal. Returns whether it is the first such."""
        counts, stored = self.stored.switch_errors, self.stored
        entry = next((e for e in counts if (e.pci_bus_id, e.sxid, e.is_fatal) == line), None)
        if entry:
            entry.count += 1
        elif len(counts) < _MAX_SWITCH_SERIES:
            counts.append(SwitchErrors(*line, count=1))
        reason = SWITCH_FAULT.reason
        if line.is_fatal and may_be_fatal and all(each.reason != reason for each in stored.issues):
            meaning = f"The NVSwitch {line.pci_bus_id} had the fatal error SXid {line.code}"
            stored.issues.append(StoredIssue(reason, SWITCH_FAULT.action, wall, meaning=meaning))
        return entry is None

    def take_gpu_line(self, line: GpuLine) -> None:
        if entry := self.unlisted(line.bus):
            entry.uuid = line.uuid or entry.uuid
            entry.has_failed_to_start |= line.has_failed_to_start
            entry.has_left_bus |= line.has_left_bus

    def take_xid(self, logged: LoggedXid) -> None:
        """Count an XID of a GPU that NVML does not list."""
        if (entry := self.unlisted(logged.bus)) is None:
            return
        health, code = entry.health, logged.code
        xid_counts.count(health, None, code, 1, logged.at)
        action = self._overrides.xid_rule(code, logged.action).action
        is_new = all(each.xid != code for each in health.issues)
        if logged.may_be_fatal and action.needs_operator and is_new:
            issue = StoredIssue(f"xid_{code}", action, logged.at, code)
            health.issues.append(replace(issue, has_logged_action=logged.action is not None))

    def unlisted(self, bus: str) -> UnlistedGpu | None:
        """Return what is stored about a bus, which is empty at first. None past the limit."""
        if bus not in self.stored.unlisted and len(self.stored.unlisted) >= _MAX_UNLISTED:
            return None
        return self.stored.unlisted.setdefault(bus, UnlistedGpu())

    def move_times(self, seconds: float) -> None:
        self.stored.issues = [replace(e, since=e.since + seconds) for e in self.stored.issues]
        for each in self.stored.unlisted.values():
            each.missing_since = each.missing_since and each.missing_since + seconds

    def clear(self, now: float) -> None:
        """Remove the node's issues, apart from those that a check still finds."""
        self._checks.clear(self._node, self.stored, now, was_reset=False)

    def clear_missing(self, gpu: Gpu, now: float, wall: float) -> None:
        """Forget what the kernel log said of a missing GPU. It stays while the host lists it."""
        entry = self.stored.unlisted[missing_gpus.bus_of(gpu.pci_bus_id)]
        self.stored.unlisted[missing_gpus.bus_of(gpu.pci_bus_id)] = UnlistedGpu(
            entry.uuid, missing_since=entry.missing_since
        )
        if self._node:
            self.missing.update(self._node, self.stored, now, wall)

    def issues(self) -> list[Issue]:
        return self._checks.describe(self.stored.issues, NODE)

    def missing_gpus(self) -> list[MissingGpu]:
        """List the missing GPUs that --devices may mean."""
        found = []
        for bus, entry in sorted(self.stored.unlisted.items()):
            gpu = self.missing.gpu(bus, entry)
            if entry.missing_since is not None and self._selector.concerns(gpu):
                fault = self._overrides.applied_to(missing_gpus.fault_of(bus, self.stored))
                issues = (
                    fault.as_issue(gpu.pci_bus_id, entry.missing_since),
                    *self._checks.describe(entry.health.issues, gpu.pci_bus_id),
                )
                xids = xid_counts.counts_of(entry.health, None, with_gpus=True)
                found.append(MissingGpu(gpu, issues, xids))
        return found

    def verdict(self, *, has_read_host: bool) -> NodeVerdict:
        issues, node = self.issues(), self._node
        is_seen = node is not None and (
            node.is_released or (node.present_count is not None and not node.driver_problem)
        )
        is_known = is_seen and has_read_host and self.is_restored and not self.check_failure
        is_unhealthy = any(each.action.is_fatal for each in issues)
        return NodeVerdict(
            False if is_unhealthy else True if is_known else None,
            tuple(issues),
            tuple(self.missing_gpus()),
            tuple(map(replace, self.stored.switch_errors)),
        )
