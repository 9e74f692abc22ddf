"""Jobs on a real Slurm. The truth is which device files the kernel lets each job open."""

import json
import re
from pathlib import Path

import pytest

from rigs.agent import run, wait_for
from rigs.dashboards import FOLDER, queries
from rigs.prometheus import Prometheus
from rigs.slurm import allocated, jobs
from slurm import NODE

RULES = FOLDER.parent / "rules/recording.yaml"


def where(slurm, machine, job_id):
    """The job's PID, and its (job, GPU) pairs."""
    pid, minors = slurm.started(job_id)
    gpus = machine.describe()["gpus"]
    return pid, [(job_id, str(gpu["index"])) for gpu in gpus if gpu["minor"] in minors]


def until_jobs(agent, pairs):
    return agent.until(lambda scrape: jobs(scrape) == sorted(pairs))


def test_an_idle_and_a_busy_job_through_rules_reports_and_dashboards(
    slurm, machine, serve, tmp_path
):
    idle = slurm.submit("--gres=gpu:1")
    busy = slurm.submit("--gres=gpu:1", "--account=lab", user="bob")
    (_, [idle_pair]), (pid, [busy_pair]) = (where(slurm, machine, job) for job in (idle, busy))
    assert [machine.describe()["gpus"][int(gpu)]["minor"] for _, gpu in (idle_pair, busy_pair)] == [
        *(2, 3)
    ], "the GRES indexes 0 and 1"
    machine.load(busy_pair[1], 0.9, pid=pid, memory=2**31)
    agent = serve()
    scrape = until_jobs(agent, [idle_pair, busy_pair])
    assert {each.labels["node_name"] for each in scrape.samples} == {NODE}
    assert jobs(scrape, "process") == []

    target = {"job_name": "gpuwarden", "static_configs": [{"targets": [agent.url[7:]]}]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [target],
    }
    with Prometheus(tmp_path / "prometheus", config=config) as prometheus:

        def by_job(expression):
            found = prometheus.query(expression)
            return {each["metric"]["job_id"]: float(each["value"][1]) for each in found}

        def report(*args):
            done = run("report", *args, "--prometheus", prometheus.url, "--json")
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        def reported():
            return {job: report("job", job)["total"]["mean_activity"] for job in (idle, busy)}

        activity, expected = "gpuwarden:owner:activity_ratio", {idle: 0, busy: 0.9}
        wait_for(lambda: len(by_job(f"count_over_time({activity}[5m]) > 10")) == 2)
        assert by_job(activity) == pytest.approx(expected, abs=0.02)
        assert reported() == pytest.approx(expected, abs=0.02)
        assert by_job('gpuwarden:owner:gpus{user="bob", account="lab"}') == {busy: 1}
        assert by_job("gpuwarden:owner:memory_used_bytes") == {idle: 0, busy: 2**31}
        counts = [f"gpuwarden:node:{kind}_gpus" for kind in ("allocated", "idle", "free")]
        assert [prometheus.query(each)[0]["value"][1] for each in counts] == ["2", "1", "2"]

        page = (Path(__file__).parents[3] / "docs/slurm.md").read_text()
        assert by_job(re.search(r"```promql\n(.*?)```", page, re.DOTALL)[1]).keys() == {idle, busy}
        panels = list(queries({"node_name": NODE, "source": "slurm", "owner": busy}))
        assert {each.dashboard for each in panels} == {"fleet", "node", "owner"}
        assert [each for each in panels if not prometheus.query(each.expr)] == []

        slurm.run("scancel", idle, busy)
        wait_for(lambda: not prometheus.query('{job_id!=""}'))
        assert allocated(agent.scrape()) == [0] * 4
        assert reported() == pytest.approx(expected, abs=0.05)


