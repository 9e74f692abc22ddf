"""Random jobs and faults. The truth is added up here, from the loads that the test sets.

E2E_SEEDS=200 runs more histories.
"""

import errno
import os
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from gpuwarden.usage.store_file import StoreFile
from rigs.counting import CountingNode

GIB = 2**30
IDLE_WATTS, FULL_WATTS = 70, 700


@dataclass
class Job:
    account: str
    gpu: int
    start: float
    end: float
    load: float
    memory: int
    xids: int = 0

    @property
    def seconds(self):
        return int(self.end) - int(self.start)


class History:
    """Jobs on two GPUs. Each step is a second."""

    def __init__(self, node, monkeypatch, seed):
        self.node, self.random = node, random.Random(seed)
        self.jobs, self.running = {}, {}
        # What Prometheus would have last seen of each counter, by its labels and its start.
        self.seen = {}
        self.is_disk_full = self.has_lost_counters = False
        save = StoreFile.save

        def save_unless_full(*args):
            if self.is_disk_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return save(*args)

        monkeypatch.setattr(StoreFile, "save", save_unless_full)

    def schedule(self, *, may_start=True):
        node, choose = self.node, self.random
        for gpu in (0, 1):
            job_id = self.running.get(gpu)
            if job_id and node.wall() >= self.jobs[job_id].end - 0.5:
                self.jobs[job_id].end = node.wall()
                node.machine.load(str(gpu), 0)
                node.complete(self.running.pop(gpu))
            if may_start and gpu not in self.running and choose.random() < 0.7:
                job_id = self.running[gpu] = len(self.jobs) + 1
                end = node.wall() + choose.choice([3, 3, 4, 7, 12, 25])
                load = choose.choice([0, 0.4, 1])
                memory = choose.randint(1, 70) * GIB if load else 0
                job = Job(choose.choice("abc"), gpu, node.wall(), end, load, memory)
                self.jobs[job_id] = job
                node.submit(job_id, f"gpu:1(IDX:{gpu})", job.account)
                if load:
                    node.use(job_id, gpu, load, pid=1000 + job_id, memory=memory)

    def step(self):
        self.schedule()
        node, luck = self.node, self.random.random()
        if luck < 0.03:
            for _ in range(self.random.choice([0, 2, 9])):
                node.pause(1)
                self.schedule()
            self.has_lost_counters |= not (node.folder / "usage.simulated.sqlite.saved").exists()
            node.start()
        elif luck < 0.05:
            node.replace_worker()
        elif luck < 0.07:
            node.slurm.controller("down")
        elif luck < 0.08:
            self.is_disk_full = True
        elif luck < 0.12:
            for job in map(self.jobs.get, self.running.values()):
                if node.wall() > job.start + 1.5:
                    job.xids += 1
                    node.machine.fault(str(job.gpu), "xid=31")
        elif luck > 0.75:
            node.slurm.controller("up")
            self.is_disk_full = False
        self.scrape(node.run(1))

    def finish(self):
        self.node.slurm.controller("up")
        self.is_disk_full = False
        while self.running:
            self.schedule(may_start=False)
            self.scrape(self.node.run(1))
        for _ in range(3):
            self.node.pause(60)  # the longest pause after a failure of the controller
            self.scrape(self.node.run(3))

    def scrape(self, scrape):
        for start in scrape.find("gpuwarden_usage_start_timestamp_seconds"):
            for each in scrape.find(**start.labels):
                key = each.name, each.labels["account"], start.value
                assert each.value >= self.seen.get(key, 0), key
                self.seen[key] = each.value


@pytest.mark.parametrize("seed", range(int(os.environ.get("E2E_SEEDS", "3"))))
def test_every_job_is_counted_once_and_gets_only_its_own_use(tmp_path, monkeypatch, caplog, seed):
    node = CountingNode(tmp_path, monkeypatch)
    node.machine.create("h100*2")
    node.slurm.gres("".join(f"Name=gpu File={node.file(gpu)}\n" for gpu in (0, 1)), "gpu:2")
    history = History(node, monkeypatch, seed)
    try:
        node.start()
        node.run(1)
        for _ in range(120):
            history.step()
        history.finish()
        records = node.records()
    finally:
        node.stop_counting()
    assert "Traceback" not in caplog.text

    assert sorted(int(each.owner["job_id"]) for each in records) == list(history.jobs)
    for record in records:
        job = history.jobs[int(record.owner["job_id"])]
        assert (record.start, record.end) == (int(job.start), int(job.end))
        assert record.gpu_seconds == pytest.approx(job.seconds, abs=0.01)
        assert record.gpu.index in (job.gpu, None)
        measured, busy = record.measured_gpu_seconds, record.busy_gpu_seconds or 0
        assert busy <= measured <= record.gpu_seconds
        assert job.load * measured - 1.3 <= busy <= job.load * (job.end - job.start) + 0.01
        watts = IDLE_WATTS + job.load * (FULL_WATTS - IDLE_WATTS)
        assert (record.energy_joules or 0) <= watts * (job.end - job.start) + IDLE_WATTS
        assert record.peak_memory_bytes is None or 0 <= record.peak_memory_bytes - job.memory < GIB
        assert sum(each.count for each in record.xids) <= job.xids
    held = sum(each.gpu_seconds for each in records)
    assert sum(each.measured_gpu_seconds for each in records) > held / 5

    billed, expected = Counter(), Counter()
    for (name, account, _), value in history.seen.items():
        billed[account] += value if name == "gpuwarden_usage_gpu_seconds_total" else 0
    for job in history.jobs.values():
        expected[job.account] += job.seconds
    if history.has_lost_counters:
        assert all(billed[account] <= expected[account] + 0.01 for account in billed)
    else:
        assert billed == pytest.approx(expected, abs=0.01)
