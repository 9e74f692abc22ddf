"""Counts the series that 1,000 one-GPU Slurm jobs create, with and without --owner-labels."""

import contextlib
import tempfile
from pathlib import Path

from gpuwarden.sim.machine import Machine
from rigs.agent import Agent, wait_for
from rigs.slurm import Traces, record

JOBS = 1000
GPUS = 8
MAX_NEW_SERIES = 1000


class Census:
    """Every series that one agent has served."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.seen: set[str] = set()

    def has_settled_on(self, job_ids: range) -> bool:
        lines = self.agent.get("/metrics")[2].decode().splitlines()
        series = [line.rpartition(" ")[0] for line in lines if not line.startswith("#")]
        self.seen.update(series)
        owners = [each for each in series if each.startswith("gpuwarden_owner_info")]
        owners = [each for each in owners if 'source="slurm"' in each]
        named = all(any(f'job_id="{job}"' in each for each in owners) for job in job_ids)
        return named and sum('state="active"' in each for each in series) == GPUS


def run_jobs(slurm: Traces, machine: Machine, censuses: list[Census], job_ids: range) -> None:
    for index, job in enumerate(job_ids):
        slurm.start(job, record(job, f"gpu:1(IDX:{index})"))
        slurm.join(job, pid=1000 + job)
        machine.load(str(index), 0.9, pid=1000 + job)
    wait_for(lambda: all([each.has_settled_on(job_ids) for each in censuses]))  # noqa: C419
    for index, job in enumerate(job_ids):
        machine.load(str(index), 0)
        slurm.end(job)


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        machine = Machine(folder / "machine")
        machine.create(f"h100*{GPUS}")
        slurm = Traces(folder / "host", folder / "bin")
        slurm.gres("AutoDetect=nvml", f"gpu:{GPUS}")
        options = ("--host-root", slurm.root, "--slurm-bin", slurm.programs, "--slurm", "on")
        censuses = []
        for flag in ("--no-owner-labels", "--owner-labels"):
            (folder / flag).mkdir()
            agent = Agent(
                folder / flag, *options, flag, GPUWARDEN_SIM=machine.folder, NODE_NAME="gpu1"
            )
            stack.callback(agent.stop)
            censuses.append(Census(agent))

        # An idle node, and one round of jobs, show every series that is the node's own.
        run_jobs(slurm, machine, censuses, range(0))
        run_jobs(slurm, machine, censuses, range(JOBS + 1, JOBS + 1 + GPUS))
        before = [len(each.seen) for each in censuses]
        for first in range(1, JOBS + 1, GPUS):
            run_jobs(slurm, machine, censuses, range(first, min(first + GPUS, JOBS + 1)))
        plain, labelled = (
            len(each.seen) - known for each, known in zip(censuses, before, strict=True)
        )
    print(f"series created by {JOBS} jobs: {plain}, and {labelled} with --owner-labels")
    if plain > MAX_NEW_SERIES:
        raise SystemExit(f"that is more than {MAX_NEW_SERIES}")


if __name__ == "__main__":
    main()
