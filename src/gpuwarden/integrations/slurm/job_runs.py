"""Keeps Slurm's own start and end of each job that has had GPUs here, for the usage records."""

import logging
import math
import random
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.integrations.slurm import past_jobs
from gpuwarden.integrations.slurm.controller import FIRST_PAUSE, LONGEST_PAUSE, JobQuery
from gpuwarden.integrations.slurm.programs import MissingProgramError, ProgramError, Programs
from gpuwarden.integrations.slurm.resolver import SlurmResolver
from gpuwarden.integrations.slurm.state import JobRun
from gpuwarden.model.usage import Run, UsageRecord

log = logging.getLogger(__name__)

ENDED_KEPT_FOR = 90.0
MAX_RUNS = 10_000
# Nodes that would all ask at once spread their calls over this long for each of them.
SPREAD_PER_NODE, LONGEST_SPREAD = 0.03, 30.0
# After a longer absence the controller may have forgotten a job. MinJobAge is 300 s by default.
ACCOUNTING_AFTER = 120.0
# For a job that has no process here and still runs. It must be asked again within MinJobAge.
_FIRST_RECHECK, _LONGEST_RECHECK = 1.0, 120.0
# Lists that are more periods apart than this may have missed a job of a few seconds.
_LONGEST_GAP = 2.5
_CLOCK_SLACK, _MAX_TRIES = 5.0, 30
# While no cycle has told this node's name and devices.
_RESOLVER_PAUSE = 0.25

# A job's id, and that of one of its runs.
_Key = tuple[str, str]


@dataclass
class _Known:
    run: Run
    node_count: int = 1
    forget_at: float = math.inf


