"""Usage on a real Slurm. The truth is Slurm's own start and end of each job.

E2E_USAGE=full runs 200 jobs of 3 to 60 s, which takes about 4 minutes.
"""

import csv
import json
import os
import random
import re
import time
from collections import Counter
from typing import NamedTuple

import pytest

from gpuwarden.sim.machine import Machine
from rigs.agent import Agent, run, wait_for
from rigs.prometheus import Prometheus
from slurm import LargeNode

IS_FULL = os.environ.get("E2E_USAGE") == "full"
JOBS, LONGEST, DOWNTIME = (200, 60, 12) if IS_FULL else (70, 14, 6)
ACCOUNTS = {"alice": ("physics", "ml"), "bob": ("ml", "biology", "chemistry")}
# In the rig's own network namespace.
ADDRESS = "127.0.0.1:9417"
ODD_NAME = '=1+1 "é\\ [red]\x1b[2J'


class Truth(NamedTuple):
    account: str
    user: str
    start: int
    end: int
    gpus: int


class Site:
    """A node with 32 GPUs, its agent at the default interval, and a Prometheus."""

    def __init__(self, folder, slurm):
        self.folder, self.slurm = folder, slurm
        self.machine = Machine(folder / "machine")
        self.machine.create(f"h100*{slurm.GPUS}")
        self.agent = self.prometheus = None
        self.logs = ""

    def start_agent(self):
        options = ("--slurm-conf", self.slurm.conf, "--listen", ADDRESS, "--interval", "5s")
        self.agent = Agent(self.folder, *options, "--owner-totals", **self._variables())
        self.agent.until(lambda scrape: scrape.find("gpuwarden_device_allocated"))

    def kill_agent(self):
        self.agent.process.kill()
        self.agent.process.wait()
        self.logs += self.agent.log

    def start_prometheus(self):
        target = {"job_name": "gpuwarden", "static_configs": [{"targets": [ADDRESS]}]}
        config = {"global": {"scrape_interval": "3s"}, "scrape_configs": [target]}
        self.prometheus = Prometheus(self.folder / "prometheus", config=config)

    def usage(self, *options):
        done = run("usage", "--state-dir", self.folder / "state", *options, **self._variables())
        assert done.returncode == 0, done.stderr
        return done.stdout

    def records(self, *options):
        return json.loads(self.usage("--json", *options))["records"]

    def finished(self, count, *options):
        def found():
            records = self.records(*options)
            is_done = len(records) >= count and not any(each["is_running"] for each in records)
            return is_done and records

        return wait_for(found, lambda: f"{self.records(*options)}\n{self.agent.log}", 1)

    def bill(self):
        url = self.prometheus.url
        done = run("report", "usage", "--by", "account", "--json", "--prometheus", url)
        rows = json.loads(done.stdout)["rows"] if done.returncode == 0 else []
        return {each["owner"].get("account"): each["gpu_hours"] * 3600 for each in rows}

    def stop(self):
        for each in filter(None, (self.agent, self.prometheus)):
            each.stop()

    def _variables(self):
        return {"GPUWARDEN_SIM": self.machine.folder, "GPUWARDEN_SLURM": "on"}


@pytest.fixture(scope="module")
def large_node(daemons):
    slurm = LargeNode()
    try:
        slurm.start()
        yield slurm
    finally:
        slurm.stop()


@pytest.fixture
def site(tmp_path, large_node):
    site = Site(tmp_path, large_node)
    yield site
    site.stop()
    large_node.cancel_all()
    assert "Traceback" not in site.logs + site.agent.log


def ended_jobs(slurm):
    rows = slurm.queue("--states=CD,CA", "--format=%A %a %u %S %e %b")
    return {
        job: Truth(account, user, int(start), int(end), int(gres.rpartition(":")[2]))
        for job, account, user, start, end, gres in rows
        if gres != "N/A"
    }


