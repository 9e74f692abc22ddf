"""A real process outside any job, on the GPU of a real job."""

import subprocess

from rigs.lab import GIB, host_owners
from rigs.slurm import jobs
from test_jobs import where

BOB = 5002


def test_an_intruder_is_named_and_the_job_is_not_taken_for_one(slurm, machine, serve):
    pid, [pair] = where(slurm, machine, slurm.submit("--gres=gpu:1"))
    machine.load(pair[1], 0.5, pid=pid, memory=4 * GIB)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=BOB) as intruder:
        machine.load(pair[1], 0.2, pid=intruder.pid, memory=GIB)
        scrape = serve().until(lambda found: jobs(found) == [pair] and host_owners(found))
    assert host_owners(scrape, "memory_bytes", gpu=pair[1]) == {"bob": GIB}
    assert host_owners(scrape) == {"bob": 1}
    assert scrape.value("gpuwarden_owner_info", source="process", user=None) == 1