class JobRuns:
    """Learns a run's start from the answer that names its devices, and asks once for its end."""

    def __init__(
        self, programs: Programs, clock: Callable[[], float], wake: Callable[[], None]
    ) -> None:
        """`wake` is called when there is something new to ask Slurm."""
        # The last cycle's, which knows this node's name and devices.
        self.resolver: SlurmResolver | None = None
        # What to ask the controller, by job id.
        self.questions: dict[str, JobQuery] = {}
        self._programs, self._clock, self._wake = programs, clock, wake
        self._known: dict[_Key, _Known] = {}
        # Of the runs that an earlier agent left open, the start and the last time counted.
        self._resumed: dict[str, tuple[int, float]] = {}
        # The jobs of the last list, and its time.
        self._local: Collection[JobQuery] = ()
        self._listed_at = math.inf
        self._gap_count = 0
        self._rechecks: dict[str, Backoff] = {}
        # The Unix time from which ended jobs are still to be looked for, and when to do that.
        self._missed_since: float | None = None
        self._look_back_at = math.inf
        self._backoff, self._tries = Backoff(FIRST_PAUSE, LONGEST_PAUSE, jitter=0.2), 0

    def runs(self) -> list[Run]:
        return [each.run for each in self._known.values()]

    def resume(self, since: float | None, running: Sequence[UsageRecord]) -> None:
        """Take over from an agent that counted until the Unix time `since`."""
        self._missed_since = since
        for record in running:
            labels = tuple(each for each in record.owner.items() if each[0] != "source")
            job_id, run = record.owner.get("job_id", ""), Run(id=record.run_id, labels=labels)
            self._known.setdefault((job_id, run.id), _Known(run))
            if run.id.isdecimal():
                self._resumed[job_id] = int(run.id), record.end

    def take_list(self, local: Collection[JobQuery], period: float, cluster_size: int) -> None:
        """Take the jobs that are on the node now. They are listed every `period` seconds."""
        now, earlier, self._local = self._clock(), self._local, local
        gap, self._listed_at = now - self._listed_at, now
        if gap > _LONGEST_GAP * period:
            self._gap_count += 1
            self._missed_since = min(time.time() - gap, self._missed_since or math.inf)
        if self._missed_since is not None and self._look_back_at == math.inf:
            self._look_back_at = now + _spread(cluster_size)
            self._wake()
        for query in earlier:
            if query.allocation is None and all(query is not each for each in local):
                self._ask(query.job_id or query.name, 1)
        self.update()

    def update(self) -> None:
        """Take the controller's answers, and ask about the runs that have left the node."""
        for query in self._local:
            if query.run and query.is_answered:
                query.run, query.is_answered = self._with_first_name(query.run), False
                self._take(query.run)
        for name, query in list(self.questions.items()):
            if query.is_answered or query.unanswered:
                del self.questions[name]
                self._take_answer(query)
        now, here = self._clock(), self._runs_here()
        for key, known in list(self._known.items()):
            if now >= known.forget_at:
                del self._known[key]
            elif key in here:
                self.questions.pop(key[0], None)
                self._rechecks.pop(key[0], None)
            elif known.run.end is None and (key[0], None) not in here and not self._missed_since:
                if all(job_id != key[0] for job_id, _ in here):
                    self._ask(key[0], known.node_count)
                elif key[1]:  # the job was requeued, and the controller knows only its new run
                    del self._known[key]
        for job_id in self._rechecks.keys() - {job_id for job_id, _ in self._known}:
            del self._rechecks[job_id]

    @property
    def look_back_due(self) -> float:
        """When `look_back` has something to do."""
        earliest = -math.inf if self.resolver else self._clock() + _RESOLVER_PAUSE
        return max(self._look_back_at, earliest)

    async def look_back(self) -> None:
        """Look for the jobs that ended while none were listed, if that is due."""
        since, resolver, gap_count = self._missed_since, self.resolver, self._gap_count
        if since is None or resolver is None or self._clock() < self._look_back_at:
            return
        try:
            await self._find_ended(resolver.nodes, since - _CLOCK_SLACK)
        except ProgramError as error:
            self._tries += 1
            if self._tries < _MAX_TRIES and not isinstance(error, MissingProgramError):
                self._look_back_at = self._clock() + self._backoff.next()
                return
            log.warning("jobs that ended while the agent was away get no usage record: %s", error)
        if self._gap_count == gap_count:  # else the answer may be older than the newest gap
            self._missed_since = None
        self._look_back_at, self._tries = math.inf, 0
        self._backoff.reset()

    async def _find_ended(self, nodes: Sequence[str], since: float) -> None:
        listed = await past_jobs.ended_in_queue(self._programs, nodes, since)
        for job_id, _ in sorted(listed):
            self._ask(job_id, 1)
        if (absence := time.time() - since) < ACCOUNTING_AFTER:
            return
        try:
            accounted = await past_jobs.ended_in_accounting(self._programs, nodes, absence)
        except ProgramError as error:
            log.info("only jobs that the controller still knows get a usage record: %s", error)
            return
        last_starts = dict(sorted(listed))
        for run in past_jobs.join_resized(accounted, self._resumed):
            is_listed = (run.start or 0) >= last_starts.get(run.job_id, math.inf)
            if not is_listed and (run.end or 0) >= since:
                self._take(run)

    def _runs_here(self) -> set[tuple[str, str | None]]:
        """Return the keys of the listed jobs, with None for a run that is not known yet."""
        return {(each.job_id, each.run.id if each.run else None) for each in self._local}

    def _ask(self, job_id: str, node_count: int) -> None:
        if job_id not in self.questions and len(self.questions) < MAX_RUNS:
            recheck = self._rechecks.get(job_id)
            due = self._clock() + _spread(node_count) + (recheck.next() if recheck else 0)
            self.questions[job_id] = JobQuery.about(job_id, due)
            self._wake()

    def _take_answer(self, query: JobQuery) -> None:
        """Forget the job's open runs, except for one that the controller still knows."""
        run, resolver = query.run, self.resolver
        if run and resolver and run.node_count > 1 and run.nodes.isdisjoint(resolver.nodes):
            run = run if run.has_ended else None  # it has given this node up
        here = self._runs_here()
        for key, known in list(self._known.items()):
            is_open = key[0] == query.job_id and known.run.end is None and key not in here
            if is_open and not (run and run.id == key[1] and (run.end or not run.has_ended)):
                del self._known[key]
        if run and run.end:
            self._take(run)
        elif run and (run.job_id, run.id) in self._known:
            self._rechecks.setdefault(run.job_id, Backoff(_FIRST_RECHECK, _LONGEST_RECHECK, 2, 0.2))

    def _take(self, job: JobRun) -> None:
        key = job.job_id, job.id
        known = self._known.get(key)
        if not (known or (job.gres and len(self._known) < MAX_RUNS)):
            return
        if job.has_ended and not job.end:
            return
        job = self._with_first_name(job)
        devices = self.resolver.possible_devices(job) if self.resolver and job.end else ()
        run = Run(
            id=job.id,
            labels=job.labels,
            number=job.restarts,
            start=job.start,
            end=job.end,
            uid=job.uid,
            details=dict(job.names),
            devices=devices,
        )
        forget_at = self._clock() + ENDED_KEPT_FOR if job.end else math.inf
        self._known[key] = _Known(run, job.node_count, forget_at)

    def _with_first_name(self, job: JobRun) -> JobRun:
        """Keep the name that a job had first, since a new one would make new series."""
        for (job_id, _), known in self._known.items():
            if job_id == job.job_id and (name := dict(known.run.labels).get("job_name")):
                return replace(job, names=tuple((dict(job.names) | {"job_name": name}).items()))
        return job


def _spread(node_count: int) -> float:
    """Choose a delay, so that this many nodes do not all ask at once."""
    return random.uniform(0, min(max(node_count - 1, 0) * SPREAD_PER_NODE, LONGEST_SPREAD))