def test_arrays_steps_salloc_and_a_name_that_is_a_record(slurm, machine, serve):
    agent = serve()
    agent.until(lambda scrape: allocated(scrape) == [0] * 4)
    array = slurm.submit("--array=0-1", "--gres=gpu:1")
    pairs = where(slurm, machine, array)[1] + where(slurm, machine, str(int(array) + 1))[1]
    forged = "x\n     Nodes=gpu1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)\n\nJobId=999 JobName=y"
    pairs += where(slurm, machine, slurm.submit("--gres=gpu:1", "--job-name", forged))[1]
    plain = slurm.submit("--hold")
    slurm.run(
        "scontrol",
        "update",
        f"JobId={plain}",
        f"JobName=x\nJobId={plain} ArrayJobId={plain} ArrayTaskId=3 y",
    )
    slurm.run("scontrol", "release", plain)
    slurm.started(plain)
    granted = slurm.run("salloc", "--no-shell", "--nodelist", NODE, "--gres=gpu:1", user="bob")
    held = re.search(r"Granted job allocation (\d+)", granted)[1]
    (last,) = set("0123") - {gpu for _, gpu in pairs}
    until_jobs(agent, [*pairs, (held, last)])

    slurm.run("srun", "--jobid", held, "true", user="bob")
    scrape = agent.scrape()
    assert jobs(scrape) == sorted([*pairs, (held, last)])
    assert len(scrape.find("gpuwarden_owner_info")) == 4
    assert "WARNING" not in agent.log


def test_shards(slurm, machine, serve):
    agent = serve()
    large, small = (slurm.submit(f"--gres=shard:{count}") for count in (3, 1))
    (pid, [pair]), (_, [other]) = (where(slurm, machine, job) for job in (large, small))
    assert pair[1] == other[1]
    machine.load(pair[1], 0.5, pid=pid, memory=2**30)
    scrape = agent.until(lambda found: found.value("gpuwarden_owner_memory_bytes", job_id=large))
    assert scrape.value("gpuwarden_owner_memory_bytes", job_id=small) == 0
    assert scrape.value("gpuwarden_owner_share_ratio", job_id=large, gpu=pair[1]) == 0.75


def test_a_job_on_two_nodes_and_its_requeue(slurm, machine, serve):
    agent = serve()
    first = slurm.submit("--gres=gpu:1")
    pairs = where(slurm, machine, first)[1]
    wide = slurm.submit("--nodes=2", "--gres=gpu:1", nodes="gpu[1-2]")
    before = where(slurm, machine, wide)[1]
    assert len(set(re.findall(r"IDX:\d", slurm.run("scontrol", "show", "job", "-d", wide)))) == 2
    until_jobs(agent, pairs + before)

    slurm.run("scancel", first)
    slurm.run("scontrol", "requeue", wide)
    until_jobs(agent, [])
    wait_for(lambda: "PENDING" in slurm.run("squeue", "--jobs", wide, "--format", "%T"))
    # slurmd refuses a job that returns within the second in which it ended.
    slurm.run("scontrol", "update", f"JobId={wide}", "StartTime=now+2")
    after = where(slurm, machine, wide)[1]
    assert after != before
    until_jobs(agent, after)


def test_a_wrong_map_is_contradicted_by_use(slurm, machine, serve):
    job = slurm.submit("--gres=gpu:1")
    pid, [pair] = where(slurm, machine, job)
    machine.load(pair[1], 0.9, pid=pid)
    agent = serve("--gres-map", ",".join(f"/dev/nvidia{minor}" for minor in range(4)))
    scrape = agent.until(lambda found: found.value("gpuwarden_slurm_contradicted_jobs"))
    assert (jobs(scrape), jobs(scrape, "process")) == ([], [pair])


def test_a_dead_controller(slurm, machine, serve):
    job = slurm.submit("--gres=gpu:1")
    pid, pairs = where(slurm, machine, job)
    old = serve()
    until_jobs(old, pairs)
    slurm.stop_controller()
    machine.load(pairs[0][1], 0.9, pid=pid)
    scrape = old.until(lambda found: found.value("DCGM_FI_DEV_GPU_UTIL", gpu=pairs[0][1]) == 90)
    assert jobs(scrape) == pairs
    old.stop()

    new = serve()
    scrape = new.until(lambda found: jobs(found, "process") == pairs)
    assert (jobs(scrape), scrape.value("gpuwarden_source_up", source="slurm")) == ([], 0)
    slurm.start_controller()
    until_jobs(new, pairs)
