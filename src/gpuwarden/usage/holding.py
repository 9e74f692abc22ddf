"""One owner's time on one device, while it is being counted."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.model import catalogue
from gpuwarden.model.health import Issue, XidEvent
from gpuwarden.model.owners import Labels, Owner, subject_of
from gpuwarden.model.snapshot import Device
from gpuwarden.model.usage import RecordedIssue, RecordedXid, Run, UsageRecord, UsedGpu, used_gpu
from gpuwarden.usage.meter import Reading, Use, Window

# The most kinds of XIDs, and of issues, in one record.
MAX_EVENTS = 32
# The health checks add up throttled time in steps of about this length.
_THROTTLE_STEP = 4.5

# A source, and the labels that name an owner in it.
Subject = tuple[str, Labels]
# A GPU's UUID, with a slice's instance id and profile.
Place = tuple[str, int | None, str]


class Amounts(Struct, frozen=True, gc=False):
    """What a team is billed for, in whole GPUs. The names are those of a `TeamCounter`."""

    gpu_seconds: float = 0.0
    measured_gpu_seconds: float = 0.0
    busy_gpu_seconds: float = 0.0
    energy_joules: float = 0.0

    @classmethod
    def of(cls, record: UsageRecord) -> "Amounts":
        return cls(
            record.gpu_seconds or 0.0,
            record.measured_gpu_seconds,
            record.busy_gpu_seconds or 0.0,
            record.energy_joules or 0.0,
        )

    def plus_growth(self, before: "Amounts", after: "Amounts") -> "Amounts":
        return Amounts(
            self.gpu_seconds + (after.gpu_seconds - before.gpu_seconds),
            self.measured_gpu_seconds + (after.measured_gpu_seconds - before.measured_gpu_seconds),
            self.busy_gpu_seconds + (after.busy_gpu_seconds - before.busy_gpu_seconds),
            self.energy_joules + (after.energy_joules - before.energy_joules),
        )


def subject_in(record: UsageRecord) -> Subject:
    return record.owner.get("source", ""), subject_of(tuple(record.owner.items()))


def place_of(gpu: UsedGpu) -> Place:
    return gpu.uuid or str(gpu.index), gpu.instance_id, gpu.profile


@dataclass(slots=True, eq=False)
class Holding:
    """Its times are on the monotonic clock. `record` has the sums, but not the start and end."""

    record: UsageRecord
    subject: Subject
    since: float
    # Up to when the owner is known to have held the device.
    until: float
    # How far the wall clock was ahead of the monotonic one at first.
    first_offset: float
    # The part of a whole GPU that it holds. None is unknown.
    weight: float | None = None
    # What its team's counters have got, or must never get.
    billed: Amounts = Amounts()  # noqa: RUF009 (immutable)
    has_own_start: bool = False
    shown_at: float = math.inf
    # When the source last ceased to show it. None while it is shown.
    missed_at: float | None = None
    # The earliest moment at which it can have left, if the source was working when it did.
    left_after: float | None = None
    is_over: bool = False
    # It is as an earlier agent left it.
    is_resumed: bool = False
    is_from_earlier_boot: bool = False
    # Its last reading, and when the first of an unbroken row of them began.
    reading: Reading | None = None
    read_from: float = math.inf
    is_shared: bool = False
    had_predecessor: bool = False

    def extend(self, until: float, bills_from: float) -> None:
        """Move the end. It moves back if the scheduler reports an earlier one."""
        until = max(until, self.since)
        self._add_time(self.until, until, bills_from)
        self.until, self.is_resumed = until, False

    def backdate(self, since: float, bills_from: float) -> None:
        since = min(since, self.until)
        self._add_time(since, self.since, bills_from)
        self.since = since

    def billable_until(self, delay: float) -> float:
        """Leave out the last seconds of a running record, whose run may get an earlier end."""
        is_final = self.is_over or self.is_resumed or not self.record.run_id
        return self.until if is_final else self.until - delay

    def describe(self, run: Run) -> None:
        record = self.record
        record.uid = run.uid
        record.details = run.details | ({} if run.number is None else {"run": str(run.number)})

    def measure(
        self, device: Device, owner: Owner, reading: Reading | None, window: Window | None
    ) -> None:
        """Count a reading at which the owner held the device, unless it is the last one again."""
        if reading is None or reading is self.reading:
            self.reading = reading
            return
        if self.record.gpu.memory_total_bytes is None:
            self.record.gpu = used_gpu(device)
        was_shared, self.is_shared = self.is_shared, owner.share is not None
        self.record.was_shared |= self.is_shared
        is_unbroken = window is not None and window.first is self.reading
        is_first, self.reading = self.read_from == math.inf, reading
        may_inherit = False
        if window and is_unbroken:
            self._count_window(window, owner, was_shared=was_shared)
        else:
            self.read_from = reading.began
            self.had_predecessor = window is not None and not window.first.is_free
            if window and self.had_predecessor:
                before, now = window.first.pids, reading.pids
                may_inherit = before is None or now is None or not before.isdisjoint(now)
            elif window and is_first and not self.is_shared:
                self._add_use(window.after(self.since))
        if self.is_shared:
            self._note_memory(owner.memory)
        elif not may_inherit:
            self._note_memory(device.readings.number(catalogue.MEMORY_USED))

    def measure_end(self, window: Window | None) -> None:
        """Count the first reading after the owner has left."""
        left_after, missed_at = self.left_after, self.missed_at
        is_own = window and window.first is self.reading and not self.is_shared
        if window and is_own and left_after is not None and missed_at is not None:
            self._add_use(window.before(left_after, missed_at))
        self.reading = None

    def note_xid(self, event: XidEvent, *, is_shared: bool) -> None:
        xids = self.record.xids
        for place, each in enumerate(xids):
            if each.code == event.code:
                is_shared = is_shared and each.is_shared
                xids[place] = replace(each, count=each.count + event.count, is_shared=is_shared)
                return
        if len(xids) < MAX_EVENTS:
            facts = {"meaning": event.meaning, "action": event.action.value}
            at, code, count = round(event.at, 3), event.code, event.count
            xids.append(RecordedXid(code=code, count=count, at=at, is_shared=is_shared, **facts))

    def note_issues(self, issues: Iterable[Issue], offset: float) -> None:
        record = self.record
        for issue in issues:
            # The issue that an XID leaves behind belongs to whoever had the XID.
            if issue.xid is not None and all(each.code != issue.xid for each in record.xids):
                continue
            if len(record.issues) < MAX_EVENTS and all(
                each.reason != issue.reason for each in record.issues
            ):
                at, action = round(max(issue.since, self.since + offset), 3), issue.action.value
                record.issues.append(
                    RecordedIssue(reason=issue.reason, at=at, meaning=issue.meaning, action=action)
                )

    def as_record(self, offset: float, latest: float = math.inf) -> UsageRecord:
        """Return a copy of the record that ends no later than `latest`."""
        record, until = self.record, max(min(self.until, latest), self.since)
        held, measured, scale = record.gpu_seconds, record.measured_gpu_seconds, 1.0
        if held is not None:
            held = max(held - (self.weight or 0.0) * (self.until - until), 0.0)
            # A scheduler counts whole seconds, and may end a job before its processes do.
            scale = held / measured if measured > held else 1.0
        busy, joules = record.busy_gpu_seconds, record.energy_joules
        return replace(
            record,
            start=round(self.since + offset, 3),
            end=round(until + offset, 3),
            gpu_seconds=held and round(held, 3),
            measured_gpu_seconds=round(measured * scale, 3),
            busy_gpu_seconds=busy and round(busy * scale, 3),
            energy_joules=joules and round(joules, 3),
            throttled_seconds={why: round(e, 3) for why, e in record.throttled_seconds.items()},
            xids=list(record.xids),
            issues=list(record.issues),
        )

    def _add_time(self, start: float, end: float, bills_from: float) -> None:
        if self.weight is None:
            return
        self.record.gpu_seconds = (self.record.gpu_seconds or 0.0) + self.weight * (end - start)
        if start < bills_from or end < bills_from:
            early = min(end, bills_from) - min(start, bills_from)
            billed = self.billed.gpu_seconds + self.weight * early
            self.billed = replace(self.billed, gpu_seconds=billed)

    def _count_window(self, window: Window, owner: Owner, *, was_shared: bool) -> None:
        use, first = window.whole, window.first
        if window.last.profiled_from < self.read_from:
            use = Use(joules=use.joules)
        if self.is_shared:
            if owner.utilisation is not None and owner.share:
                ratio = min(owner.utilisation / owner.share, 1.0)
                use = Use(window.seconds, window.seconds * ratio, use.joules)
            elif use.busy:
                use = Use(joules=use.joules)
        elif was_shared:
            use = Use(0.0 if use.busy else use.measured)
        self._add_use(use)
        is_own = not self.had_predecessor or first.at >= self.read_from + _THROTTLE_STEP
        if window.throttled and is_own:
            throttled = self.record.throttled_seconds
            for reason, seconds in window.throttled.items():
                throttled[reason] = throttled.get(reason, 0.0) + seconds

    def _add_use(self, use: Use) -> None:
        if (weight := self.weight) is None:
            return
        record = self.record
        if use.measured:
            record.measured_gpu_seconds += weight * use.measured
            record.busy_gpu_seconds = (record.busy_gpu_seconds or 0.0) + weight * use.busy
        if use.joules is not None:
            record.energy_joules = (record.energy_joules or 0.0) + weight * use.joules
            record.energy_is_estimate |= weight < 1

    def _note_memory(self, used: float | None) -> None:
        if used is not None:
            self.record.peak_memory_bytes = max(self.record.peak_memory_bytes or 0, int(used))


def as_one(owners: Sequence[Owner]) -> Owner:
    """Add up the figures of a pod's containers. A sum with an unknown term is unknown."""
    if len(owners) == 1:
        return owners[0]

    def total(name: str) -> Any:
        values = [getattr(each, name) for each in owners]
        return None if None in values else sum(values)

    common = tuple(each for each in owners[0].labels if all(each in e.labels for e in owners))
    share, memory, utilisation = total("share"), total("memory"), total("utilisation")
    return replace(owners[0], labels=common, share=share, memory=memory, utilisation=utilisation)
