"""Follows the Slurm jobs on this node.

Listing the jobs, asking the controller, reading Slurm's files and reading the jobs' processes each
have a task, so that none can hold another up.
"""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.timeouts import Poller, wait_event
from gpuwarden.integrations import Context
from gpuwarden.integrations.slurm import local_jobs
from gpuwarden.integrations.slurm.configuration import Configuration
from gpuwarden.integrations.slurm.controller import Controller, JobQuery, Versions
from gpuwarden.integrations.slurm.gres_map import MapCheck
from gpuwarden.integrations.slurm.nodes import Nodes
from gpuwarden.integrations.slurm.programs import ProgramError, Programs
from gpuwarden.integrations.slurm.resolver import SlurmResolver
from gpuwarden.integrations.slurm.settings import SlurmSettings
from gpuwarden.integrations.slurm.state import Detection, GresOrder, Job, SlurmState, Version
from gpuwarden.model.checks import Expectation
from gpuwarden.model.owners import SLURM
from gpuwarden.model.snapshot import Device, Snapshot, SourceStatus
from gpuwarden.model.usage import Run, UsageRecord
from gpuwarden.owners.inventory import Inventory
from gpuwarden.owners.resolver import ProcessView, Resolver
from gpuwarden.owners.source import LOCAL_TIMEOUT, OwnerSource, Unused

if TYPE_CHECKING:
    from gpuwarden.integrations.slurm.job_runs import JobRuns

log = logging.getLogger(__name__)

PERIOD = 1.0
# Used while each listing runs scontrol.
SLOW_PERIOD = 2.0
FILES_PERIOD = 5.0
# How long the last list of jobs stays valid while listing fails.
LIST_KEPT_FOR = 10.0
FILES_TIMEOUT = 30.0
PROCESS_TIMEOUT = 5.0
_CALL_GAP = 0.05
_MIG_PROFILE = re.compile(r"[0-9]g\.[0-9]+gb")


@dataclass
class _ListedJob:
    """A job that is on the node, and what has been learned about it."""

    local: local_jobs.LocalJob
    since: float
    query: JobQuery
    facts: local_jobs.ProcessFacts = field(default_factory=local_jobs.ProcessFacts)
    # Each job has its own, so that one whose process is stuck holds up no other.
    io: SerialIO = field(default_factory=lambda: SerialIO(PROCESS_TIMEOUT))


@dataclass(frozen=True)
class _Orders:
    """Gives each Slurm node's order of devices, with its slurmd's version where that matters."""

    configuration: Configuration | None
    versions: Mapping[str, Version]
    want_version: Callable[[str], None]

    def __call__(self, node: str) -> GresOrder:
        if self.configuration is None:
            return GresOrder(problem="reading slurm.conf hangs; check its file system")
        order = self.configuration.order_of(node)
        if order.detection is not Detection.NVML:
            return order
        self.want_version(node)
        return replace(order, version=self.versions.get(node))


