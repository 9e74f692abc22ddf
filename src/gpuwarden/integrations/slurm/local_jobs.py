"""Lists the jobs on this node and reads their processes, without asking the controller."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from gpuwarden.base.threads import SerialIO
from gpuwarden.host.processes import HostProcess
from gpuwarden.integrations import Context
from gpuwarden.integrations.slurm.cgroups import DEEP, SHALLOW, Cgroups, JobCgroup, step_pids
from gpuwarden.integrations.slurm.daemon import Daemon, DaemonFinder
from gpuwarden.integrations.slurm.programs import ProgramError, Programs
from gpuwarden.integrations.slurm.settings import SlurmSettings

# Searching every process and every pod's cgroups is expensive on a large node.
THOROUGH_PERIOD = 30.0
# Used instead while a slurmd in a pod has made no cgroups yet.
POD_PERIOD = 5.0
SEARCH_TIMEOUT = 10.0

_PID_ROW = re.compile(r"^(-?[0-9]{1,10}) +([0-9]{1,10}) +(\S+)", re.MULTILINE)
_TITLE = re.compile(r"slurmstepd: \[([0-9]{1,10})\.")
_INDEXES = re.compile(r"[0-9]{1,4}(?:,[0-9]{1,4}){0,255}")
_MAX_PER_STEP = 16


class SearchError(ProgramError):
    """The search did not end or could not begin, so it says nothing about Slurm."""


class LocalJob(NamedTuple):
    """A job's cgroup, or else the PIDs of each job step as scontrol lists them."""

    cgroup: JobCgroup | None
    steps: dict[str, list[int]]

    def listed_pids(self) -> list[int]:
        return [pid for pids in self.steps.values() for pid in pids]

    def continues(self, earlier: "LocalJob") -> bool:
        """Whether this is the same run of the job, and not a requeue."""
        if self.cgroup and earlier.cgroup:
            return not self.cgroup.items().isdisjoint(earlier.cgroup.items())
        return True


class LocalJobs:
    """Lists jobs from their cgroups, or with 'scontrol listpids' where there are none."""

    def __init__(self, settings: SlurmSettings, programs: Programs, context: Context) -> None:
        # The last one seen, since jobs outlast a restart of slurmd.
        self.daemon: Daemon | None = None
        # When the last thorough search began. Minus infinity makes the next one thorough.
        self.searched_at = -math.inf
        self._programs = programs
        self._clock = context.clock
        self._finder = DaemonFinder(settings.host_root)
        self._cgroups = Cgroups(settings.host_root)
        self._in_host_pids = context.sees_all_processes
        self._own_proc = str(settings.host_root) == "/"
        self._is_proven = False
        self._io = SerialIO(SEARCH_TIMEOUT)

    @property
    def has_cgroups(self) -> bool:
        return bool(self._cgroups.roots)

    @property
    def sees_jobs(self) -> bool:
        """Whether an empty list proves that there is no job."""
        return self.has_cgroups or self._is_proven

    @property
    def in_pod(self) -> bool:
        return self.daemon.in_pod if self.daemon else self._cgroups.in_pod

    async def search(self) -> dict[str, JobCgroup]:
        """Search for slurmd and its cgroups. Raises ProgramError if those cannot be listed."""
        period = POD_PERIOD if self.in_pod and not self.has_cgroups else THOROUGH_PERIOD
        if thorough := self._clock() - self.searched_at >= period:
            self.searched_at = self._clock()
        try:
            return await self._io.run(lambda: self._search(thorough))
        except OSError as error:
            if thorough:
                self.searched_at = -math.inf
            raise SearchError(
                f"cannot list this node's jobs: {error.strerror}; see the kernel log"
            ) from error

    async def list(self) -> dict[str, LocalJob]:
        """Return the jobs by id or SLUID. Raises ProgramError."""
        in_cgroups = await self.search()
        # A slurmd in a pod is out of scontrol's reach, and has no cgroups before its first job.
        if self.has_cgroups or (self.in_pod and self._cgroups.sees_pods):
            return {name: LocalJob(cgroup, {}) for name, cgroup in in_cgroups.items()}
        if self.in_pod:
            raise ProgramError(
                "the agent cannot see the pods' cgroups; mount the host's /sys/fs/cgroup"
            )
        return await self._ask_step_daemons()

    def _search(self, thorough: bool) -> dict[str, JobCgroup]:
        self.daemon = self._finder.find(thorough=thorough) or self.daemon
        self._cgroups.forget_removed()
        if thorough or not self.has_cgroups:
            self._cgroups.search(DEEP if thorough else SHALLOW)
        if not self.sees_jobs and (slurmd := self._finder.process):
            self._is_proven = self._cgroups.contain(slurmd)
        sees_pids = self._in_host_pids or (self._own_proc and self.daemon is not None)
        try:
            return self._cgroups.jobs(sees_pids=sees_pids)
        except OSError as error:
            raise ProgramError(
                f"cannot list the jobs' cgroups: {error.strerror}; "
                "check the agent's rights and its limit on open files"
            ) from error

    async def _ask_step_daemons(self) -> dict[str, LocalJob]:
        output = await self._programs.run("scontrol", "listpids")
        steps: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for pid, job_id, step in map(re.Match.groups, _PID_ROW.finditer(output.text)):
            steps[job_id][step] += [int(pid)] if int(pid) > 0 else []
        # It also fails on an empty node, and says the same when it cannot look.
        is_empty = output.stderr.startswith("No job steps exist")
        if output.status and not steps and not is_empty:
            cause = output.stderr.partition("\n")[0][:200] or f"status {output.status}"
            raise ProgramError(
                f"there are no job cgroups, and 'scontrol listpids' failed ({cause}); "
                "in a container, mount the host's /sys/fs/cgroup"
            )
        self._is_proven |= bool(steps)
        return {job_id: LocalJob(None, dict(pids)) for job_id, pids in steps.items()}


class ProcessFacts(NamedTuple):
    """The job id from slurmstepd's title, and the GRES indexes from the job's environment."""

    job_id: str = ""
    # The job can set these itself, so they are used only while the controller does not answer.
    indexes: frozenset[int] = frozenset()


def read_process_facts(proc: Path, name: str, job: LocalJob) -> ProcessFacts:
    """Read the first processes of each job step. This can block on one that is stuck."""
    job_id, indexes = "", set[int]()
    for step, pids in (step_pids(job.cgroup) if job.cgroup else job.steps).items():
        # srun passes on the SLURM_JOB_GPUS of the shell that it was started from.
        variable = "SLURM_STEP_GPUS" if step.isdecimal() else "SLURM_JOB_GPUS"
        stated = None
        for process in (HostProcess(proc, pid) for pid in pids[:_MAX_PER_STEP]):
            # A cgroup's PID may be from another PID namespace than this /proc.
            if job.cgroup and not ((origin := process.origin) and origin.job == name):
                continue
            # Any process can take that title, but only root's is Slurm's.
            if (title := _TITLE.match(" ".join(process.arguments))) and process.runs_as_root:
                job_id = title[1]
            elif step != "extern":
                stated = stated or _INDEXES.fullmatch(process.environ.get(variable, ""))
        if stated:
            indexes.update(map(int, stated[0].split(",")))
    return ProcessFacts(job_id, frozenset(indexes))
