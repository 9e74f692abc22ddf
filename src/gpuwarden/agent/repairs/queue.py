"""Carries out requested repairs, and keeps requests.json, so that none runs twice."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from gpuwarden.agent.repairs import endings
from gpuwarden.base import state_files
from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.base.tasks import Tasks
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.timeouts import up_to, wait_event
from gpuwarden.model import control
from gpuwarden.model.addresses import spellings
from gpuwarden.model.cluster import Phase, RepairAction
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import MIG_LAYOUT, RESET, Repair
from gpuwarden.model.tracking import STOPPING, RepairEnding, RepairRecord, TrackedRepair
from gpuwarden.repair.context import Requester
from gpuwarden.repair.journal import IO_TIMEOUT, BusyError, Journal
from gpuwarden.repair.procedure import ActiveRepair

log = logging.getLogger(__name__)

SOURCE = "repair_requests"
VERSION = 1
# Usually far fewer are kept, since each is forgotten when its GpuRepair is deleted.
MAX_FINISHED = 50
_PAUSE = 0.5
# The longest that this file may hold up a repair.
_BRIEF_WAIT = 2.0
_PROCEDURES = {RepairAction.RESET: RESET, RepairAction.MIG_LAYOUT: MIG_LAYOUT}
_LOSS = "the results of the last repairs are forgotten, but no request runs again"


class StoredRequests(msgspec.Struct):
    """The content of requests.json."""

    version: int
    agent_id: str
    repairs: list[RepairRecord] = []


class TrackedRepairs:
    """Implements `RepairQueue` and `Observer`, which document the methods.

    Only the agent that has the file's lock uses it. Another one waits for that lock.
    """

    def __init__(
        self,
        path: Path,
        journal: Journal,
        carry_out: Callable[[control.Command, control.Caller], Awaitable[control.Reply]],
        obstacle: Callable[[], str],
        tasks: Tasks,
    ) -> None:
        self.changed: Callable[[], None] = lambda: None
        self.agent_id = self.problem = ""
        self._path, self._lock, self._io = path, state_files.Lock(path), SerialIO(IO_TIMEOUT)
        self._journal, self._tasks = journal, tasks
        self._carry_out, self._obstacle = carry_out, obstacle
        self._repairs: list[TrackedRepair] = []
        # Those that an earlier agent left unfinished.
        self._interrupted: list[TrackedRepair] = []
        self._requested: TrackedRepair | None = None
        self._is_open, self._is_unsaved = asyncio.Event(), asyncio.Event()
        self._is_closed = False
        self._saved = b""
        tasks.supervise(SOURCE, self._keep_saving)

    @property
    def repairs(self) -> Sequence[TrackedRepair]:
        return tuple(self._repairs)

    def obstacle(self) -> str:
        if earlier := next(iter(self._interrupted), self._requested):
            return self._obstacle() or f"the repair {earlier.record.name} is ending"
        return self._obstacle() if self.agent_id else self.problem or "the agent is starting"

    def start(self, repair: TrackedRepair, command: control.Command) -> None:
        self._requested = repair
        self.add(repair)
        repair.wait_for(None)
        self._tasks.supervise(SOURCE, partial(self._run, repair, command))

    def add(self, repair: TrackedRepair) -> None:
        repair.record.boot_id = repair.record.boot_id or self._journal.boot_id
        repair.changed = self._note_change
        surplus = [each for each in self._repairs if each.is_finished][:-MAX_FINISHED]
        self._repairs = [each for each in self._repairs if each not in surplus] + [repair]
        self._note_change()

    def forget(self, repair: TrackedRepair) -> None:
        self._repairs = [each for each in self._repairs if each is not repair]
        self._is_unsaved.set()

    def show_waiting(self, gpus: Collection[Gpu], obstacle: str | None) -> None:
        """Pass on what the repair under way waits for."""
        entry = self._journal.state.repair
        if entry and not set(entry.gpus).isdisjoint(gpus):
            for each in self._repairs:
                if each.record.is_under_way and each not in self._interrupted:
                    each.wait_for(obstacle)

    async def before_plan(self, requester: Requester) -> None:
        if self._journal.state.repair:  # a dry run leaves an interrupted repair as it is
            return
        self._end_interrupted()
        for each in self._repairs:
            each.record.is_under_way = each.has_left is requester.cancelled
            if each.record.is_under_way and each.record.status.phase is Phase.QUEUED:
                each.wait_for(None)
        await self._try_saving()

    async def after_restore(self, repair: ActiveRepair) -> None:
        if repair.is_recovered:
            await wait_event(_BRIEF_WAIT, self._is_open)
            owners = [each for each in self._interrupted if _may_own(each.record, repair.entry)]
        else:
            owners = [each for each in self._repairs if each.has_left is repair.requester.cancelled]
        for each in owners:
            each.record.ending = endings.after_restore(repair, each.record.ending)
        await self._try_saving()

    async def close(self) -> None:
        """Store the last results, and leave the file to the next agent."""
        self._is_closed = True
        while self._requested and not self._journal.is_in_use:
            self._requested.has_left.set()
            await asyncio.sleep(0.05)
        for each in self._repairs:
            if each.record.spec.automatic and not each.record.is_under_way:
                each.finish(Phase.CANCELLED, endings.AUTOMATIC_STOPPED)
        await self._try_saving()
        self._is_open.clear()
        with contextlib.suppress(OSError):
            await self._io.run(self._lock.release)

    def _note_change(self) -> None:
        self._is_unsaved.set()
        self.changed()

    async def _run(self, repair: TrackedRepair, command: control.Command) -> None:
        try:
            ending = await self._ending_of(repair, command)
        except (InputError, ActionError) as error:
            ending = endings.of_error(repair, error)
        except Exception as error:  # `supervise` would run the request again
            log.exception("a repair request has failed")
            ending = RepairEnding(Phase.FAILED, f"gpuwarden has a bug, please report it: {error!r}")
        if ending.phase is Phase.CANCELLED and self._obstacle() == STOPPING:
            ending = endings.stopped(ending)
        log.info("GpuRepair %s is %s: %s", repair.record.name, ending.phase, ending.message)
        self._requested = None
        repair.finish(ending.phase, ending.message)

    async def _ending_of(self, repair: TrackedRepair, command: control.Command) -> RepairEnding:
        await self._save()
        while not repair.has_left.is_set():
            try:
                return endings.of_reply(repair, await self._carry_out(command, repair))
            except BusyError:
                repair.wait_for(self._obstacle() or "another repair is under way", Phase.QUEUED)
                await wait_event(_PAUSE, repair.has_left)
        return RepairEnding(Phase.CANCELLED, "it was cancelled before it began")

    def _end_interrupted(self) -> None:
        for each in self._interrupted:
            ending = endings.after_restart(each.record, self._journal.boot_id)
            log.info("the repair %s is %s: %s", each.record.name, ending.phase, ending.message)
            each.finish(ending.phase, ending.message)
        self._interrupted = []

    async def _keep_saving(self) -> NoReturn:
        while True:
            if not (self._is_open.is_set() or self._is_closed):
                await self._open()
            elif self._interrupted and not self._obstacle():
                self._end_interrupted()
            elif not self._interrupted:
                await self._is_unsaved.wait()
            with contextlib.suppress(ActionError):
                await self._save()
            await asyncio.sleep(_PAUSE)

    async def _open(self) -> None:
        try:
            stored = await self._io.run(self._read)
        except OSError as error:
            self._set_problem(f"cannot use {self._path}: {state_files.explain(error)}")
            return
        own, self._repairs = self._repairs, []
        for each in (*map(TrackedRepair, stored.repairs), *own):
            self.add(each)
            if not (each in own or each.is_finished):
                self._interrupted.append(each)
                each.wait_for("the agent has restarted, and first finishes or undoes this repair")
        self.agent_id = stored.agent_id
        self._is_open.set()
        self._set_problem("")
        self.changed()

    def _read(self) -> StoredRequests:
        self._lock.acquire()
        if stored := state_files.load(self._path, StoredRequests, VERSION, _LOSS):
            return stored
        # A request names this id before it runs, so the id must be stored by then.
        stored = StoredRequests(VERSION, os.urandom(8).hex())
        state_files.write_atomically(self._path, msgspec.json.encode(stored))
        return stored

    async def _try_saving(self) -> None:
        with contextlib.suppress(ActionError):
            async with up_to(_BRIEF_WAIT):
                await self._save()

    async def _save(self) -> None:
        """Write the file if it differs. Raises ActionError."""
        self._is_unsaved.clear()
        if not self._is_open.is_set():
            raise ActionError(self.problem or f"{STOPPING}; try again")
        records = [each.record for each in self._repairs]
        content = msgspec.json.encode(StoredRequests(VERSION, self.agent_id, records))
        try:
            await self._io.run(partial(self._write, content))
        except OSError as error:
            self._is_unsaved.set()
            self._set_problem(f"cannot write {self._path}: {state_files.explain(error)}")
            raise ActionError(self.problem) from error
        self._set_problem("")

    def _write(self, content: bytes) -> None:
        if content != self._saved:
            self._saved = b""
            state_files.write_atomically(self._path, content)
            self._saved = content

    def _set_problem(self, problem: str) -> None:
        if problem != self.problem:
            self.problem = problem
            self.changed()


def _may_own(record: RepairRecord, entry: Repair) -> bool:
    """Whether the entry may be this request's. A command without an agent may have left another."""
    named = {name.strip().upper() for name in record.spec.gpus}
    has_gpus = not named or all(named & spellings(gpu) for gpu in entry.gpus)
    is_same_kind = _PROCEDURES.get(record.spec.action) == entry.procedure
    return record.is_under_way and is_same_kind and has_gpus
