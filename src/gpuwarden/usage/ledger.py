"""Follows the owners from snapshot to snapshot, and makes a record of each on each device."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.model.owners import HOST, Labels, Owner, subject_of
from gpuwarden.model.snapshot import Device, DeviceKey, Snapshot
from gpuwarden.model.usage import Run, Scheduler, UsageRecord, UsedGpu, fraction_of, used_gpu
from gpuwarden.usage.ended_runs import EndedRuns, Ending
from gpuwarden.usage.holding import Amounts, Holding, Place, Subject, as_one, place_of, subject_in
from gpuwarden.usage.listed_runs import ListedRuns, RunKey, moment_of
from gpuwarden.usage.meter import Reading, Window
from gpuwarden.usage.waiting_xids import XID_DELAY, WaitingXids

# How long a record stays open for an owner that is no longer shown: while some allocation matches
# no device, while another owner has the device, and while the source is down.
UNRESOLVED_WAIT, DISPLACED_WAIT, SOURCE_WAIT = 30.0, 120.0, 7 * 86_400.0
_LAST_READING_WAIT = 6.0
# A smaller difference between the clocks comes from reading one after the other.
_SMALLEST_STEP = 0.5


class _Owners(Struct, frozen=True, gc=False):
    """The owners that get records, and the device's lists of owners that they were made from."""

    made_from: tuple[tuple[Owner, ...], tuple[Owner, ...]]
    # Each with the id of its run.
    by_subject: list[tuple[Subject, Owner, str]]


