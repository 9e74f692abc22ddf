"""Reads a job's id and GPUs from its processes, for when the controller does not answer."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuwarden.host.processes import HostProcess
from gpuwarden.integrations.slurm.cgroups import step_pids
from gpuwarden.integrations.slurm.local_jobs import LocalJob

_TITLE = re.compile(r"slurmstepd: \[([0-9]{1,10})\.")
_INDEXES = re.compile(r"[0-9]{1,4}(?:,[0-9]{1,4}){0,255}")
_MAX_PER_STEP = 16


class Hints(NamedTuple):
    """The job id from slurmstepd's title, and the GRES indexes from the job's environment."""

    job_id: str = ""
    # The job can write these itself.
    indexes: frozenset[int] = frozenset()


def read_hints(proc: Path, name: str, job: LocalJob) -> Hints:
    """Read the first processes of each job step. This can block on one that is stuck."""
    job_id, indexes = "", set[int]()
    for step, pids in (step_pids(job.cgroup) if job.cgroup else job.steps).items():
        # srun passes on the SLURM_JOB_GPUS of the shell that it was started from.
        variable = "SLURM_STEP_GPUS" if step.isdecimal() else "SLURM_JOB_GPUS"
        stated = None
        for process in _members(proc, name, pids, check_cgroup=job.cgroup is not None):
            # Any process can take that title, but only root's is Slurm's.
            if (title := _TITLE.match(" ".join(process.arguments))) and process.is_roots:
                job_id = title[1]
            elif step != "extern":
                stated = stated or _INDEXES.fullmatch(process.environ.get(variable, ""))
        if stated:
            indexes.update(map(int, stated[0].split(",")))
    return Hints(job_id, frozenset(indexes))


def _members(
    proc: Path, name: str, pids: list[int], *, check_cgroup: bool
) -> Iterator[HostProcess]:
    for pid in pids[:_MAX_PER_STEP]:
        process = HostProcess(proc, pid)
        # The number may be from another PID namespace than this /proc.
        if not check_cgroup or ((origin := process.origin) and origin.job == name):
            yield process
