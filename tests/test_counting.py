"""What the agent counts for Slurm's jobs. An H100 of the simulated machine is the truth."""

import contextlib
import errno
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from gpuwarden.integrations.slurm import job_runs, past_jobs
from gpuwarden.usage import teams
from gpuwarden.usage.store import UsageStore
from gpuwarden.usage.store_file import StoreFile
from gpuwarden.usage.store_types import Stored
from rigs.counting import CountingNode
from rigs.slurm import SLURM_CONF, write

GIB = 2**30
IDLE_WATTS, FULL_WATTS = 70, 700
START = "start_timestamp_seconds"


@pytest.fixture
def node(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    node = CountingNode(tmp_path, monkeypatch)
    node.machine.create("h100*2")
    node.slurm.gres("".join(f"Name=gpu File={node.file(gpu)}\n" for gpu in (1, 0)), "gpu:2")
    yield node
    node.stop_counting()
    assert "Traceback" not in caplog.text


def job(node, job_id, seconds, load=0, memory=0, **more):
    """Run a job on GPU 0."""
    node.submit(job_id, **more)
    if load:
        node.use(job_id, 0, load, pid=1000 + job_id, memory=memory)
    node.run(seconds)
    node.machine.load("0", 0)
    node.complete(job_id)


def test_jobs_of_any_length_get_slurms_own_times(node):
    lengths = [120, 70, 45, 32, 4, 12, 3]
    node.start()
    node.run(1)
    for job_id, seconds in enumerate(lengths, 1):
        job(node, job_id, seconds)
    node.run(3)
    records = node.records()
    assert [(each.gpu_seconds, each.end - each.start) for each in records] == [
        (each, each) for each in lengths
    ]
    assert node.billed(account="lab", user="alice", partition="gpu") == sum(lengths)
    first = records[0]
    assert (first.uid, first.details) == (5001, {"job_name": "train", "run": "0"})
    assert (first.gpu.uuid, first.node_name) == (node.gpu(0)["uuid"], "gpu1")
    assert len(node.slurm.calls) == 2 * len(lengths), "one call at the start, and one at the end"


def test_energy_and_a_short_peak_need_no_scrape(node):
    node.start(owner_totals=True)
    node.run(2)
    node.submit(1)
    node.use(1, 0, 1, pid=7, memory=2 * GIB)
    node.run(21)
    node.use(1, 0, 1, pid=7, memory=78 * GIB)
    node.run(8)
    node.use(1, 0, 1, pid=7, memory=2 * GIB)
    node.run(13)
    node.machine.load("0", 0)
    node.complete(1)
    scrape = node.run(3)
    (record,) = node.records()
    assert record.energy_joules == pytest.approx(42 * FULL_WATTS, rel=0.01)
    assert record.busy_gpu_seconds == pytest.approx(42, abs=0.6)
    assert record.measured_gpu_seconds == pytest.approx(42, abs=0.6)
    assert record.peak_memory_bytes == pytest.approx(78 * GIB, rel=0.01)
    assert not record.energy_is_estimate
    assert node.billed("energy_joules_total") == pytest.approx(record.energy_joules)
    totals = {
        each.name.removeprefix("gpuwarden_owner_"): each.value
        for each in scrape.find(job_id=1, run=0, job_name="train")
    }
    assert totals == {
        "gpu_seconds_total": record.gpu_seconds,
        "measured_gpu_seconds_total": record.measured_gpu_seconds,
        "busy_gpu_seconds_total": record.busy_gpu_seconds,
        "energy_joules_total": record.energy_joules,
        "peak_memory_bytes": record.peak_memory_bytes,
        "start_timestamp_seconds": record.start,
        "end_timestamp_seconds": record.end,
    }
    node.pause(590)
    assert node.run(1).find(job_id=1)
    node.pause(20)
    assert not node.run(1).find(job_id=1)


def test_a_busy_and_an_idle_gpu_are_half_busy_across_a_restart(node):
    node.start(owner_totals=True)
    node.run(1)
    node.submit(1, "gpu:2(IDX:0-1)")
    node.use(1, 0, 1, pid=7)
    node.run(27)
    start, before = node.billed(START), node.billed()
    node.pause(9)
    node.start(owner_totals=True)
    assert (node.billed(START), node.billed()) == (start, before)
    assert before > 0
    node.run(24)
    node.machine.load("0", 0)
    node.complete(1)
    node.run(3)
    busy, idle = sorted(node.records(), key=lambda each: each.gpu.index)
    assert (busy.gpu_seconds, idle.gpu_seconds, node.billed()) == (60, 60, 120)
    assert 30 < busy.measured_gpu_seconds < 51, "the time without an agent is not measured"
    assert busy.busy_gpu_seconds == pytest.approx(busy.measured_gpu_seconds, abs=1)
    assert (idle.busy_gpu_seconds, idle.measured_gpu_seconds) == (0, busy.measured_gpu_seconds)


@pytest.mark.parametrize("model", ["h100", "a100"])
def test_nothing_goes_to_a_successor_or_a_predecessor(node, model):
    shutil.rmtree(node.machine.folder)
    node.machine.create(f"{model}*2")
    node.slurm.gres("".join(f"Name=gpu File={node.file(gpu)}\n" for gpu in (1, 0)), "gpu:2")
    node.start()
    node.run(1)
    for job_id, seconds in enumerate([13, 13, 13, 3, 3, 3], 1):
        job(node, job_id, seconds, load=job_id % 2, memory=30 * GIB)
    node.run(3)
    for record in node.records():
        is_busy = int(record.owner["job_id"]) % 2
        assert record.measured_gpu_seconds > record.gpu_seconds - 4
        assert (record.busy_gpu_seconds or 0) == pytest.approx(
            is_busy * record.measured_gpu_seconds, abs=1
        )
        if is_busy:
            assert record.peak_memory_bytes >= 30 * GIB
        else:
            assert not record.busy_gpu_seconds
            assert record.peak_memory_bytes < GIB
            assert record.energy_joules <= IDLE_WATTS * record.gpu_seconds


def test_the_tasks_of_an_array_and_the_parts_of_a_heterogeneous_job_are_labelled(node):
    heads = {
        6: "ArrayJobId=5 ArrayTaskId=0 ArrayTaskThrottle=2",
        8: "HetJobId=7 HetJobOffset=1",
    }
    for index, (job_id, head) in enumerate(heads.items()):
        node.submit(job_id, f"gpu:1(IDX:{index})", name="ArrayJobId=1 ArrayTaskId=1 JobName=x")
        node.slurm.answer(job_id, node.jobs[job_id].replace(" JobName=", f" {head} JobName=", 1))
    node.start()
    found = (each.labels for each in node.run(1).find("gpuwarden_owner_info"))
    assert [
        {k: v for k, v in each.items() if k.startswith(("array", "het"))} for each in found
    ] == [
        {"het_job_id": "7", "het_job_offset": "1"},
        {"array_job_id": "5", "array_task_id": "0"},
    ]


def test_an_xid_goes_to_the_job_that_it_ended_and_a_fault_to_those_that_it_slowed(node):
    node.start()
    node.run(1)
    node.submit(1)
    node.submit(3, "gpu:1(IDX:0)")
    node.machine.load("1", 1)
    node.machine.fault("1", "power-brake")
    node.run(62)
    node.machine.fault("0", "xid=31")
    node.complete(1)
    job(node, 2, 7)
    node.complete(3)
    node.run(3)
    (crashed,), (successor,), (slowed,) = (node.records(each) for each in (1, 2, 3))
    assert [(each.code, each.count, each.is_shared) for each in crashed.xids] == [(31, 1, False)]
    assert (successor.xids, successor.issues, slowed.xids) == ([], [], [])
    assert [each.reason for each in slowed.issues] == ["power_brake"]
    assert slowed.throttled_seconds == {"hw_power_brake": pytest.approx(64, abs=6)}
    assert crashed.throttled_seconds == {}


def test_sharers_get_their_share_and_their_own_use(node):
    node.start()
    node.run(1)
    node.submit(1, "shard:3(IDX:1)")
    node.submit(2, "shard:1(IDX:1)", account="other")
    node.use(1, 0, 0.3, pid=7, memory=3 * GIB)
    node.run(40)
    node.complete(1)
    node.complete(2)
    node.run(3)
    first, second = node.records()
    assert (first.gpu_seconds, second.gpu_seconds) == (30, 10)
    assert first.busy_gpu_seconds / first.measured_gpu_seconds == pytest.approx(
        0.3 / 0.75, abs=0.02
    )
    assert (second.busy_gpu_seconds, second.peak_memory_bytes) == (0, 0)
    assert first.peak_memory_bytes == 3 * GIB
    assert first.was_shared
    assert first.energy_is_estimate
    assert node.billed(account="other") == 10


def test_slices_count_as_their_part_and_a_new_one_inherits_nothing(node):
    node.machine.set_mig("0", True)
    first, other = node.add_slice(0, "3g.40gb", 0), node.add_slice(0, "3g.40gb", 4)
    node.start(gres_map=f"0.{other},0.{first}")
    node.run(6)
    node.submit(1)
    node.submit(2, "gpu:1(IDX:0)")
    node.machine.load("0:0", 1)
    node.run(14)
    node.machine.fault("0:0", "xid=31")
    node.run(7)
    node.complete(1)
    node.machine.load("0:0", 0)
    node.machine.remove_slice("0", 0)
    assert node.add_slice(0, "3g.40gb", 0) == first
    node.submit(3)
    node.run(14)
    node.complete(2)
    node.complete(3)
    node.run(3)
    busy, neighbour, successor = node.records()
    assert [each.gpu_seconds for each in (busy, neighbour, successor)] == [9, 15, 6]
    assert busy.measured_gpu_seconds == pytest.approx(8, abs=1)
    assert busy.busy_gpu_seconds == pytest.approx(busy.measured_gpu_seconds, abs=0.25)
    assert neighbour.measured_gpu_seconds == pytest.approx(15, abs=0.5)
    assert (neighbour.busy_gpu_seconds, successor.busy_gpu_seconds) == (0, 0)
    assert [len(each.xids) for each in (busy, neighbour, successor)] == [1, 0, 0]
    assert (busy.gpu.profile, busy.energy_is_estimate) == ("3g.40gb", True)


def test_a_lost_gpu_and_a_new_worker_cost_measurements_but_no_time(node):
    node.start()
    node.run(5)
    node.submit(1)
    node.machine.load("0", 1)
    node.run(10)
    node.replace_worker()
    node.run(10)
    node.machine.fault("0", "lost")
    node.run(20)
    node.machine.fault("0", "none")
    node.machine.load_driver()  # the energy counter starts again
    node.slurm.gres("".join(f"Name=gpu File={node.file(gpu)}\n" for gpu in (1, 0)), "gpu:2")
    node.replace_worker()
    node.machine.load("0", 1)
    node.run(15)
    node.machine.load("0", 0)
    node.complete(1)
    node.run(3)
    (record,) = node.records()
    assert record.gpu_seconds == 55
    assert record.measured_gpu_seconds == pytest.approx(25, abs=1)
    assert record.busy_gpu_seconds == pytest.approx(record.measured_gpu_seconds, abs=0.5)
    assert record.energy_joules == pytest.approx(30 * FULL_WATTS, rel=0.03)


def test_each_run_of_a_requeued_job_has_a_record_and_the_first_name(node):
    node.start()
    node.run(1)
    node.submit(1, name="first")
    node.run(10)
    node.slurm.end(1)
    node.submit(1, name="second", restarts=1)
    node.run(7)
    node.complete(1)
    node.run(3)
    first, second = node.records()
    assert (first.gpu_seconds, second.gpu_seconds) == (pytest.approx(10, abs=1), 7)
    assert [each.details for each in (first, second)] == [
        {"job_name": "first", "run": run} for run in "01"
    ]


def test_a_run_ends_once_its_job_runs_again_on_another_gpu(node):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(10)
    node.slurm.end(1)
    node.submit(1, "gpu:1(IDX:0)", restarts=1)
    node.run(8)
    assert [each.gpu_seconds for each in node.records()] == [pytest.approx(10, abs=1)]
    assert len(node.slurm.calls) == 2


def test_a_job_without_a_job_step_still_holds_its_gpu(node):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(5)
    node.slurm.end(1)
    node.run(20)
    assert node.records() == []
    assert len(node.slurm.calls) <= 7
    node.slurm.start(1)
    node.run(5)
    node.complete(1)
    node.run(3)
    assert [each.gpu_seconds for each in node.records()] == [30]


def test_jobs_that_end_while_the_controller_is_down(node):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(6)
    node.slurm.controller("down")
    node.complete(1)
    job(node, 2, 4)
    node.run(5)
    assert node.records() == []
    node.slurm.controller("up")
    node.run(14)
    assert [each.gpu_seconds for each in node.records()] == [6, 4]
    assert node.billed() == 10


@pytest.mark.parametrize("seconds", range(10, 19, 2))
def test_a_job_that_is_slow_to_leave_is_not_billed_past_slurms_end(node, seconds):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(seconds)
    node.complete(1, "CANCELLED", keeps_cgroup=True)
    node.run(8)
    node.slurm.end(1)
    node.run(3)
    assert node.billed() == seconds


def test_time_after_slurms_end_comes_off_the_teams_next_job(node):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(5)
    node.complete(1, "CANCELLED", keeps_cgroup=True)
    node.run(22)
    node.slurm.end(1)
    node.run(3)
    too_much = node.billed()
    assert too_much > node.records()[0].gpu_seconds == 5
    job(node, 2, 20)
    node.run(3)
    assert node.billed() == 25


def test_after_a_restart_slurm_names_the_jobs_that_ran_meanwhile(node):
    node.start()
    node.run(1)
    job(node, 1, 3)
    node.submit(2)
    node.run(12)
    for job_id in (2, 3):
        node.pause(10)
        node.complete(job_id)
        node.submit(job_id + 1, "gpu:2(IDX:0-1)" if job_id == 3 else "gpu:1(IDX:1)")
    node.pause(5)
    node.complete(4)
    for _ in range(2):
        node.start()
        node.run(4)
        assert [each.gpu_seconds for each in node.records()] == [3, 22, 10, 5, 5]
        assert node.billed() == 45
    (unseen,) = node.records(3)
    assert (unseen.gpu.index, unseen.gpu.uuid, unseen.uid) == (None, "", 5001)
    assert unseen.gpu.model == node.records(1)[0].gpu.model
    assert (unseen.measured_gpu_seconds, unseen.busy_gpu_seconds) == (0, None)
    assert (unseen.energy_joules, unseen.peak_memory_bytes) == (None, None)
    assert {each.gpu.index for each in node.records(4)} == {0, 1}, "it had all that there are"


def test_a_job_that_no_agent_saw_is_not_put_on_the_only_gpu_that_is_read(node):
    node.start(slurm="on", devices="g:1")
    node.run(1)
    node.submit(1)
    node.pause(3)
    node.complete(1)
    node.run(4)
    (record,) = node.records()
    assert (record.gpu.index, record.gpu.model, record.gpu_seconds) == (None, "", None)


def test_a_job_that_no_agent_saw_does_not_get_the_profile_of_the_only_slice_that_is_read(node):
    node.machine.set_mig("0", True)
    gi = node.add_slice(0, "1g.10gb", 0)
    node.start(slurm="on", devices=node.gpu(0)["uuid"], gres_map=f"0.{gi},1")
    node.run(1)
    node.submit(1)
    node.pause(3)
    node.complete(1)
    node.run(4)
    (record,) = node.records()
    assert (record.gpu.profile, record.gpu_seconds) == ("", None)


def test_a_job_on_a_gpu_outside_the_devices_is_not_billed(node):
    node.start(slurm="on", devices="g:1")
    node.run(1)
    job(node, 1, 10)
    node.run(4)
    assert ([each.gpu_seconds for each in node.records()], node.billed()) == ([None], 0)


def test_a_short_job_is_found_after_the_agent_has_stood_still(node):
    node.start()
    node.run(1)
    node.submit(1)
    node.pause(3)
    node.complete(1)
    node.run(4)
    assert ([each.gpu_seconds for each in node.records()], node.billed()) == ([3], 3)


def test_a_job_is_found_that_ran_while_the_agent_stood_still_after_squeue(node, monkeypatch):
    real = past_jobs.ended_in_queue

    async def then_stand_still(*args):
        monkeypatch.setattr(past_jobs, "ended_in_queue", real)
        rows = await real(*args)
        node.submit(1)
        node.pause(3)
        node.complete(1)
        await node.source.list_jobs()
        return rows

    node.start(slurm="on")
    node.run(1)
    monkeypatch.setattr(past_jobs, "ended_in_queue", then_stand_still)
    node.pause(3)
    node.run(4)
    assert ([each.gpu_seconds for each in node.records()], node.billed()) == ([3], 3)


def test_a_job_whose_record_was_pruned_is_not_billed_again(node):
    node.start(usage_max_age="1s")
    node.run(1)
    job(node, 1, 3)
    job(node, 2, 12)
    node.run(3)
    assert node.records(1) == []
    node.start(usage_max_age="1s")
    node.run(4)
    assert node.billed() == 15


def test_the_notes_of_version_1_still_keep_a_job_from_being_billed_twice(node, monkeypatch):
    notes = (Path(__file__).parent / "stored/usage-notes-1.json").read_text()
    monkeypatch.setattr(UsageStore, "_load", lambda _: Stored(1_799_999_992, notes=notes))
    (node.folder / "usage.simulated.sqlite.saved").touch()
    for job_id, seconds in ((1, 3), (2, 4)):
        node.now += 1
        node.submit(job_id)
        node.now += seconds
        node.complete(job_id)
    node.start(slurm="on")
    node.run(4)
    assert ([each.owner["job_id"] for each in node.records()], node.billed()) == (["2"], 4)


@pytest.mark.parametrize("key", ["offset", "bills_from", "counted_until", "weights"])
def test_notes_with_an_impossible_number_start_the_counters_again(node, key):
    node.start()
    node.submit(1)
    node.run(12)
    start = node.billed(START)
    with contextlib.closing(sqlite3.connect(node.usage.store.path)) as database, database:
        notes = json.loads(database.execute("SELECT notes FROM last_save").fetchone()[0])
        notes[key] = dict.fromkeys(notes[key], 1e300) if key == "weights" else 1e300
        database.execute("UPDATE last_save SET notes = ?", (json.dumps(notes),))
    node.start()
    node.run(3)
    node.complete(1)
    node.run(3)
    assert (node.billed(START) > start, node.billed()) == (True, pytest.approx(3, abs=1))


def test_the_nodes_of_a_large_cluster_do_not_all_ask_at_once(node, monkeypatch):
    monkeypatch.setattr(job_runs.random, "uniform", lambda _, longest: longest)
    node.slurm.conf("slurm.conf", SLURM_CONF.format(gres="gpu:2") + "NodeName=n[1-2000]\n")
    node.submit(1, {"gpu1,n[1-500]": "gpu:1(IDX:1)"})
    node.start()
    node.run(1)
    node.complete(1)
    for seconds, count in ((14, 1), (3, 2)):
        node.run(seconds)
        assert len(node.slurm.calls) == count
    node.run(1)
    node.start()
    for seconds, count in ((29, 0), (3, 1)):
        node.run(seconds)
        assert sum(each.startswith("squeue") for each in node.slurm.calls) == count


def run_a_job_with_accounting(node, monkeypatch):
    """Run job 1 for 3 s on a node that has `sacct`, and return its start."""
    monkeypatch.setattr(past_jobs.secrets, "token_hex", lambda _: "x")
    shutil.copy(node.slurm.programs / "squeue", node.slurm.programs / "sacct")
    node.start()
    node.run(1)
    node.submit(1)
    node.run(3)
    return int(node.wall()) - 3


def test_after_a_long_absence_the_accounting_database_names_them(node, monkeypatch):
    start = run_a_job_with_accounting(node, monkeypatch)
    node.pause(3600)
    node.slurm.end(1)
    (node.slurm.programs / "records/1").unlink()
    tres = "cpu=1,gres/gpu:h100=1,gres/gpu=1,node=1"
    rows = [
        (1, 1, 5001, "alice", "lab", "gpu", start, start + 100, 1, tres, "train"),
        (9, "8_1", 5002, "bob", "ml", "gpu", start + 200, start + 260, 1, tres, "a\n7|7|0|root|"),
        (10, 10, 5002, "bob", "ml", "gpu", start + 300, "Unknown", 1, tres, "running"),
        (11, 11, 5002, "bob", "ml", "gpu", start + 300, start + 400, 1, "cpu=1", "no GPU"),
    ]
    text = "".join("".join(f"{cell}|x|" for cell in row) + "\n" for row in rows)
    write(node.slurm.programs / "sacct.rows", text)
    node.start()
    node.run(4)
    first, second = node.records()
    assert (first.gpu_seconds, second.gpu_seconds) == (100, 60)
    assert second.details == {"job_name": "a", "array_job_id": "8", "array_task_id": "1"}
    assert (node.billed(account="lab"), node.billed(account="ml")) == (100, 60)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_job_that_was_resized_during_a_long_absence_is_one_run(node, monkeypatch, has_ended):
    """The accounting database ends a job's row at each resize, and begins another."""
    start = run_a_job_with_accounting(node, monkeypatch)
    node.pause(297)
    times = [(start, start + 100), (start + 100, start + 300 if has_ended else "Unknown")]
    rows = [(1, 1, 5001, "alice", "lab", "gpu", *each, 1, "gres/gpu=1", "train") for each in times]
    text = "".join("".join(f"{cell}|x|" for cell in row) + "\n" for row in rows)
    write(node.slurm.programs / "sacct.rows", text)
    if has_ended:
        node.complete(1)
    node.start()
    node.run(5)
    if not has_ended:
        assert node.records() == []
        node.complete(1)
    node.run(3)
    held = 300 if has_ended else 305
    assert ([each.gpu_seconds for each in node.records()], node.billed()) == ([held], held)


def test_a_forgotten_job_that_was_resized_before_a_long_absence_is_one_run(node, monkeypatch):
    monkeypatch.setattr(past_jobs.secrets, "token_hex", lambda _: "x")
    shutil.copy(node.slurm.programs / "squeue", node.slurm.programs / "sacct")
    node.start()
    node.run(1)
    start = int(node.wall())
    node.submit(1)
    node.run(30)
    node.pause(3600)
    node.slurm.end(1)
    (node.slurm.programs / "records/1").unlink()
    row = 1, 1, 5001, "alice", "lab", "gpu", start + 5, start + 100, 1, "gres/gpu=1", "train"
    write(node.slurm.programs / "sacct.rows", "".join(f"{cell}|x|" for cell in row) + "\n")
    node.start()
    node.run(4)
    assert ([each.gpu_seconds for each in node.records()], node.billed()) == ([100], 100)


def test_a_reboot_ends_a_record_where_it_was_saved(node):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(35)
    node.reboot(100)
    node.complete(1, "NODE_FAIL")
    node.start()
    node.run(4)
    (record,) = node.records()
    assert 35 - 21 < record.gpu_seconds == node.billed() <= 35


def test_a_job_that_ended_before_the_reboot_gets_slurms_end(node):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(5)
    node.pause(60)
    node.complete(1)
    node.reboot(20)
    node.start()
    node.run(4)
    assert [each.gpu_seconds for each in node.records()] == [node.billed()] == [65]


def test_a_job_file_that_cannot_be_read_for_a_while_costs_only_measurements(node, tmp_path):
    folder = tmp_path / "jobs"
    write(folder / "0", "7\n")
    write(folder / "1", "8\n")
    node.start(hpc_job_mapping_dir=folder)
    node.run(10)
    away = folder.rename(tmp_path / "away")
    node.run(20)
    (away / "1").unlink()
    away.rename(folder)
    node.run(10)
    (folder / "0").unlink()
    node.run(3)
    stayed, left = node.records()
    assert (stayed.gpu_seconds, left.gpu_seconds) == pytest.approx((40, 10), abs=1)
    assert stayed.measured_gpu_seconds == pytest.approx(20, abs=2)
    assert node.billed(source="job_files") == pytest.approx(50, abs=1)


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_step_of_the_wall_clock_changes_no_duration(node, step):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(10)
    node.wall_step = step
    node.run(10)
    node.complete(1)
    node.run(3)
    (record,) = node.records()
    durations = record.gpu_seconds, record.end - record.start, node.billed()
    assert durations == pytest.approx((20, 20, 20), abs=1)


@pytest.mark.parametrize(
    ("step", "is_shown_later", "held"),
    # Slurm's record of the last job ends before it starts, and so is of no use.
    [(3600, True, [10]), (-3600, True, [10]), (3600, False, [6]), (-3600, False, [])],
)
def test_a_step_adds_no_time_while_no_gpu_can_be_read(node, step, is_shown_later, held):
    node.start()
    node.run(1)
    node.submit(1)
    for node.wall_step in (0, 0, 0, step, step, step):
        node.pause(1)
        node.poll()
        node.publish_only()
    if is_shown_later:
        node.run(4)
    node.complete(1)
    node.poll()
    node.publish_only()
    node.run(4)
    assert [each.gpu_seconds for each in node.records()] == pytest.approx(held, abs=1)
    assert node.billed() == pytest.approx(sum(held), abs=1)


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_step_between_two_agents_does_not_move_the_start_of_a_job_that_none_saw(node, step):
    node.start()
    node.run(1)
    node.submit(1)
    node.pause(3)
    node.complete(1)
    assert any(node.run(1) and node.usage.running() for _ in range(5)), "saved, and not yet ended"
    node.wall_step = step
    node.start()
    node.run(4)
    assert ([each.gpu_seconds for each in node.records()], node.billed()) == ([3], 3)


@pytest.mark.parametrize("restarts", [False, True])
def test_jobs_are_billed_in_full_after_the_clock_is_set_back(node, restarts):
    node.start()
    node.run(1)
    node.wall_step = -86_400
    job(node, 1, 5)
    node.run(3)
    if restarts:
        node.start()
    node.submit(2)
    node.pause(4)
    node.run(5)
    node.complete(2)
    node.run(3)
    assert node.billed() == pytest.approx(14, abs=0.01)


def test_no_job_is_billed_again_after_a_restart_under_a_clock_that_was_ahead(node):
    node.start()
    node.run(1)
    job(node, 1, 5)
    node.run(3)
    for job_id, node.wall_step in ((2, 3600), (3, 0)):
        node.run(1)
        job(node, job_id, 5)
        node.run(3)
        node.start()
        node.run(4)
    assert (len(node.records()), node.billed()) == (3, 15)


def test_no_sample_stands_for_a_gap_in_the_readings_before_a_job_ends(node):
    node.start(interval="1s")
    node.submit(1)
    node.use(1, 0, 1.0, pid=1001, memory=GIB)
    node.run(5)
    node.machine.load("0", 0)
    for _ in range(5):  # the driver keeps the reading waiting
        node.pause(1)
        node.poll()
        node.publish_only()
    node.complete(1)
    node.run(3)
    (record,) = node.records()
    assert 0 < record.busy_gpu_seconds <= record.measured_gpu_seconds <= 5.5


def test_readings_that_no_cycle_has_used_still_count_at_a_jobs_end(node):
    node.start(interval="1s")
    node.submit(1)
    node.use(1, 0, 1.0, pid=1001, memory=GIB)
    node.run(5)
    node.machine.load("0", 0)
    for _ in range(3):  # a slow source of owners holds the cycle up
        node.pause(1)
        node.sample()
    node.complete(1)
    node.run(3)
    (record,) = node.records()
    assert 5 < record.busy_gpu_seconds <= 5.5
    assert record.measured_gpu_seconds == pytest.approx(8.5, abs=0.6)


def test_the_time_after_the_sample_of_a_slow_reading_is_not_called_idle(node):
    node.start(interval="1s")
    node.submit(1)
    node.use(1, 0, 1.0, pid=1001, memory=GIB)
    node.run(5)

    def wait_for_the_drivers_lock(real, *args):
        del node.tap.hooks["nvmlGpmMetricsGet"]
        node.pause(3)
        node.machine.load("0", 0)
        node.complete(1)
        return real(*args)

    node.tap.hooks["nvmlGpmMetricsGet"] = wait_for_the_drivers_lock
    node.now += 0.5
    node.sample()
    node.run(4)
    (record,) = node.records()
    assert record.busy_gpu_seconds == pytest.approx(record.measured_gpu_seconds, abs=0.6)


def test_an_agent_without_stored_counters_bills_nothing_from_before_its_start(node):
    node.submit(1)
    node.now += 1000
    node.start()
    node.run(10)
    node.complete(1)
    node.run(3)
    assert node.records()[0].gpu_seconds == 1010
    assert node.billed() == pytest.approx(10, abs=0.01)


@pytest.mark.parametrize("restarts", [False, True])
def test_setting_the_clock_expires_no_counter(node, restarts):
    node.start()
    node.submit(1)
    node.run(5)
    node.complete(1)
    node.run(15)
    billed = node.billed()
    node.wall_step = 30 * 86_400
    if restarts:
        node.start()
    node.submit(2, account="another")
    node.run(15)
    assert node.billed(account="lab") == billed > 0


def test_a_counter_expires_after_a_week_and_comes_back_from_zero(node):
    node.start()
    node.run(1)
    job(node, 1, 5)
    node.run(3)
    start = node.billed(START)
    node.pause(7 * 86_400 - 400)
    node.run(1)
    assert node.billed() == 5
    node.pause(400)
    assert not node.run(1).find("gpuwarden_usage_gpu_seconds_total")
    job(node, 2, 3)
    node.run(3)
    assert node.billed() == 3
    assert node.billed(START) > start


def test_teams_past_the_limit_are_merged_and_lose_nothing(node, monkeypatch):
    monkeypatch.setattr(teams, "MAX_TEAMS", 2)
    node.start()
    node.run(1)
    for job_id, account in enumerate("abcda", 1):
        job(node, job_id, 3, account=account)
    found = node.run(3).find("gpuwarden_usage_gpu_seconds_total")
    assert {e.labels.get("account", e.labels.get("overflow")): e.value for e in found} == {
        "a": 6,
        "b": 3,
        "true": 6,
    }


def refuse(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_counters_go_on_with_a_full_disk_and_never_come_back_lower(node, monkeypatch, caplog):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(15)
    start = node.billed(START)
    with monkeypatch.context() as disk:
        disk.setattr(StoreFile, "save", refuse)
        node.submit(2, "gpu:1(IDX:0)")
        node.run(20)
        node.complete(2)
        assert node.run(3).value("gpuwarden_source_up", source="usage") == 0
        served = node.billed()
        assert served > 40
        assert node.billed(START) == start
        assert "usage record" in caplog.messages
    node.start()
    node.run(10)
    node.complete(1)
    node.run(3)
    assert node.billed(START) > start
    assert node.billed() == pytest.approx(10, abs=1), "what was served before is not billed again"


def test_counters_survive_a_full_disk_that_gets_room_again(node, monkeypatch):
    node.start()
    node.run(1)
    with monkeypatch.context() as disk:
        disk.setattr(StoreFile, "save", refuse)
        job(node, 1, 5)
        node.run(3)
    assert not node.run(10).find("gpuwarden_source_up", source="usage")
    start = node.billed(START)
    node.start()
    assert (node.billed(), node.billed(START), len(node.records())) == (5, start, 1)


def test_counters_wait_for_a_disk_that_refuses_everything(node, monkeypatch):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(15)
    saved = node.billed()
    with monkeypatch.context() as disk:
        disk.setattr(StoreFile, "save", refuse)
        disk.setattr(Path, "unlink", refuse)
        node.run(15)
        assert node.billed() == saved
    node.complete(1)
    node.run(3)
    assert node.billed() == 30


def test_a_second_agent_on_the_folder_counts_only_once_the_first_is_gone(node):
    node.start()
    node.run(1)
    node.submit(1)
    node.run(15)
    first, node.usage = node.usage, None
    node.start()
    scrape = node.run(10)
    assert scrape.value("gpuwarden_source_up", source="usage") == 0
    assert not scrape.find("gpuwarden_usage_gpu_seconds_total")
    first.store.close()
    node.run(5)
    node.complete(1)
    node.run(3)
    assert [each.gpu_seconds for each in node.records()] == [node.billed()] == [30]