@pytest.mark.timeout(540 if IS_FULL else 240)
def test_records_and_the_bill_agree_with_slurm_through_a_restart_and_an_outage(site):
    slurm, choices = site.slurm, random.Random(19)
    site.start_agent()
    site.start_prometheus()
    wait_for(lambda: site.prometheus.query("gpuwarden_build_info"))

    def submit(seconds):
        user = choices.choice(list(ACCOUNTS))
        gres = f"--gres=gpu:{2 if choices.random() < 0.05 else 1}"
        return slurm.sleep(seconds, gres, f"--account={choices.choice(ACCOUNTS[user])}", user=user)

    def wait_until_ended(count):
        while (done := len(ended_jobs(slurm))) < count:
            deadline = time.monotonic() + 2 * LONGEST + 60
            while len(ended_jobs(slurm)) == done:
                assert time.monotonic() < deadline, slurm.run("squeue")
                time.sleep(0.5)

    submitted = [submit(3 if n % 10 == 0 else choices.randint(3, LONGEST)) for n in range(JOBS - 2)]
    wait_until_ended(JOBS // 7)
    site.prometheus.stop()
    wait_until_ended(JOBS // 4)
    site.kill_agent()
    killed_at = time.time()
    # These go to the head of the queue, and both begin and end while no agent runs.
    unseen = [
        slurm.sleep(3, "--gres=gpu:1", "--account=ml", "--priority=TOP", user="root") for _ in "ab"
    ]
    wait_for(lambda: set(unseen) <= ended_jobs(slurm).keys() and time.time() > killed_at + DOWNTIME)
    site.start_agent()
    wait_until_ended(JOBS * 3 // 4)
    site.start_prometheus()
    wait_until_ended(JOBS)

    truth = ended_jobs(slurm)
    assert truth.keys() == {*submitted, *unseen}
    records = site.finished(sum(each.gpus for each in truth.values()))
    counts = Counter(each["owner"]["job_id"] for each in records)
    assert counts == {job: each.gpus for job, each in truth.items()}
    uuids = {gpu["minor"]: gpu["uuid"] for gpu in site.machine.describe()["gpus"]}
    errors = []
    for record in records:
        job = truth[job_id := record["owner"]["job_id"]]
        assert (record["owner"]["account"], record["owner"]["user"]) == (job.account, job.user)
        errors += [record["start"] - job.start, record["end"] - job.end]
        errors += [record["gpu_seconds"] - (job.end - job.start)]
        assert record["measured_gpu_seconds"] <= record["gpu_seconds"]
        if uuid := record["gpu"]["uuid"]:
            assert uuid in [uuids[minor] for minor in slurm.minors_of(job_id)]
        else:
            # On a busy machine, a short job can end before its turn to be asked about.
            assert job.end > killed_at - 10 or job.end - job.start < 10, "an agent saw this job"
            assert (record["measured_gpu_seconds"], record["energy_joules"]) == (0, None)
    assert max(map(abs, errors)) <= 2
    assert sum(bool(each["gpu"]["uuid"]) for each in records) > len(records) / 3

    expected = Counter()
    for job in truth.values():
        expected[job.account] += job.gpus * (job.end - job.start)
    wait_for(lambda: site.bill() == pytest.approx(expected, rel=0.01), lambda: site.bill(), 1)
    served = site.agent.scrape().find("gpuwarden_usage_gpu_seconds_total")
    assert sum(each.value for each in served) == pytest.approx(expected.total(), rel=0.01)
    bill = site.bill()
    measured = sum(each["measured_gpu_seconds"] for each in records) / expected.total()
    print(
        f"\n{len(truth)} jobs, {len(records)} records, {expected.total()} GPU-seconds, "
        f"{sum(not each['gpu']['uuid'] for each in records)} records from Slurm alone; "
        f"largest error {max(map(abs, errors)):.3f} s in a record, "
        f"{max(abs(bill[name] / each - 1) for name, each in expected.items()):.4%} in an account; "
        f"{measured:.1%} measured"
    )


def test_requeued_suspended_renamed_array_and_heterogeneous_jobs(site):
    slurm = site.slurm
    site.start_agent()
    plain = slurm.sleep(300, "--gres=gpu:1", "--job-name=first name", "--requeue")
    array = slurm.sleep(3, "--gres=gpu:1", "--array=4-5", f"--job-name={ODD_NAME}")
    # Slurm gives each part a node of its own.
    parts = slurm.sleep(3, "--nodelist=small", ":", "--gres=gpu:2")

    def owners(scrape, **labels):
        return [each.labels for each in scrape.find("gpuwarden_owner_info", **labels)]

    site.agent.until(lambda scrape: owners(scrape, job_id=plain))
    slurm.run("scontrol", "update", f"JobId={plain}", "JobName=second")
    slurm.run("scontrol", "suspend", plain)
    tasks = site.finished(2, "--job", array)
    assert sorted(each["details"]["array_task_id"] for each in tasks) == ["4", "5"]
    assert {(e["owner"]["array_job_id"], e["uid"]) for e in tasks} == {(array, 5001)}
    # The last task has the array's own id.
    for task in "45":
        (record,) = site.records("--job", f"{array}_{task}")
        assert record["details"]["array_task_id"] == task
    site.agent.until(lambda s: s.find("gpuwarden_owner_gpu_seconds_total", job_name=ODD_NAME))
    assert "\x1b" not in site.usage("--job", array)
    rows = csv.DictReader(site.usage("--csv", "--job", array).splitlines())
    assert next(rows)["job_name"].startswith("'=1+1")
    site.finished(2, "--job", parts)
    for offset, gpus in enumerate((0, 2)):
        shown = site.usage("--job", f"{parts}+{offset}")
        assert re.findall(r"(?m)^job (\S+) ", shown) == [f"{parts}+{offset}"] * gpus, shown
    slurm.run("scontrol", "resume", plain)

    site.kill_agent()
    site.start_agent()
    scrape = site.agent.until(lambda scrape: owners(scrape, job_id=plain))
    assert [each["job_name"] for each in owners(scrape, job_id=plain)] == ["first name"]

    [[first_start]] = slurm.queue("--jobs", plain, "--format=%S")
    before = time.time()
    slurm.run("scontrol", "requeue", plain)
    wait_for(lambda: slurm.queue("--jobs", plain, "--format=%T") == [["PENDING"]])
    after = time.time()
    # slurmd refuses a job that returns within the second in which it ended.
    slurm.run("scontrol", "update", f"JobId={plain}", "StartTime=now+2")
    site.agent.until(lambda s: s.find("gpuwarden_owner_gpu_seconds_total", job_id=plain, run="1"))
    slurm.run("scancel", plain)
    first, second = sorted(site.finished(2, "--job", plain), key=lambda each: each["start"])
    assert [each["details"]["run"] for each in (first, second)] == ["0", "1"]
    assert first["start"] == int(first_start)
    assert before - 2 <= first["end"] <= after + 4
    assert first["gpu_seconds"] == pytest.approx(first["end"] - first["start"], abs=0.01)
    truth = wait_for(lambda: ended_jobs(slurm).get(plain))
    assert (second["start"], second["end"]) == (truth.start, truth.end)
    shown = site.usage("--job", plain)
    assert re.findall(rf"(?m)^job {plain} .* alice +(\d) ", shown) == ["0", "1"], shown
