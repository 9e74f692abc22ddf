"""Lists the jobs on this node without asking the controller."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gpuwarden.base.programs import TooMuchOutputError
from gpuwarden.base.threads import SerialIO
from gpuwarden.integrations.slurm.cgroups import DEEP, SHALLOW, Cgroups, JobCgroup
from gpuwarden.integrations.slurm.daemon import Daemon, DaemonFinder
from gpuwarden.integrations.slurm.programs import ProgramError, Programs
from gpuwarden.integrations.slurm.settings import SlurmSettings

# Searching every process and every pod's cgroups is expensive on a large node.
THOROUGH_PERIOD = 30.0
# Used instead while a slurmd in a pod has made no cgroups yet.
POD_PERIOD = 5.0
LOOK_TIMEOUT = 10.0

_PID_ROW = re.compile(r"^(-?[0-9]{1,10}) +([0-9]{1,10}) +(\S+)", re.MULTILINE)


class LookError(ProgramError):
    """The search did not end or could not begin, so it says nothing about Slurm."""


class LocalJob(NamedTuple):
    """A job's cgroup, or else the PIDs of each job step as scontrol lists them."""

    cgroup: JobCgroup | None
    steps: dict[str, list[int]]

    def continues(self, earlier: "LocalJob") -> bool:
        """Whether this is the same run of the job, and not a requeue."""
        if self.cgroup and earlier.cgroup:
            return not self.cgroup.inodes.isdisjoint(earlier.cgroup.inodes)
        return True


class LocalJobs:
    """Lists jobs from their cgroups, or with 'scontrol listpids' where there are none."""

    def __init__(
        self,
        settings: SlurmSettings,
        programs: Programs,
        clock: Callable[[], float],
        *,
        in_host_pids: bool,
    ) -> None:
        # The last one seen, since jobs outlast a restart of slurmd.
        self.daemon: Daemon | None = None
        self._programs = programs
        self._clock = clock
        self._finder = DaemonFinder(settings.host_root)
        self._cgroups = Cgroups(settings.host_root)
        self._in_host_pids = in_host_pids
        self._own_proc = str(settings.host_root) == "/"
        self._searched: float | None = None
        self._is_proven = False
        self._io = SerialIO(LOOK_TIMEOUT)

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

    def search_anew(self) -> None:
        """Make the next search a thorough one."""
        self._searched = None

    async def look(self) -> dict[str, JobCgroup]:
        """Search for slurmd and its cgroups. Raises ProgramError if those cannot be listed."""
        period = POD_PERIOD if self.in_pod and not self.has_cgroups else THOROUGH_PERIOD
        thorough = self._searched is None or self._clock() - self._searched >= period
        if thorough:
            self._searched = self._clock()
        try:
            return await self._io.run(lambda: self._look(thorough))
        except OSError as error:
            if thorough:
                self.search_anew()
            raise LookError(
                f"cannot list this node's jobs: {error.strerror}; see the kernel log"
            ) from error

    async def list(self) -> dict[str, LocalJob]:
        """Return the jobs by id or SLUID. Raises ProgramError."""
        in_cgroups = await self.look()
        # A slurmd in a pod is out of scontrol's reach, and has no cgroups before its first job.
        if self.has_cgroups or (self.in_pod and self._cgroups.sees_pods):
            return {name: LocalJob(cgroup, {}) for name, cgroup in in_cgroups.items()}
        if self.in_pod:
            raise ProgramError(
                "the agent cannot see the pods' cgroups; mount the host's /sys/fs/cgroup"
            )
        return await self._ask_step_daemons()

    def _look(self, thorough: bool) -> dict[str, JobCgroup]:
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
        try:
            output = await self._programs.run("scontrol", "listpids")
        except TooMuchOutputError as error:
            raise ProgramError(
                "'scontrol listpids' prints too much; run it by hand to see why"
            ) from error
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
