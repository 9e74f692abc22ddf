"""Counts usage in a running agent: feeds the ledger, bills the teams, saves, and serves."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Generic, Literal, NamedTuple, NoReturn, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuwarden.base.errors import is_shortage
from gpuwarden.base.timeouts import wait_event
from gpuwarden.model.health import XidEvent
from gpuwarden.model.output import Output
from gpuwarden.model.snapshot import DeviceKey, Family, Snapshot, SourceStatus
from gpuwarden.model.usage import Scheduler, UnixTime, UsageRecord
from gpuwarden.usage import totals
from gpuwarden.usage.ended_runs import Ending
from gpuwarden.usage.families import owner_families, team_families
from gpuwarden.usage.holding import Holding, subject_in
from gpuwarden.usage.ledger import Ledger
from gpuwarden.usage.saved_mark import SavedMark
from gpuwarden.usage.settings import UsageSettings
from gpuwarden.usage.store import UsageStore
from gpuwarden.usage.store_types import Stored, encode
from gpuwarden.usage.teams import Teams

log = logging.getLogger(__name__)

SAVE_PERIOD = 10.0
_IDLE_SAVE_PERIOD = 300.0
# A start or an end is saved at once, unless there are so many records that saving is much work.
_SAVE_PAUSE_PER_RECORD = 0.03
_LOAD_RETRY, _PACE = 2.0, 1.0
# A running record is billed this far behind, since its scheduler may name an earlier end: a busy
# node takes seconds to clear a job away. With SAVE_PERIOD, it is what a crash can lose.
_BILLING_DELAY = 10.0
# For this long the schedulers may still report what ran while no agent did.
_CATCH_UP = 120.0
_ENDINGS_STORED_FOR = 600.0
# Beyond the interval. After a longer pause between snapshots, the agent has stood still.
_LATENESS = 5.0
# A sum of shares can be a little over 1. Notes with a weight beyond this are damaged.
_Weight = Annotated[float, Meta(ge=0, le=2)]
# Endings are saved from their JSON, and read as structures.
_Ending = TypeVar("_Ending", Ending, msgspec.Raw)


class Notes(Struct, Generic[_Ending]):
    """What is stored beside the records and the counters."""

    boot_id: str
    # The wall clock's lead over the monotonic one.
    offset: UnixTime
    bills_from: UnixTime
    # Every run that ended before this has its record.
    counted_until: UnixTime
    # Of each running record, by its id, the part of a whole GPU that it holds.
    weights: dict[str, _Weight | None] = {}
    # The running records whose scheduler has not named their start yet.
    without_start: list[str] = []
    # Those since some time before `counted_until`.
    endings: list[_Ending] = []
    version: Literal[1] = 1


class Host(NamedTuple):
    """What the counting needs of the agent."""

    schedulers: Sequence[Scheduler]
    # Asks for a reading of the GPU with this UUID. None where the GPUs cannot be read out of turn.
    read_soon: Callable[[str], None] | None
    # Has the metrics rendered again.
    changed: Callable[[], None]
    clock: Callable[[], float]
    wall: Callable[[], float]
    interval: float
    boot_id: str
    # The machine's name, for when a snapshot has a pod's.
    node_name: str


class UsageService(Output):
    """Serves the team counters only as a restart would bring them back, or under a new start."""

    name = "usage"

    def __init__(self, store: UsageStore, settings: UsageSettings, host: Host) -> None:
        self.store = store
        self._host, self._clock = host, host.clock
        self.reads_for_new_owner = host.read_soon is not None
        self._read_soon = host.read_soon or (lambda _: None)
        self._mark = SavedMark(store.path)
        # None until it is known what was counted before.
        self._ledger: Ledger | None = None
        self._teams = Teams()
        self._totals = totals.OwnerTotals() if settings.owner_totals else None
        self._team_families: Sequence[Family] = ()
        self._owner_families: Sequence[Family] = ()
        self._node_name = host.node_name
        self._began = self._saved_at = self._counted_until = -math.inf
        self._saved_ids: set[str] = set()
        # Until a scheduler or a user has been seen, nothing is written.
        self._is_in_use = False
        self._is_due = asyncio.Event()
        self._saving = asyncio.Lock()

    def own_families(self) -> Sequence[Family]:
        return (*self._team_families, *self._owner_families)

    def running(self) -> list[UsageRecord]:
        """Return the records that are not finished, as of the last cycle."""
        ledger = self._ledger
        return [each.as_record(ledger.offset) for each in ledger.open] if ledger else []

    def report_new_owner(self, device: DeviceKey) -> None:
        if self._ledger:
            self._ledger.note_allocation(device, self._clock())
        self._read_soon(device[0])

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        if (ledger := self._ledger) is None:
            return
        if not (self._is_in_use or snapshot.unresolved or _has_host_owners(snapshot)):
            return
        self._is_in_use = True
        is_named_after_pods = any(each.node_name for each in snapshot.devices)
        self._node_name = self._host.node_name if is_named_after_pods else snapshot.node_name
        now = self._follow_clocks(ledger)
        ledger.take(snapshot, now)
        if self._has_news(ledger) or any(each.missed_at for each in ledger.open):
            self._is_due.set()

    def report_xid(self, event: XidEvent) -> None:
        if self._ledger:
            now = self._clock()
            self._ledger.xids.add(event, now - max(self._host.wall() - event.at, 0), now)

    def statuses(self) -> Sequence[SourceStatus]:
        problem = self.store.problem if self._is_in_use or not self._ledger else ""
        return [SourceStatus(self.name, False, problem, None)] if problem else []

    async def load(self) -> None:
        """Go on from the stored state. Without a folder to write to, count in memory."""
        try:
            stored, is_marked = await self.store.load(), await self._mark.is_set()
            ended = []
            if self._totals and stored.saved_at is not None:
                ended = await self.store.ended_since(self._host.wall() - totals.KEPT_FOR)
        except OSError as error:
            # The stored state may soon be readable, or another agent may be counting.
            is_passing = isinstance(error, TimeoutError | BlockingIOError) or is_shortage(error)
            if not (is_passing or self._ledger):
                self._begin(Stored(), [], is_marked=False)
            return
        if self._ledger is None:
            self._begin(stored, ended, is_marked=is_marked)
        else:
            ledger = self._ledger
            known = {each.record.id for each in ledger.open}
            for record in stored.running:
                is_ended = ledger.ended.may_have(subject_in(record), record.run_id, math.inf)
                if record.id not in known and not is_ended:
                    self.store.finish(replace(record, is_running=False))

    async def keep_counting(self) -> NoReturn:
        while True:
            self._is_due.clear()
            await self.settle()
            await asyncio.sleep(_PACE)
            ledger = self._ledger
            is_ending = ledger and any(each.is_over for each in ledger.open)
            pause = SAVE_PERIOD / 2 if ledger else _LOAD_RETRY
            await wait_event(0 if is_ending else pause - _PACE, self._is_due)

    async def settle(self, *, at_once: bool = False) -> None:
        """Finish the records that are over. Bill and save if there is news, or if it is time."""
        async with self._saving:
            if not (self._ledger and self.store.is_loaded):
                await self.load()
            if (ledger := self._ledger) is None or not self._is_in_use:
                return
            now = self._follow_clocks(ledger)
            closed = ledger.close_due(now, at_once=at_once)
            for record in self._bill(closed, ledger.offset):
                self._finish(record, now)
            has_ended = bool(closed or (self.store.unsaved and not self.store.problem))
            is_due = at_once or now >= self._saved_at + self._save_period(ledger, has_ended)
            if self._totals:
                self._owner_families = owner_families(self._totals.runs(self.running(), now))
            if is_due:
                await self._save(ledger, now)
            if closed or (is_due and has_ended):
                self._host.changed()

    async def flush(self) -> None:
        await self.settle(at_once=True)

    def _begin(self, stored: Stored, ended: Sequence[UsageRecord], *, is_marked: bool) -> None:
        host, notes = self._host, _notes_in(stored)
        if stored.notes and not notes:
            log.error("%s is partly damaged; the teams' counters begin again", self.store.path)
        now, wall = self._clock(), host.wall()
        is_same_boot = notes is not None and notes.boot_id == host.boot_id
        offset = notes.offset if notes and is_same_boot else wall - now
        ledger = Ledger(host.schedulers, self._read_soon, offset, host.interval + _LATENESS)
        self._began, self._counted_until = now, notes.counted_until if notes else wall
        ledger.ended.forgotten_until = self._counted_until - (_ENDINGS_STORED_FOR if notes else 0)
        for ending in notes.endings if notes else ():
            ledger.ended.add(ending, now)
        # Without the stored counters, nobody knows how much of the past has been billed.
        ledger.bills_from = min(notes.bills_from - offset, now) if notes and is_marked else now
        if notes and is_marked:
            self._teams = Teams(stored.counters)
            self._teams.expire(now + offset)
            self._team_families = team_families(self._teams.counters())
        for record in sorted(ended, key=lambda each: each.end):
            if self._totals:
                self._totals.add(record, now)
        if notes and not is_same_boot:
            booted = wall - time.clock_gettime(time.CLOCK_BOOTTIME)
            ledger.booted_at = booted - offset if booted > (stored.saved_at or wall) else now
        for record in stored.running:
            weight = notes.weights.get(record.id) if notes else None
            holding = ledger.resume(record, weight, now, has_rebooted=not is_same_boot)
            holding.has_own_start = not (notes and record.id in notes.without_start)
        self._ledger, self._is_in_use = ledger, stored.saved_at is not None
        for scheduler in host.schedulers:
            own = [each for each in stored.running if each.owner.get("source") == scheduler.name]
            scheduler.follow_runs(self._counted_until if notes else None, own)

    def _follow_clocks(self, ledger: Ledger) -> float:
        now, before = self._clock(), ledger.offset
        ledger.follow_wall_clock(self._host.wall() - now)
        if step := ledger.offset - before:
            self._teams.move_times(step)
            self._counted_until += step
            ledger.ended.forgotten_until += step
        return now

    def _save_period(self, ledger: Ledger, has_ended: bool) -> float:
        longest = SAVE_PERIOD - _PACE
        if has_ended or self._has_news(ledger):
            return min(len(ledger.open) * _SAVE_PAUSE_PER_RECORD, longest)
        return longest if ledger.open or self.store.problem else _IDLE_SAVE_PERIOD

    def _has_news(self, ledger: Ledger) -> bool:
        is_first = self._saved_at == -math.inf
        return is_first or any(each.record.id not in self._saved_ids for each in ledger.open)

    def _bill(self, holdings: Sequence[Holding], offset: float) -> list[UsageRecord]:
        records = [each.as_record(offset, each.billable_until(_BILLING_DELAY)) for each in holdings]
        self._teams.bill(zip(holdings, records, strict=True), self._node_name, self._host.wall())
        return records

    def _finish(self, record: UsageRecord, now: float) -> None:
        self.store.finish(record)
        if self._totals:
            self._totals.add(record, now)

    async def _save(self, ledger: Ledger, now: float) -> None:
        wall = now + ledger.offset
        self._teams.expire(wall)
        running = self._bill(ledger.open, ledger.offset)
        counters = self._teams.counters()
        self._saved_at, self._saved_ids = now, {each.id for each in running}
        if now > self._began + _CATCH_UP:
            self._counted_until = wall - _BILLING_DELAY
        is_saved = False
        if self.store.is_loaded:
            with contextlib.suppress(OSError):  # the store's `problem` reports it
                await self.store.save(running, counters, wall, self._encode_notes(ledger, now))
                is_saved = True
        if is_saved:
            await self._mark.set()
        if is_saved or await self._mark.remove():
            self._team_families = team_families(counters)

    def _encode_notes(self, ledger: Ledger, now: float) -> str:
        weights = {each.record.id: each.weight for each in ledger.open}
        bills_from = ledger.bills_from + ledger.offset
        notes = Notes[msgspec.Raw](
            self._host.boot_id, ledger.offset, bills_from, self._counted_until, weights
        )
        notes.without_start = [each.record.id for each in ledger.open if not each.has_own_start]
        notes.endings = ledger.ended.since(
            self._counted_until - _ENDINGS_STORED_FOR, now - _ENDINGS_STORED_FOR
        )
        return encode(notes).decode()


def _has_host_owners(snapshot: Snapshot) -> bool:
    return any(each.host_owners for each in snapshot.devices)


def _notes_in(stored: Stored) -> Notes[Ending] | None:
    try:
        return msgspec.json.decode(stored.notes, type=Notes[Ending])
    except (ValueError, RecursionError):
        return None
