"""`gpuwarden report job` with the ids that a real Slurm gives out."""

import json

import pytest

from rigs.agent import run, wait_for
from rigs.prometheus import Prometheus


def test_an_array_with_a_requeued_task(slurm, serve, tmp_path):
    agent = serve("--owner-totals")
    target = {"job_name": "gpuwarden", "static_configs": [{"targets": [agent.url[7:]]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [target]}
    with Prometheus(tmp_path / "prometheus", config=config) as prometheus:

        def until_count(count, family):
            wait_for(lambda: len(prometheus.query(f"gpuwarden_owner_{family}")) == count)

        def report(*args):
            done = run("report", *args, "--prometheus", prometheus.url, "--json")
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        array = slurm.submit("--array=0-1", "--gres=gpu:1", "--job-name=sweep", user="bob")
        # The last task has the array's own id.
        first, last = str(int(array) + 1), array
        pids = [slurm.started(first)[0]]
        slurm.started(last)
        until_count(2, 'start_timestamp_seconds{job_name="sweep"}')
        slurm.run("scontrol", "requeue", f"{array}_1")
        wait_for(lambda: "PENDING" in slurm.run("squeue", "--jobs", f"{array}_1", "--format", "%T"))
        # slurmd refuses a job that returns within the second in which it ended.
        slurm.run("scontrol", "update", f"JobId={array}_1", "StartTime=now+2")
        pids.append(slurm.started(last)[0])
        until_count(1, 'start_timestamp_seconds{job_name="sweep", run="1"}')
        for pid in pids:
            slurm.end(pid)
        until_count(3, 'end_timestamp_seconds{job_name="sweep"}')
        whole, task = report("job", array), report("job", f"{array}_0")
        listed = report("jobs", "--user", "bob", "--label", "job_name=sweep")

    runs = [(f"{array}_0", 0), (f"{array}_1", 0), (f"{array}_1", 1)]
    for found in (whole, listed):
        assert sorted((each["id"], each["run"]) for each in found["runs"]) == runs
        assert not found["is_estimate"]
    assert (whole["job_name"], len(whole["devices"])) == ("sweep", 3)
    elapsed = slurm.run("squeue", "--noheader", "--states=all", "--jobs", first, "--format=%M")
    minutes, seconds = map(int, elapsed.split(":"))
    assert task["total"]["gpu_hours"] * 3600 == pytest.approx(60 * minutes + seconds, abs=2)
