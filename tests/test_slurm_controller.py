"""A controller that fails, and jobs that lie."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.integrations.slurm import programs
from gpuwarden.integrations.slurm.gres_detail import parse_grants
from gpuwarden.integrations.slurm.job_records import parse_json, parse_text
from gpuwarden.integrations.slurm.state import Grant
from rigs.scheduled import unresolved
from rigs.slurm import CAPTURES, VERSIONS, allocated, captured, in_unix_times, jobs, record, write

FORGED = record(11, "gpu:1(IDX:3)").replace("alice", "bob")


def after(hpc, cycles):
    """Slurm is polled in every cycle, but only every twelfth and the last are published."""
    for left in range(cycles - 1, 0, -1):
        if left % 12:
            hpc.poll()
            hpc.now += hpc.settings.interval
        else:
            hpc.cycle()
    return hpc.cycle()


@pytest.mark.parametrize(
    ("detail", "grants"),
    [
        ("", []),
        ("gpu:3(IDX:0,2-3)", [Grant(0), Grant(2), Grant(3)]),
        ("gpu:a100:0(IDX:),gpu:H100:1(IDX:2)", [Grant(2, "h100")]),
        ("gpu:3g.20gb:1(IDX:3),nic:1(IDX:0)", [Grant(3, "3g.20gb")]),
        ("gpu:3090:1(IDX:1)", [Grant(1, "3090")]),
        ("mps:50(IDX:1)", [Grant(1, "", 50)]),
        ("shard:a100:3(1/4,0/4,2/4)", [Grant(0, "a100", 1), Grant(2, "a100", 2)]),
        ("gpu(CNT:2)", [Grant(None)]),
    ],
)
def test_the_notations_for_grants(detail, grants):
    assert list(parse_grants(detail)) == grants


@pytest.mark.parametrize("version", VERSIONS)
def test_text_and_json_agree(version):
    queue = (CAPTURES / version / "queue.json").read_text()
    names = ["2", "4", "5", "8", "11"]
    texts = (in_unix_times(captured(version)[name]) for name in names)
    assert parse_json(queue, names) == list(map(parse_text, texts))


def test_json_has_one_detail_for_each_node():
    (job, *_) = json.loads((CAPTURES / "26.05/queue.json").read_text())["jobs"]
    job["job_resources"]["nodes"]["list"] = "gpu[9-10]"
    job["gres_detail"] = ["gpu:1(IDX:0)", "gpu:1(IDX:3)"]
    (found,) = parse_json(json.dumps({"jobs": [job]}), ["2"])
    assert dict(found.allocation.grants) == {
        frozenset(["gpu9"]): (Grant(0),),
        frozenset(["gpu10"]): (Grant(3),),
    }


@given(
    st.sampled_from(VERSIONS),
    st.sampled_from(["JobName=", "Features=", "Command=", "WorkDir=", "ReqNodeList="]),
    st.lists(st.sampled_from([*FORGED.split("\n"), " GRES=gpu:1(IDX:3)", "\r"]), max_size=6),
)
def test_whatever_a_user_writes_into_a_record_it_is_true_or_refused(version, field, lines):
    honest = captured(version)["1"]
    try:
        found = parse_text(honest.replace(field, field + "\n".join(lines), 1))
    except ValueError:
        return
    assert found.allocation == parse_text(honest).allocation


@pytest.mark.parametrize("version", VERSIONS)
def test_a_name_that_looks_like_a_grant(hpc, version):
    hpc.slurm.start(11, captured(version)["11"])
    hpc.start()
    assert jobs(hpc.cycle()) == [("11", "2")]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_name_that_is_a_whole_record_neither_forges_nor_hides(hpc, version):
    name = "x\n" + FORGED.partition("\n")[2] + "JobId=12 JobName=y"
    hpc.slurm.start(11, record(11, "gpu:1(IDX:0)", name))
    write(hpc.slurm.programs / "queue", (CAPTURES / version / "queue.json").read_text())
    hpc.start()
    scrape = hpc.cycle(3)
    assert jobs(scrape) == [("11", "2")]
    assert scrape.one("gpuwarden_owner_info").labels["user"] == "alice"
    assert [call.split()[0] for call in hpc.slurm.calls] == ["scontrol", "squeue"]


def test_a_name_that_points_to_an_array_task_does_not_hide_its_job(hpc):
    name = "x\nJobId=11 ArrayJobId=11 ArrayTaskId=3 y"
    hpc.slurm.start(11, record(11, "gpu:1(IDX:0)", name))
    write(hpc.slurm.programs / "queue", (CAPTURES / "22.05/queue.json").read_text())
    hpc.start()
    scrape = hpc.cycle()
    assert (jobs(scrape), scrape.source_up("slurm")) == ([("11", "2")], 1)


def test_such_a_job_costs_no_other_where_there_is_no_json(hpc):
    hpc.slurm.start(11, record(11, "gpu:1(IDX:0)", "x\nJobId=12 JobName=y"))
    hpc.start()
    hpc.cycle()
    hpc.slurm.start(1, record(1, "gpu:1(IDX:1)"))
    scrape = after(hpc, 12)
    assert (jobs(scrape), unresolved(scrape)) == ([("1", "0")], {"unknown_job": 1})
    assert len([call for call in hpc.slurm.calls if "squeue" in call]) <= 3


def test_an_unreadable_job_in_the_queue_costs_no_other():
    listed = [
        {"job_id": job_id, "job_state": "RUNNING", "nodes": "a", "gres_detail": details}
        for job_id, details in enumerate((["gpu:1025(IDX:0-1024)"], ["", ""], ["gpu:1(IDX:0)"]))
    ]
    assert [each.job_id for each in parse_json(json.dumps({"jobs": listed}), "012")] == ["2"]


def test_scontrol_is_asked_again_when_there_is_no_json(hpc):
    hpc.slurm.start(1, "cut short")
    hpc.start()
    assert unresolved(hpc.cycle()) == {"unknown_job": 1}
    hpc.slurm.answer(1, record(1, "gpu:1(IDX:1)"))
    assert jobs(hpc.cycle(2)) == [("1", "0")]


def test_an_account_stays_text(hpc, promtool):
    account = 'a "b" \\ {c}'
    hpc.slurm.start(1, record(1, "gpu:1(IDX:1)").replace("Account=(null)", f"Account={account}"))
    hpc.start()
    scrape = hpc.cycle()
    promtool(scrape.text)
    assert scrape.one("gpuwarden_owner_info").labels["account"] == account


def test_the_environment_means_nothing_while_the_controller_answers(hpc):
    hpc.slurm.start(7, captured("22.05")["7"])
    hpc.slurm.join(7, 700, SLURM_JOB_ID=1, SLURM_JOB_GPUS=0, CUDA_VISIBLE_DEVICES=0)
    hpc.start()
    scrape = hpc.cycle()
    assert (jobs(scrape), len(scrape.find("gpuwarden_owner_info"))) == ([("7", "3")], 1)


def test_without_the_controller_the_environment_is_marked_and_is_no_allocation(hpc):
    hpc.slurm.start(1, record(1, "gpu:1(IDX:0)"))
    hpc.start(owner_labels=True)
    hpc.cycle()
    hpc.slurm.controller("down")
    for job_id in (2, 3, 4):
        hpc.slurm.start(job_id)
    hpc.slurm.join(2, 200, step="0", SLURM_JOB_GPUS=3, SLURM_STEP_GPUS=1, SLURM_JOB_ID=9)
    hpc.slurm.join(2, 201, step="1", SLURM_JOB_GPUS=3, SLURM_STEP_GPUS=2)
    hpc.slurm.join(3, 300, SLURM_JOB_GPUS=0)  # which the controller gave to job 1
    hpc.slurm.join(4, 400, SLURM_JOB_GPUS=3)
    hpc.machine.load("0", 0.5, pid=400)  # which is not what it names
    scrape = hpc.cycle()
    assert jobs(scrape) == [("1", "2")]
    assert jobs(scrape, "slurm_environ") == [("2", "0"), ("2", "3")]
    assert jobs(scrape, "process") == [("4", "0")]
    assert allocated(scrape) == [None, None, 1, None]
    assert {each.labels.get("hpc_job") for each in scrape.samples} == {None, "1"}


def test_a_dead_controller_loses_no_job_and_is_asked_rarely(hpc, caplog):
    hpc.slurm.start(1, record(1, "gpu:1(IDX:0)"))
    hpc.start()
    hpc.cycle()
    hpc.slurm.controller("down")
    for job_id in range(2, 22):
        hpc.slurm.start(job_id, record(job_id, "gpu:1(IDX:1)" if job_id == 2 else ""))
    scrape = after(hpc, 60)
    assert (jobs(scrape), scrape.source_up("slurm")) == ([("1", "2")], 0)
    assert unresolved(scrape) == {"unknown_job": 20}
    assert len(hpc.slurm.calls) <= 1 + 9, "in five minutes"
    assert caplog.text.count("Unable to contact slurm controller") == 1

    hpc.slurm.controller("up")
    scrape = after(hpc, 13)
    assert (jobs(scrape), scrape.source_up("slurm")) == ([("1", "2"), ("2", "0")], 1)
    assert allocated(scrape) == [1, 0, 1, 0]


@pytest.mark.parametrize("fault", ["hang", "flood", "missing"])
def test_a_program_that_misbehaves_takes_the_source_down(hpc, monkeypatch, caplog, fault):
    hpc.slurm.start(1, record(1, "gpu:1(IDX:0)"))
    if fault == "hang":
        monkeypatch.setattr(programs, "TIMEOUT", 0.2)
        hpc.slurm.controller("hang")
    elif fault == "flood":
        monkeypatch.setattr("gpuwarden.base.programs.OUTPUT_LIMIT", 1000)
        write(hpc.slurm.programs / "scontrol", "#!/bin/sh\nyes")
    else:
        (hpc.slurm.programs / "scontrol").unlink()
    hpc.start()
    scrape = hpc.cycle()
    assert (jobs(scrape), unresolved(scrape)) == ([], {"unknown_job": 1})
    advice = {"hang": "scontrol ping", "flood": "does not report", "missing": "--slurm-bin"}
    assert advice[fault] in caplog.text


def test_a_job_that_the_controller_hides_is_asked_about_ever_more_rarely(hpc, caplog):
    hpc.slurm.start(1)
    hpc.start()
    scrape = after(hpc, 60)
    assert (scrape.source_up("slurm"), allocated(scrape)) == (1, [None] * 4)
    assert len(hpc.slurm.calls) <= 7
    assert "PrivateData" in caplog.text


def test_a_job_that_is_completing_is_no_failure(hpc, caplog):
    hpc.slurm.start(1, record(1, "").replace("RUNNING", "COMPLETING"))
    hpc.use(1, 0, 0.5, pid=100)
    hpc.start()
    scrape = hpc.cycle()
    assert (scrape.find("gpuwarden_owner_info"), unresolved(scrape)) == ([], {"unconfirmed": 1})
    assert "WARNING" not in caplog.text


def test_the_running_agent_goes_on_while_the_controller_hangs(hpc, serve):
    hpc.slurm.start(1, record(1, "gpu:1(IDX:0)"))
    agent = serve(
        *("--host-root", hpc.host_root, "--slurm-bin", hpc.slurm.programs, "--slurm", "auto"),
        NODE_NAME="gpu1",
    )
    agent.until(lambda scrape: jobs(scrape) == [("1", "2")])
    hpc.slurm.controller("hang")
    hpc.slurm.start(2)
    agent.until(lambda _: len(hpc.slurm.calls) == 2)
    hpc.machine.load("2", 0.7)
    scrape = agent.until(lambda scrape: scrape.value("DCGM_FI_DEV_GPU_UTIL", gpu=2) == 70)
    assert jobs(scrape) == [("1", "2")]
    hpc.slurm.end(1)
    agent.until(lambda scrape: jobs(scrape) == [])
    assert len(hpc.slurm.calls) == 2
    assert agent.stop() == 0
    assert "Traceback" not in agent.log