class Ledger:
    """Call `take` with each snapshot, and `close_due` regularly. It does no I/O."""

    def __init__(
        self,
        schedulers: Sequence[Scheduler],
        read_soon: Callable[[str], None],
        offset: float,
        longest_pause: float,
    ) -> None:
        """`read_soon` asks for a reading of a GPU. `offset` is the wall clock's lead.

        Snapshots are further apart than `longest_pause` only if the agent has stood still.
        """
        self._longest_pause = longest_pause
        self.offset = offset
        self.open: list[Holding] = []
        # No time before this is billed.
        self.bills_from = -math.inf
        # No record begins before this, since the node was down.
        self.booted_at = -math.inf
        self.ended = EndedRuns()
        self.xids = WaitingXids(UNRESOLVED_WAIT)
        self._schedulers = {each.name: each for each in schedulers}
        self._read_soon = read_soon
        self._latest: dict[tuple[Subject, Place], Holding] = {}
        self._readings: dict[DeviceKey, tuple[Reading, Window | None]] = {}
        self._owners: dict[DeviceKey, _Owners] = {}
        self._allocated_at: dict[DeviceKey, float] = {}
        self._snapshot = Snapshot("")
        self._runs = ListedRuns()
        # The sources whose owners could be relied on in the last snapshot.
        self._current: set[str] = set()

    def follow_wall_clock(self, offset: float) -> None:
        if abs(offset - self.offset) > _SMALLEST_STEP:
            self.offset = offset

    def resume(
        self, record: UsageRecord, weight: float | None, now: float, *, has_rebooted: bool
    ) -> Holding:
        """Go on with a record that an earlier agent left running."""
        until = min(record.end - self.offset, now)
        since = min(record.start - self.offset, until)
        holding = Holding(record, subject_in(record), since, until, self.offset, weight)
        holding.billed = Amounts.of(record)
        holding.is_resumed = True
        holding.shown_at, holding.missed_at, holding.is_from_earlier_boot = since, now, has_rebooted
        self._add(holding)
        return holding

    def note_allocation(self, key: DeviceKey, now: float) -> None:
        """Take note of a new owner, which is shown only with the device's next reading."""
        self._allocated_at[key] = now

    def take(self, snapshot: Snapshot, now: float) -> None:
        was_current, self._snapshot = self._current, snapshot
        self._current = {name for name in (*snapshot.unresolved, HOST) if self._is_current(name)}
        self._runs.update(self._schedulers.values(), now, self.offset)
        self._take_readings(snapshot.devices)
        earlier, self._owners = self._owners, {}
        shown: dict[Holding, Device] = {}
        for device in snapshot.devices:
            if device.owners or device.host_owners:
                key = device.key
                self._owners[key] = owners = _owners_of(device, earlier.get(key))
                for holding in self._show(device, owners, now):
                    shown[holding] = device
        for holding in self.open:
            if holding not in shown:
                self._miss(holding, now, is_seen=holding.subject[0] in was_current & self._current)
        self.xids.hand_out(self.open, now)
        for holding, device in shown.items():
            if device.issues:
                holding.note_issues(device.issues, self.offset)
        self._add_unseen_runs(now)

    def close_due(self, now: float, *, at_once: bool = False) -> list[Holding]:
        """Return the holdings that are over and fully counted, and forget them."""
        self.xids.hand_out(self.open, now)
        closed = []
        for holding in self.open:
            if (missed_at := holding.missed_at) is None:
                continue
            self._review(holding, missed_at, now)
            wait = _LAST_READING_WAIT if holding.reading else XID_DELAY
            if holding.is_over and (at_once or now >= missed_at + wait):
                closed.append(holding)
        if closed:
            gone = set(closed)
            self.open = [each for each in self.open if each not in gone]
        for holding in closed:
            holding.record.is_running = False
            key = subject, place = holding.subject, place_of(holding.record.gpu)
            end = round(holding.until + self.offset, 3)
            self.ended.add(Ending(subject, holding.record.run_id, place, end), now)
            if self._latest.get(key) is holding:
                del self._latest[key]
        self.ended.forget_old(now, self.offset)
        return closed

    def _is_current(self, source: str) -> bool:
        return source in self._schedulers and self._schedulers[source].is_current()

    def _add(self, holding: Holding) -> None:
        self.open.append(holding)
        self._latest[holding.subject, place_of(holding.record.gpu)] = holding

    def _take_readings(self, devices: Sequence[Device]) -> None:
        earlier, self._readings = self._readings, {}
        throttled = {e.gpu.uuid: e.figures.throttled_seconds for e in devices if e.figures}
        for device in devices:
            if not device.up:
                continue
            last = earlier.get(key := device.key)
            if last is None or device.read_until > last[0].at:
                reading = Reading.of(device, throttled.get(device.gpu.uuid, {}))
                is_same = last is not None and last[0].identity == reading.identity
                last = reading, Window(last[0], reading) if last and is_same else None
            self._readings[key] = last

    def _show(self, device: Device, owners: _Owners, now: float) -> Iterator[Holding]:
        """Count the owners that the snapshot shows on a device."""
        key, fraction = device.key, fraction_of(device)
        place = (*key, device.slice.profile if device.slice else "")
        reading, window = self._readings.get(key, (None, None))
        for subject, owner, run_id in owners.by_subject:
            if subject[0] not in self._current:
                continue
            holding = self._latest.get((subject, place))
            if holding and run_id and holding.record.run_id not in ("", run_id):
                holding = None
            known_id = run_id or (holding.record.run_id if holding else "")
            run = self._runs.by_key.get((subject, known_id))
            # Its scheduler says that it has ended, and it has its record.
            if (
                run
                and run.end is not None
                and (holding or self.ended.may_have(subject, run.id, run.end))
            ):
                continue
            if holding is None or holding.is_over or holding.is_from_earlier_boot:
                holding = self._open(device, subject, owner, now)
            if run_id and not holding.record.run_id:
                holding.record.run_id = run_id
                holding.record.owner = _labels_of(owner.source, owner.labels)
            share = owner.share
            weight = fraction if fraction is None or share is None else fraction * share
            self._count_time(holding, run, weight, now)
            holding.measure(device, owner, reading, window)
            yield holding

    def _count_time(
        self, holding: Holding, run: Run | None, weight: float | None, now: float
    ) -> None:
        """Count the time up to now at the weight that held during it, and then take the new one."""
        if holding.weight is None:
            holding.weight = weight
        holding.extend(now, self.bills_from)
        holding.missed_at = holding.left_after = None
        if run and not holding.has_own_start:
            self._take_start(holding, run)
        if weight is not None:
            holding.weight = weight

    def _open(self, device: Device, subject: Subject, owner: Owner, now: float) -> Holding:
        since, scheduler = now, self._schedulers[subject[0]]
        allocated_at = -math.inf
        if owner.is_allocation:
            allocated_at = self._allocated_at.pop(device.key, allocated_at)
        if (found := self._readings.get(device.key)) and (window := found[1]):
            noticed = allocated_at if allocated_at > window.first.began else now
            # The source looks once in a period, so the owner came half of one earlier, on average.
            since = noticed - scheduler.period / 2
        run = self._runs.by_key.get((subject, owner.run_id))
        holding = self._new(
            subject, _labels_of(owner.source, owner.labels), used_gpu(device), run, since
        )
        holding.record.node_name = device.node_name or self._snapshot.node_name
        holding.record.run_id, holding.shown_at = owner.run_id, now
        holding.record.uid = owner.uid
        return holding

    def _new(
        self,
        subject: Subject,
        labels: dict[str, str],
        gpu: UsedGpu,
        run: Run | None,
        since: float,
        number: int = 0,
    ) -> Holding:
        """Open a holding. It gets the same id if an agent opens it again after a crash."""
        start = since + self.offset
        if run and run.start is not None:
            start = max(run.start, self._earliest_start(subject, run.id, gpu) + self.offset)
        identity = subject, run and run.id, place_of(gpu), round(start), number
        record = UsageRecord(
            id=hashlib.blake2b(ascii(identity).encode(), digest_size=12).hexdigest(),
            node_name=self._snapshot.node_name,
            owner=labels,
            run_id=run.id if run else "",
            gpu=gpu,
            start=start,
            end=start,
            is_running=True,
            gpu_seconds=None,
        )
        holding = Holding(record, subject, since, since, self.offset)
        self._add(holding)
        return holding

    def _earliest_start(self, subject: Subject, run_id: str, gpu: UsedGpu) -> float:
        """Return when the run's last record on the device ended, with or without the run's id."""
        last_end = self.ended.last_end(subject, (run_id, ""), place_of(gpu))
        return max(last_end - self.offset, self.booted_at)

    def _take_start(self, holding: Holding, run: Run) -> None:
        holding.describe(run)
        if run.start is not None:
            earliest = self._earliest_start(holding.subject, run.id, holding.record.gpu)
            latest = holding.until if run.may_start_late else holding.shown_at
            listed_at, offset = self._runs.first_listed[holding.subject, run.id]
            seen = min(listed_at, holding.since)
            start = moment_of(run.start, (self.offset, offset, holding.first_offset), seen, seen)
            since = min(max(start, earliest), latest)
            forgotten = self.ended.forgotten_until - self.offset
            holding.backdate(since, max(self.bills_from, forgotten))
            holding.has_own_start = True

    def _miss(self, holding: Holding, now: float, *, is_seen: bool) -> None:
        gpu = holding.record.gpu
        if holding.missed_at is None:
            holding.missed_at = now
            if is_seen and now - holding.until < self._longest_pause:
                period = self._schedulers[holding.subject[0]].period
                holding.left_after = now - period
                holding.extend(max(holding.until, now - period / 2), self.bills_from)
        reading, window = self._readings.get(place_of(gpu)[:2], (None, None))
        if holding.reading and reading is not holding.reading:
            holding.measure_end(window)
        elif holding.reading and holding.missed_at == now and is_seen:
            self._read_soon(gpu.uuid)
        self._review(holding, holding.missed_at, now)

    def _review(self, holding: Holding, missed_at: float, now: float) -> None:
        """Decide whether an owner that is not shown has ended, and when."""
        if holding.is_over:
            return
        source, waited = holding.subject[0], now - missed_at
        run = self._runs.by_key.get((holding.subject, holding.record.run_id))
        key = holding.subject, place_of(holding.record.gpu)
        if run and run.end is not None:
            end = moment_of(run.end, (self.offset, holding.first_offset), holding.until, missed_at)
            # An end after the boot says nothing about when the node went down.
            if not (holding.is_from_earlier_boot and end > self.booted_at):
                holding.extend(min(end, now), self.bills_from)
            if not holding.has_own_start:  # a short pod is gone before its start is reported
                self._take_start(holding, run)
            holding.is_over = True
        elif holding.is_from_earlier_boot and self._latest.get(key) is not holding:
            holding.is_over = True
        elif source not in self._current:
            holding.is_over = waited > SOURCE_WAIT or source not in self._schedulers
        elif self._is_displaced(holding):
            holding.is_over = run is None or waited > DISPLACED_WAIT
        elif run is None:
            is_unsure = self._snapshot.unresolved_count(source) and waited < UNRESOLVED_WAIT
            holding.is_over = not is_unsure

    def _is_displaced(self, holding: Holding) -> bool:
        return any(
            each.missed_at is None
            and not each.is_shared
            and each.subject[0] == holding.subject[0]
            and place_of(each.record.gpu) == place_of(holding.record.gpu)
            for each in self.open
        )

    def _add_unseen_runs(self, now: float) -> None:
        """Make the records of runs that began and ended without being in any snapshot."""
        counted: set[RunKey] | None = None
        for (subject, run_id), run in self._runs.by_key.items():
            if not run.devices or run.start is None or run.end is None:
                continue
            if self.ended.may_have(subject, run_id, run.end):
                continue
            if counted is None:
                counted = {(each.subject, each.record.run_id) for each in self.open}
            # It may have been counted while its id was unknown.
            was_nameless = self.ended.last_end(subject, ("",), None) >= run.start
            if was_nameless or {(subject, run_id), (subject, "")} & counted:
                continue
            listed_at, offset = self._runs.first_listed[subject, run_id]
            start = moment_of(run.start, (self.offset, offset), listed_at, listed_at)
            end = moment_of(run.end, (self.offset, offset), now, now)
            since = min(start, now)
            for number, (gpu, weight) in enumerate(run.devices):
                holding = self._new(
                    subject, _labels_of(subject[0], run.labels), gpu, run, since, number
                )
                holding.describe(run)
                holding.weight, holding.missed_at, holding.is_over = weight, now, True
                holding.has_own_start = True
                holding.extend(since + end - start, self.bills_from)


def _owners_of(device: Device, last: _Owners | None) -> _Owners:
    """List the owners that get records. A pod's containers are one owner."""
    made_from = device.owners, device.host_owners
    if last and last.made_from == made_from:
        return last
    groups: dict[Subject, list[Owner]] = {}
    for owner in device.owners:
        if owner.is_allocation:
            groups.setdefault((owner.source, subject_of(owner.labels)), []).append(owner)
    for owner in device.host_owners:
        if "daemon" not in dict(owner.labels):
            groups[HOST, subject_of(owner.labels)] = [replace(owner, share=owner.time_share)]
    merged = {subject: as_one(group) for subject, group in groups.items()}
    return _Owners(made_from, [(subject, each, each.run_id) for subject, each in merged.items()])


def _labels_of(source: str, labels: Labels) -> dict[str, str]:
    return {"source": source} | {name: text for name, text in labels if text}
