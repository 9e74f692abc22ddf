"""Asks Slurm's controller about each job and each slurmd's version, one call at a time."""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from gpuwarden.base.backoff import Backoff
from gpuwarden.integrations.slurm.job_records import (
    JobRecord,
    narrower_name,
    parse_json,
    parse_text,
)
from gpuwarden.integrations.slurm.programs import OutputLimitError, ProgramError, Programs
from gpuwarden.integrations.slurm.state import SLICES_LAST_SINCE, Allocation, JobRun, Version

FIRST_PAUSE = 5.0
# For a controller that fails, and for a job that it does not report.
LONGEST_PAUSE = 60.0
LONGEST_JOB_PAUSE = 600.0
# Before 23.02, squeue --json prints the whole cluster's queue.
QUEUE_PAUSE = 30.0
VERSION_PAUSE = 60.0
_MAX_NODES = 100
# The line comes before those that hold free text.
_VERSION = re.compile(
    r"^[ \t]+NodeAddr=\S+ NodeHostName=.*?\bVersion=([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", re.M
)


@dataclass
class JobQuery:
    """What the controller has reported about one run of a job, and when to ask it next."""

    name: str
    job_id: str
    allocation: Allocation | None = None
    unanswered: bool = False
    # scontrol's text was ambiguous, so squeue has to decide.
    needs_queue: bool = False
    backoff: Backoff = field(default_factory=lambda: Backoff(FIRST_PAUSE, LONGEST_JOB_PAUSE))
    due: float = -math.inf
    # None for a job that is waiting to run.
    run: JobRun | None = None
    # Whether there is an answer that `JobRuns` has not taken yet.
    is_answered: bool = False

    @classmethod
    def about(cls, name: str, due: float = -math.inf) -> Self:
        """Make the query for a job's id, or for a SLUID, whose id is not known yet."""
        return cls(name, name if name.isdecimal() else "", due=due)


class _UnknownJobError(Exception):
    """The controller answers, but does not report the job."""


class Controller:
    """Fills in JobQuery objects from scontrol and squeue, once each, and pauses after failures."""

    def __init__(self, programs: Programs, clock: Callable[[], float]) -> None:
        # Why the last call failed. Empty if it did not.
        self.problem = ""
        self._programs = programs
        self._clock = clock
        self._backoff = Backoff(FIRST_PAUSE, LONGEST_PAUSE, jitter=0.2)
        self._paused_until = -math.inf
        self._queue_paused_until = -math.inf

    async def ask_next(self, queries: Collection[JobQuery]) -> None:
        """Ask about the job that is most due, if any is."""
        waiting = [each for each in queries if each.allocation is None]
        query = min(waiting, key=self._due, default=None)
        if query and self._due(query) <= self._clock():
            await self._ask(query, waiting)

    def next_due(self, queries: Collection[JobQuery]) -> float:
        """Return when `ask_next` has something to ask."""
        return min((self._due(each) for each in queries if not each.allocation), default=math.inf)

    def _due(self, query: JobQuery) -> float:
        queue_due = self._queue_paused_until if query.needs_queue else -math.inf
        return max(query.due, self._paused_until, queue_due)

    async def _ask(self, query: JobQuery, waiting: Collection[JobQuery]) -> None:
        try:
            if query.needs_queue:
                await self._ask_queue(waiting)
            else:
                await self._ask_scontrol(query)
        except _UnknownJobError:
            self._postpone(query, unanswered=True)
        except ProgramError as error:
            self.problem = str(error)
            self._paused_until = self._clock() + self._backoff.next()
            # Should this job be the cause, the others go first.
            query.due = self._paused_until + 0.001
            return
        self.problem = ""
        self._backoff.reset()

    async def _ask_scontrol(self, query: JobQuery) -> None:
        try:
            text = await self._show(query.name)
            if text.count("\nJobId=") and (narrower := narrower_name(text, query.name)):
                with contextlib.suppress(ProgramError, _UnknownJobError):  # it may be forged
                    text = await self._show(narrower)
            record = parse_text(text)
        except (ValueError, OutputLimitError):
            record = None
        if record and query.name in (record.job_id, record.sluid):
            self._store(query, record)
        else:
            query.needs_queue = True

    async def _show(self, name: str) -> str:
        output = await self._programs.run("scontrol", "show", "job", "-d", name, unix_times=True)
        if output.status == 0:
            return output.text
        if re.search(r"Invalid job id|^Job \S+ not found", output.stderr + output.text, re.M):
            raise _UnknownJobError
        raise ProgramError.of("scontrol", output)

    async def _ask_queue(self, waiting: Collection[JobQuery]) -> None:
        """Ask squeue for JSON, which a job cannot forge.

        A failure counts against the jobs and not the controller, since Slurm may lack JSON.
        """
        doubtful = [each for each in waiting if each.needs_queue]
        ids = ",".join(each.job_id or each.name for each in doubtful)
        try:
            output = await self._programs.run("squeue", "--json", "--all", "--jobs", ids)
            records = parse_json(output.text, (each.name for each in doubtful))
        except (ValueError, ProgramError):
            records = []
        self._queue_paused_until = self._clock() + QUEUE_PAUSE
        by_name = {name: record for record in records for name in (record.job_id, record.sluid)}
        for each in doubtful:
            if each.name in by_name:
                self._store(each, by_name[each.name])
            else:
                each.needs_queue = False  # scontrol's answer may have been a passing fault
                self._postpone(each, unanswered=True)

    def _store(self, query: JobQuery, record: JobRecord) -> None:
        query.job_id, query.allocation = record.job_id, record.allocation
        query.run, query.is_answered = record.run, True
        self._postpone(query, unanswered=False)

    def _postpone(self, query: JobQuery, *, unanswered: bool) -> None:
        query.unanswered = unanswered
        query.due = self._clock() + query.backoff.next()


class Versions:
    """Learns each slurmd's version, on which AutoDetect's order depends. scontrol may be newer."""

    def __init__(self, programs: Programs, clock: Callable[[], float]) -> None:
        # By Slurm node. It is replaced, never changed, so that a SlurmState can keep it.
        self.known: Mapping[str, Version] = {}
        self._programs = programs
        self._clock = clock
        self._asked_at: dict[str, float] = {}
        self._to_ask: set[str] = set()

    def want(self, node: str) -> bool:
        """Note that the node's version is needed. Returns whether it was not needed before."""
        if node in self._asked_at:
            return False
        if len(self._asked_at) >= _MAX_NODES:
            self.known, self._asked_at, self._to_ask = {}, {}, set()
        self._asked_at[node] = -math.inf
        self._to_ask.add(node)
        return True

    def recheck_old(self) -> None:
        """Ask again about each old slurmd, since an upgrade would change its order."""
        self._to_ask |= {node for node, each in self.known.items() if each < SLICES_LAST_SINCE}

    @property
    def due(self) -> float:
        """When `ask_next` has something to ask."""
        return min(
            (self._asked_at[node] + VERSION_PAUSE for node in self._to_ask), default=math.inf
        )

    async def ask_next(self) -> None:
        """Ask about one node, if any is due."""
        if self.due > self._clock():
            return
        node = min(self._to_ask, key=self._asked_at.__getitem__)
        found = None
        with contextlib.suppress(ProgramError):
            output = await self._programs.run("scontrol", "show", "node", node)
            found = _VERSION.search(output.text)
        if node in self._asked_at:
            self._asked_at[node] = self._clock()
            if found:
                self.known = {**self.known, node: (int(found[1]), int(found[2]), int(found[3]))}
                self._to_ask.discard(node)
