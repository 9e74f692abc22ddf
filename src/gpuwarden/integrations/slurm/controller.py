"""Asks the controller about each job once, one call at a time, and spares one that fails."""

import contextlib
import math
import random
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from gpuwarden.base.programs import TooMuchOutputError
from gpuwarden.integrations.slurm.job_records import Record, narrower_name, parse_json, parse_text
from gpuwarden.integrations.slurm.programs import ProgramError, Programs, failure_of
from gpuwarden.integrations.slurm.state import Allocation

FIRST_PAUSE = 5.0
# For a controller that fails, and for a job that it cannot tell about.
LONGEST_PAUSE = 60.0
LONGEST_JOB_PAUSE = 600.0
# Before 23.02, squeue --json prints the whole cluster's queue.
QUEUE_PAUSE = 30.0


@dataclass
class JobQuery:
    """What is known of one run of a job."""

    name: str
    job_id: str
    allocation: Allocation | None = None
    unanswered: bool = False
    needs_queue: bool = False
    tries: int = 0
    due: float = -math.inf


class _UnknownJobError(Exception):
    pass


class Controller:
    def __init__(self, programs: Programs, clock: Callable[[], float] = time.monotonic) -> None:
        # Of the last call, if it failed.
        self.problem = ""
        self._programs = programs
        self._clock = clock
        self._failures = 0
        self._rests_until = -math.inf
        self._queue_rests_until = -math.inf

    async def ask_next(self, inquiries: Collection[JobQuery]) -> float:
        """Ask about the job that is most due, if any is. Returns when the next one will be."""
        waiting = [each for each in inquiries if each.allocation is None]
        inquiry = min(waiting, key=self._due, default=None)
        if inquiry and self._due(inquiry) <= self._clock():
            await self._ask(inquiry, waiting)
        return min((self._due(each) for each in waiting if not each.allocation), default=math.inf)

    def _due(self, inquiry: JobQuery) -> float:
        queue_due = self._queue_rests_until if inquiry.needs_queue else -math.inf
        return max(inquiry.due, self._rests_until, queue_due)

    async def _ask(self, inquiry: JobQuery, waiting: Collection[JobQuery]) -> None:
        try:
            if inquiry.needs_queue:
                await self._ask_queue(waiting)
            else:
                await self._ask_scontrol(inquiry)
        except _UnknownJobError:
            self._postpone(inquiry, unanswered=True)
        except ProgramError as error:
            self.problem = str(error)
            self._failures += 1
            # At random, so that a cluster's nodes do not all return at once.
            pause = _doubled(self._failures, LONGEST_PAUSE) * random.uniform(0.8, 1)
            self._rests_until = self._clock() + pause
            # Should this job be the cause, the others go first.
            inquiry.due = self._rests_until + 0.001
            return
        self.problem, self._failures = "", 0

    async def _ask_scontrol(self, inquiry: JobQuery) -> None:
        try:
            text = await self._show(inquiry.name)
            if text.count("\nJobId=") and (narrower := narrower_name(text, inquiry.name)):
                with contextlib.suppress(ProgramError, _UnknownJobError):  # it may be forged
                    text = await self._show(narrower)
            record = parse_text(text)
        except (ValueError, TooMuchOutputError):
            record = None
        if record and inquiry.name in (record.job_id, record.sluid):
            self._take(inquiry, record)
        else:
            inquiry.needs_queue = True

    async def _show(self, name: str) -> str:
        output = await self._programs.run("scontrol", "show", "job", "-d", name)
        if output.status == 0:
            return output.text
        if re.search(r"Invalid job id|^Job \S+ not found", output.complaint + output.text, re.M):
            raise _UnknownJobError
        raise ProgramError(failure_of("scontrol", output))

    async def _ask_queue(self, waiting: Collection[JobQuery]) -> None:
        """JSON cannot be forged. Its failures are the job's, since a Slurm may lack it."""
        doubtful = [each for each in waiting if each.needs_queue]
        ids = ",".join(each.job_id or each.name for each in doubtful)
        try:
            output = await self._programs.run("squeue", "--json", "--all", "--jobs", ids)
            records = parse_json(output.text, (each.name for each in doubtful))
        except (ValueError, ProgramError, TooMuchOutputError):
            records = []
        self._queue_rests_until = self._clock() + QUEUE_PAUSE
        by_name = {name: record for record in records for name in (record.job_id, record.sluid)}
        for each in doubtful:
            if each.name in by_name:
                self._take(each, by_name[each.name])
            else:
                each.needs_queue = False  # scontrol's answer may have been a passing fault
                self._postpone(each, unanswered=True)

    def _take(self, inquiry: JobQuery, record: Record) -> None:
        inquiry.job_id, inquiry.allocation = record.job_id, record.allocation
        self._postpone(inquiry, unanswered=False)

    def _postpone(self, inquiry: JobQuery, *, unanswered: bool) -> None:
        inquiry.tries += 1
        inquiry.unanswered = unanswered
        inquiry.due = self._clock() + _doubled(inquiry.tries, LONGEST_JOB_PAUSE)


def _doubled(times: int, longest: float) -> float:
    return min(longest, FIRST_PAUSE * 2.0 ** min(times - 1, 20))