class SlurmSource(OwnerSource):
    """Follows this node's jobs, and calls `changed` when their state changes."""

    name = SLURM

    def __init__(self, settings: SlurmSettings, context: Context) -> None:
        self._poller = Poller()
        self._has_polled = self._is_found = self._has_tasks = False
        # Most nodes without Slurm will never have it.
        self._search_pause = Backoff(2 * PERIOD, local_jobs.THOROUGH_PERIOD)
        self._settings = settings
        self._context = context
        self._clock = context.clock
        self._map_check: MapCheck | None = None
        self.programs = Programs(settings)
        self.nodes = Nodes(self.programs, self.node_on_host)
        self._local = local_jobs.LocalJobs(settings, self.programs, context)
        self._controller = Controller(self.programs, context.clock)
        self._versions = Versions(self.programs, context.clock)
        self._files_io = SerialIO(FILES_TIMEOUT)
        self._configuration: Configuration | None = None
        self._conf_problem = ""
        self._files_failed = False
        self._jobs: dict[str, _ListedJob] = {}
        self._listed_at: float | None = None
        # None until the first list has been tried.
        self._list_problem: str | None = None
        self._last_success: float | None = None
        self._new_questions = asyncio.Event()
        self._notified: object = None
        # What `follow_runs` was given. The runs are kept from the first list of jobs on.
        self._to_follow: tuple[float | None, Sequence[UsageRecord]] | None = None
        self._job_runs: JobRuns | None = None

    @property
    def node_name(self) -> str | None:
        """The node's name in Slurm's files. None for a slurmd in a pod, which has the pod's."""
        if self._configuration is None or self._local.in_pod:
            return None
        return self._configuration.node_name

    def start(self) -> None:
        self._context.tasks.supervise(self.name, self.run)

    def resolve(
        self, inventory: Inventory, processes: ProcessView, earlier: Sequence[Resolver]
    ) -> Resolver | None:
        if (state := self.state()) is None:
            return None
        pods = {key: pods for each in earlier for key, pods in each.holding_pods().items()}
        resolver = SlurmResolver(inventory, state, processes, pods, self._map_check)
        resolver.node_name = None if self._settings.given_name else state.node
        self._map_check = resolver.check
        if self._job_runs and inventory.devices:
            self._job_runs.resolver = resolver
        return resolver

    def is_current(self) -> bool:
        return self._is_listed and not self._list_problem

    def follow_runs(self, since: float | None, running: Sequence[UsageRecord]) -> None:
        self._to_follow = since, running

    def runs(self) -> Iterable[Run]:
        return self._job_runs.runs() if self._job_runs else ()

    def node_on_host(self) -> str | None:
        """Return the Slurm node, unless slurmd runs in a pod and so has only that pod's GPUs."""
        state = self.state()
        return state.node if state and not state.in_pod else None

    def expectation(self) -> Expectation | None:
        """Say how many GPUs slurm.conf gives this node, unless it counts slices."""
        if self._configuration is None or (node := self.node_name) is None:
            return None
        order = self._configuration.order_of(node)
        if not order.count or any(_MIG_PROFILE.search(each.type) for each in order.entries):
            return None
        return Expectation(order.count, "slurm.conf", counts_slices=True)

    async def doubts(self, devices: Sequence[Device], snapshot: Snapshot) -> Sequence[str]:
        """Ask the controller, which alone knows of a job in its prolog or without a job step."""
        if (state := self.state()) is None or state.in_pod:
            return []
        try:
            present = await self.nodes.jobs()
        except ActionError as error:
            return [f"Slurm cannot tell who holds it: {error}"]
        if not snapshot.unresolved_count(self.name):
            present -= {job.job_id for job in state.jobs if job.allocation}
        return [f"job {job} is on the node, and may hold it" for job in sorted(present)]

    def unused(self) -> Unused | None:
        if self._list_problem is not None:
            return None
        return Unused(
            "Slurm's jobs are not shown, since neither slurmd nor a job's cgroup was found",
            "under Slurm, run the agent on the host or give --host-root",
        )

    def state(self) -> SlurmState | None:
        """Return all that is known of the node's jobs, or None on a node without Slurm."""
        if self._list_problem is None:
            return None
        conf, settings = self._configuration, self._settings
        jobs = self._jobs if self._is_listed else {}
        is_proven = self._is_listed and self._local.sees_jobs
        names = (self.node_name, settings.given_name, *settings.host_names)
        return SlurmState(
            jobs=tuple(self._state_of(name, job) for name, job in jobs.items()),
            listed=self._is_listed,
            list_is_proven=is_proven,
            by_pid={pid: name for name, job in jobs.items() for pid in job.local.listed_pids()},
            node=next((name for name in names if name), ""),
            in_pod=self._local.in_pod,
            order_of=_Orders(conf, self._versions.known, self._want_version),
            shows_every_job=bool(is_proven and conf and conf.shows_stepless_jobs),
            confines_devices=bool(conf and conf.confines_devices),
        )

    def statuses(self) -> Sequence[SourceStatus]:
        if self._list_problem is None:
            return []
        problem = self._problem
        return [SourceStatus(SLURM, not problem, problem, self._last_success)]

    async def run(self) -> NoReturn:
        """Follow Slurm. After an exception its jobs are unknown until it is called again."""
        try:
            async with asyncio.TaskGroup() as tasks:
                await self._poller.run(partial(self._poll, tasks))
        finally:
            self._has_tasks, self._listed_at, self._notified = False, None, None
            if self._is_found:
                self._list_problem = "this node's jobs are not being listed; see the log"

    async def confirm(self, moment: float, timeout: float) -> None:
        await self._confirm(moment, min(timeout, LOCAL_TIMEOUT))

    async def refresh(self, timeout: float) -> None:
        # A repair must not miss a slurmd that has started since the last search.
        if not self._is_found:
            self._local.searched_at = -math.inf
            await self._poller.confirm(time.monotonic(), timeout)
        await self._confirm(time.monotonic(), timeout)

    async def _confirm(self, moment: float, timeout: float) -> None:
        # Only cgroups are cheap enough to be listed after every sample.
        if self._local.has_cgroups or not self._has_polled:
            await self._poller.confirm(moment, timeout)

    async def is_present(self) -> bool:
        """Search for slurmd and its cgroups, and return whether to use Slurm here."""
        try:
            in_cgroups = await self._local.search()
        except local_jobs.SearchError:
            in_cgroups = {}
        except ProgramError:  # Slurm's cgroups are there, and may hold jobs
            return True
        return bool(self._settings.is_configured or self._local.daemon or in_cgroups)

    async def read_files(self) -> None:
        """Read Slurm's files if they have changed. While they hang, the last content is used."""
        last, daemon, io = self._configuration, self._local.daemon, self._files_io
        if daemon and daemon.in_pod:
            daemon = None
        try:
            if last is None or await io.run(partial(last.is_outdated, daemon)):
                self._take_files(await io.run(partial(Configuration, self._settings, daemon)))
            self._files_failed = False
        except OSError as error:
            if not self._files_failed:
                log.warning("cannot read Slurm's files: %s; check their mount", error.strerror)
            self._files_failed = True

    def _take_files(self, fresh: Configuration) -> None:
        if fresh.path and fresh.problem not in ("", self._conf_problem):
            log.warning("%s; correct that, or give --node-name and --gres-map", fresh.problem)
        self._conf_problem = fresh.problem
        # slurmd goes on with what it read last, too.
        if self._configuration is None or self._configuration.problem or not fresh.problem:
            self._configuration = fresh
            self.programs.slurm_conf = fresh.path
            if self.node_name and fresh.order_of(self.node_name).detection is Detection.NVML:
                self._want_version(self.node_name)
            self._notify()

    async def list_jobs(self) -> None:
        """List the node's jobs, and have the controller asked about the new ones."""
        try:
            found = await self._local.list()
        except ProgramError as error:
            self._list_problem = str(error)
        else:
            self._listed_at, self._list_problem = self._clock(), ""
            self._jobs = {name: self._listed_job(name, local) for name, local in found.items()}
            self._pass_list_on()
        if not self._problem:
            self._last_success = round(time.time(), 3)
        self._notify()

    async def ask_controller(self) -> float:
        """Ask the controller what is due, and return when to ask again."""
        await self._versions.ask_next()
        if self._job_runs:
            await self._job_runs.look_back()
        await self._controller.ask_next(self._queries())
        if self._job_runs:
            self._job_runs.update()
        self._notify()
        look_back_due = self._job_runs.look_back_due if self._job_runs else math.inf
        return min(self._versions.due, look_back_due, self._controller.next_due(self._queries()))

    async def read_processes(self) -> None:
        """Read the environment of each job on which the controller gives no answer."""
        proc = self._settings.host_root / "proc"
        for name, job in list(self._jobs.items()):
            if self._is_unanswered(job.query):
                with contextlib.suppress(OSError):  # the last facts stay
                    read = partial(local_jobs.read_process_facts, proc, name, job.local)
                    job.facts = await job.io.run(read)
        self._notify()

    async def _poll(self, tasks: asyncio.TaskGroup) -> float:
        if not self._is_found and await self.is_present():
            self._is_found = True
            log.info("owners come from Slurm")
        if self._is_found:
            if not self._has_tasks:
                await self._start_tasks(tasks)
            await self.list_jobs()
        self._has_polled = True
        if not self._is_found:
            return self._search_pause.next()
        self.period = PERIOD if self._local.has_cgroups else SLOW_PERIOD
        return self.period

    async def _start_tasks(self, tasks: asyncio.TaskGroup) -> None:
        """Wait briefly for the files and the version, so that the first list has a map."""
        self._has_tasks = True
        configured, asked = asyncio.Event(), asyncio.Event()
        tasks.create_task(_repeat(self.read_files, configured))
        await wait_event(PERIOD, configured)
        tasks.create_task(self._keep_asking(asked))
        await wait_event(PERIOD, asked)
        tasks.create_task(_repeat(self.read_processes, asyncio.Event()))

    async def _keep_asking(self, asked_once: asyncio.Event) -> NoReturn:
        while True:
            self._new_questions.clear()
            due = await self.ask_controller()
            asked_once.set()
            await asyncio.sleep(_CALL_GAP)
            await wait_event(due - self._clock(), self._new_questions)

    def _queries(self) -> list[JobQuery]:
        about_ends = self._job_runs.questions.values() if self._job_runs else ()
        return [*(job.query for job in self._jobs.values()), *about_ends]

    def _pass_list_on(self) -> None:
        """Give a new list of jobs to `JobRuns`, which only a Slurm node that counts usage loads."""
        if self._to_follow is None:
            return
        if self._job_runs is None:
            from gpuwarden.integrations.slurm.job_runs import JobRuns

            self._job_runs = JobRuns(self.programs, self._clock, self._new_questions.set)
            self._job_runs.resume(*self._to_follow)
        cluster_size = self._configuration.node_count if self._configuration else 1
        self._job_runs.take_list([e.query for e in self._jobs.values()], self.period, cluster_size)

    def _want_version(self, node: str) -> None:
        if self._versions.want(node):
            self._new_questions.set()

    def _listed_job(self, name: str, local: local_jobs.LocalJob) -> _ListedJob:
        job = self._jobs.get(name)
        if job and local.continues(job.local):
            job.local = local
            return job
        self._versions.recheck_old()
        self._new_questions.set()
        return _ListedJob(local, self._clock(), JobQuery.about(name))

    def _state_of(self, name: str, job: _ListedJob) -> Job:
        query = job.query
        job_id, unanswered = query.job_id or job.facts.job_id, self._is_unanswered(query)
        indexes = job.facts.indexes if unanswered else frozenset()
        return Job(name, job.since, job_id, query.allocation, unanswered, indexes, query.run)

    def _is_unanswered(self, query: JobQuery) -> bool:
        return query.allocation is None and (query.unanswered or bool(self._controller.problem))

    @property
    def _is_listed(self) -> bool:
        return self._listed_at is not None and self._clock() - self._listed_at < LIST_KEPT_FOR

    @property
    def _problem(self) -> str:
        if self._list_problem or not self._is_listed:
            return self._list_problem or "listing this node's jobs hangs; see the kernel log"
        # With nothing to ask, nobody knows whether the controller is back.
        waiting = any(job.query.allocation is None for job in self._jobs.values())
        return self._controller.problem if waiting else ""

    def _notify(self) -> None:
        state = (self.state(), self._problem, self.runs())
        if state != self._notified:
            self._notified = state
            self._context.changed()


async def _repeat(work: Callable[[], Awaitable[None]], done_once: asyncio.Event) -> NoReturn:
    while True:
        await work()
        done_once.set()
        await asyncio.sleep(FILES_PERIOD)
