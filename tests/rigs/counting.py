"""The in-process Slurm node with usage counted, on a wall clock that follows the test's."""

import asyncio
import math
import re
import time
from unittest import mock

from gpuwarden.driver.supervisor import Supervisor
from rigs.slurm import SlurmNode, in_unix_times, record, write

EPOCH = 1_800_000_000 - 1000


class CountingNode(SlurmNode):
    """Slurm is polled each second. The GPUs are read at the interval, and when the agent asks."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder)
        self.wall_step = 0
        self._booted = self.now - 500
        monkeypatch.setattr(time, "time", self.wall)
        monkeypatch.setattr(time, "clock_gettime", lambda _: self.now - self._booted)
        self.jobs = {}
        self._is_wanted = False
        self._loop = asyncio.new_event_loop()
        self.usage = None

    def wall(self):
        return self.now + EPOCH + self.wall_step

    def start(self, **options):
        """Start an agent. An earlier one gets no chance to save, as after kill -9."""
        if self.usage:
            self.usage.store.close()
        self.has_kubelet = False
        super().start(**options)
        with mock.patch.object(Supervisor, "read_soon", self._want_reading):
            self.usage = self.agent.add_usage()
        self.settle()
        self.poll()
        self._read()
        self._due = math.floor(self.now) + self.settings.interval

    def reboot(self, seconds):
        self.now += seconds
        self._booted = self.now - 1
        self.boot(f"at {self.now}")

    def stop_counting(self):
        self.usage.store.close()
        self._loop.close()
        self.stop()

    def settle(self, **how):
        self._loop.run_until_complete(self.usage.settle(**how))

    def run(self, seconds):
        """Let time pass, until halfway between two polls. Return the last scrape."""
        for _ in range(seconds):
            self.now = math.floor(self.now) + 1
            self.poll()
            self.pass_on_events()
            self.publish_only()
            if self.now >= self._due - 0.01:
                self._due += self.settings.interval
                self._read()
            elif self._is_wanted:
                self.now += 0.2
                self._read()
            self.settle()
        self.publish_only()
        self.now = math.floor(self.now) + 0.5
        return self.scrape()

    def pause(self, seconds):
        """Let time pass for Slurm and the GPUs alone."""
        self.now += seconds
        self._due = math.floor(self.now) + 1

    def poll(self):
        self.now += 0.001
        self._loop.run_until_complete(self._poll())

    def publish_only(self):
        self.agent.publish(self.seen)

    def submit(self, job_id, gres="gpu:1(IDX:1)", account="lab", name="train", restarts=0):
        """Start a job now. GRES index 1 is GPU 0."""
        text = in_unix_times(record(job_id, gres, name))
        text = text.replace("Account=(null)", f"Account={account}")
        text = text.replace("Restarts=0", f"Restarts={restarts}")
        total = gres if isinstance(gres, str) else "gpu:1"
        text = text.replace("JOB_GRES=gpu:1", f"JOB_GRES={total.partition('(')[0]}")
        start = int(self.wall())
        times = f"StartTime={start} EndTime={start + 86_400}"
        self.jobs[job_id] = re.sub(r"StartTime=\d+ EndTime=\d+", times, text)
        self.slurm.start(job_id, self.jobs[job_id])

    def complete(self, job_id, state="COMPLETED", *, keeps_cgroup=False):
        """End a job now. Slurm then forgets which devices it had."""
        text = re.sub(r"EndTime=\d+", f"EndTime={int(self.wall())}", self.jobs[job_id])
        text = re.sub(r"(Mem=0 GRES=).*", r"\1", text).replace("=RUNNING", f"={state}")
        self.jobs[job_id] = text
        self.slurm.answer(job_id, text)
        ended = (each for each in self.jobs.values() if "=RUNNING" not in each)
        found = (re.search(r"(?s)JobId=(\d+).*StartTime=(\d+) EndTime=(\d+)", e) for e in ended)
        write(
            self.slurm.programs / "squeue.rows", "".join(f"{' '.join(e.groups())}\n" for e in found)
        )
        if not keeps_cgroup:
            self.slurm.end(job_id)

    def records(self, job_id=None):
        """The finished records, by their start."""
        found = self._loop.run_until_complete(self.usage.store.ended_since(0))
        wanted = (each for each in found if job_id is None or each.owner["job_id"] == str(job_id))
        return sorted(wanted, key=lambda each: (each.start, each.owner["job_id"]))

    def billed(self, name="gpu_seconds_total", **labels):
        return sum(each.value for each in self.scrape().find(f"gpuwarden_usage_{name}", **labels))

    def _want_reading(self, _):
        self._is_wanted = True

    def _read(self):
        self._is_wanted = False
        self.now += 0.001
        self.sample()
        self.publish_only()
