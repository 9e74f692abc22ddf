"""Who holds what under Slurm, from cgroup files and the controller's records to the scrape."""

import errno
import os
from pathlib import Path

import pytest

from rigs.scheduled import unresolved
from rigs.slurm import CAPTURES, V1, V2, VERSIONS, allocated, captured, jobs, record, write

SLUID = "sA5HMANP2WQ800"


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("layout", [V1, V2, "freezer/slurm_gpu1/uid_0/job_{}"])
def test_idle_busy_salloc_and_cpu_jobs(hpc, version, layout, promtool):
    for job_id in "1234":
        hpc.slurm.start(job_id, captured(version)[job_id], layout)
    hpc.use(2, 0, 0.9, pid=200)
    hpc.start()
    scrape = hpc.cycle(3)
    assert jobs(scrape) == [("1", "2"), ("2", "0"), ("2", "3"), ("3", "1")]
    assert len(scrape.find("gpuwarden_owner_info")) == 4
    assert (scrape.activity(gpu=2), scrape.activity(gpu=0)) == (0, 0.9)
    labels = scrape.one("gpuwarden_owner_info", gpu=0).labels
    assert labels == {
        "gpu": "0",
        "UUID": hpc.gpu(0)["uuid"],
        "node_name": "gpu1",
        "source": "slurm",
        "job_id": "2",
        "user": "bob",
        "partition": "gpu",
        "job_name": "train",
    }
    assert scrape.names(job_id=2) == {"gpuwarden_owner_info"}
    assert sorted(hpc.slurm.calls) == [f"scontrol show job -d {job_id}" for job_id in "1234"]
    assert [
        each for each in promtool(scrape.text) if "DCGM" not in each and "camel" not in each
    ] == []


def test_a_job_brings_one_series_and_takes_it_along(hpc):
    def series(scrape):
        return {(each.name, frozenset(each.labels.items())) for each in scrape.samples}

    hpc.slurm.slurmd()
    hpc.start()
    before = hpc.cycle(3)
    assert allocated(before) == [0, 0, 0, 0]
    hpc.slurm.start(7, record(7, "gpu:1(IDX:2)"))
    hpc.use(7, 3, 0.5, pid=700)
    hpc.poll()
    seen = series(hpc.publish()) | series(hpc.cycle()) | series(during := hpc.cycle())
    assert allocated(during) == [0, 0, 0, 1]
    hpc.slurm.end(7)
    hpc.poll()
    after = hpc.publish()
    assert (jobs(after), allocated(after)) == ([], [0, 0, 0, 0])
    new = {name for name, labels in (seen | series(after)) - series(before)}
    assert new - {"gpuwarden_profiling_state"} == {"gpuwarden_owner_info"}
    assert len({labels for _, labels in seen | series(after) if ("job_id", "7") in labels}) == 1


def test_a_job_does_not_inherit_its_predecessors_activity(hpc):
    hpc.slurm.start(1, record(1, "gpu:1(IDX:1)"))
    hpc.use(1, 0, 0.9, pid=100)
    hpc.start()
    hpc.cycle(3)
    hpc.now += 2
    hpc.machine.load("0", 0)
    hpc.slurm.end(1)
    hpc.slurm.start(2, record(2, "gpu:1(IDX:1)"))
    hpc.poll()
    scrape = hpc.publish()
    assert (jobs(scrape), allocated(scrape)[0]) == ([], 1)
    scrape = hpc.cycle()
    assert (jobs(scrape), scrape.activity(gpu=0)) == ([("2", "0")], None)
    assert hpc.cycle().activity(gpu=0) == 0


@pytest.mark.parametrize("version", VERSIONS)
def test_the_task_that_has_its_arrays_id(hpc, version):
    records = captured(version)
    hpc.slurm.start(6, records["6"])
    hpc.slurm.start(5, records["6"] + records["5"])
    hpc.slurm.answer("5_1", records["5"])
    hpc.start()
    assert jobs(hpc.cycle()) == [("5", "0"), ("6", "2")]
    assert not [call for call in hpc.slurm.calls if "squeue" in call]


def test_the_first_part_of_a_heterogeneous_job(hpc):
    parts = [record(f"{20 + i} HetJobId=20 HetJobOffset={i}", f"gpu:1(IDX:{i})") for i in range(2)]
    hpc.slurm.start(20, "".join(parts))
    hpc.slurm.answer("20+0", parts[0])
    hpc.start()
    assert jobs(hpc.cycle()) == [("20", "2")]


@pytest.mark.parametrize("version", VERSIONS)
def test_shards_have_their_part_and_their_own_use(hpc, version):
    for job_id in "89":
        hpc.slurm.start(job_id, captured(version)[job_id])
    hpc.use(8, 1, 0.6, pid=800, memory=3 * 2**30)
    hpc.start()
    scrape = hpc.cycle(3)
    assert jobs(scrape) == [("8", "1"), ("9", "1")]
    figures = [
        [scrape.value(f"gpuwarden_owner_{name}", job_id=job_id) for job_id in "89"]
        for name in ("share_ratio", "memory_bytes", "utilization_ratio")
    ]
    assert figures == [pytest.approx([2 / 3, 1 / 3]), [3 * 2**30, 0], [0.6, 0]]

    hpc.machine.load("1", 0.2, pid=4242)  # in no cgroup that can be read
    assert hpc.cycle().find("gpuwarden_owner_memory_bytes") == []


def test_a_multi_node_job_has_this_nodes_part(hpc):
    parts = {"gpu0": "gpu:1(IDX:0)", "gpu[1-2,07]": "gpu:2(IDX:1,3)", "gpu10": "gpu:1(IDX:2)"}
    hpc.slurm.start(1, record(1, parts))
    hpc.start()
    assert jobs(hpc.cycle()) == [("1", "0"), ("1", "1")]


def test_a_multi_node_job_that_does_not_name_this_node(hpc, caplog):
    hpc.slurm.start(1, record(1, {"a": "gpu:1(IDX:0)", "b": "gpu:1(IDX:1)"}))
    hpc.start()
    scrape = hpc.cycle()
    assert (jobs(scrape), allocated(scrape)) == ([], [None] * 4)
    assert unresolved(scrape) == {"unknown_name": 1}
    assert "give --node-name" in caplog.text


def test_a_requeue_between_two_listings_is_asked_about_again(hpc):
    hpc.slurm.start(1, record(1, "gpu:1(IDX:0)"))
    hpc.start()
    assert jobs(hpc.cycle()) == [("1", "2")]
    hpc.slurm.end(1)
    hpc.slurm.start(1, record(1, "gpu:1(IDX:3)"))
    assert jobs(hpc.cycle(3)) == [("1", "1")]
    assert len(hpc.slurm.calls) == 2


def test_a_sluid_is_resolved_by_the_controller(hpc):
    hpc.slurm.start(SLUID, captured("26.05")["2"], "system.slice/gpu1_slurmstepd.scope/{}")
    hpc.use(SLUID, 0, 0.9, pid=200)
    hpc.start()
    scrape = hpc.cycle()
    assert (jobs(scrape), jobs(scrape, "process")) == ([("2", "0"), ("2", "3")], [])


@pytest.mark.parametrize(("uid", "expected"), [(0, [("2", "0")]), (5001, [])])
def test_without_the_controller_a_sluid_is_resolved_by_roots_title_alone(hpc, uid, expected):
    hpc.slurm.controller("down")
    hpc.slurm.start(SLUID, layout="system.slice/slurmstepd.scope/{}")
    hpc.slurm.join(SLUID, 199, arguments=["slurmstepd: [2.batch]"], uid=uid)
    hpc.use(SLUID, 0, 0.9, pid=200)
    hpc.start()
    assert jobs(hpc.cycle(), "process") == expected


@pytest.mark.parametrize("version", VERSIONS)
def test_a_leftover_cgroup_holds_nothing(hpc, version):
    hpc.slurm.start(1, (CAPTURES / version / "ended.txt").read_text())
    hpc.slurm.start(2, record(2, "gpu:1(IDX:1)"))
    hpc.start()
    assert allocated(hpc.cycle()) == [1, 0, 0, 0]
    write(hpc.slurm.folder(2) / "step_extern/cgroup.procs", "")
    assert allocated(hpc.cycle()) == [0, 0, 0, 0]


@pytest.mark.parametrize("unreadable", ["slurm", "step_extern", "cgroup.procs"])
def test_cgroups_that_cannot_be_read_are_not_empty(hpc, monkeypatch, unreadable):
    def failing(function):
        def call(path, *args):
            if Path(path).name == unreadable:
                raise OSError(errno.EMFILE, "Too many open files")
            return function(path, *args)

        return call

    hpc.slurm.start(1, record(1, "gpu:1(IDX:0)"), V1)
    write(hpc.slurm.folder(1) / "cgroup.procs", "")
    hpc.start()
    monkeypatch.setattr(os, "scandir", failing(os.scandir))
    monkeypatch.setattr(Path, "read_bytes", failing(Path.read_bytes))
    scrape = hpc.cycle()
    is_listed = unreadable != "slurm"
    assert scrape.value("gpuwarden_source_up", source="slurm") == is_listed
    assert allocated(scrape) == ([0, 0, 1, 0] if is_listed else [None] * 4)


def test_a_gpu_that_is_given_again_leaves_the_job_that_lingers(hpc):
    hpc.slurm.start(1, record(1, "gpu:1(IDX:1)"))
    hpc.start()
    hpc.cycle()
    hpc.slurm.start(2, record(2, "gpu:1(IDX:1)"))
    assert jobs(hpc.cycle()) == [("2", "0")]


def test_without_cgroups_scontrol_lists_the_jobs_and_their_pids(hpc):
    hpc.slurm.conf("cgroup.conf", "")
    hpc.slurm.answer(3, record(3, "gpu:1(IDX:1)"))
    hpc.start()
    assert hpc.cycle().value("gpuwarden_source_up", source="slurm") == 1
    rows = "PID      JOBID    STEPID   LOCALID GLOBALID\n-1  3  extern  0  0\n300  3  batch  0  0\n"
    write(hpc.slurm.programs / "pids", rows)
    hpc.slurm.process(300, "0::/system.slice/slurmd.service")
    hpc.machine.load("0", 0.5, pid=300)
    scrape = hpc.cycle()
    assert (jobs(scrape), jobs(scrape, "process")) == ([("3", "0")], [])


def test_no_device_is_free_where_a_job_without_steps_would_not_show(hpc, caplog):
    hpc.slurm.conf("slurm.conf", "NodeName=gpu1 Gres=gpu:4")
    hpc.slurm.start(1, record(1, "gpu:1(IDX:1)"))
    hpc.start()
    assert allocated(hpc.cycle()) == [1, None, None, None]
    assert "PrologFlags=Contain" in caplog.text


def test_a_gpu_that_slurm_does_not_have_is_not_free(hpc):
    hpc.slurm.gres(f"Name=gpu File={hpc.file(1)}", "gpu:1")
    hpc.slurm.start(1, record(1, "gpu:1(IDX:0)"))
    hpc.use(1, 3, 0.5, pid=100)
    hpc.start()
    scrape = hpc.cycle()
    assert (jobs(scrape), jobs(scrape, "process")) == ([("1", "1")], [("1", "3")])
    assert allocated(scrape) == [None, 1, None, None]
    assert scrape.value("gpuwarden_slurm_contradicted_jobs") == 0


def test_owner_labels_give_hpc_job_alone(hpc):
    for job_id in "89":
        hpc.slurm.start(job_id, captured("26.05")[job_id])
    hpc.start(owner_labels=True)
    scrape = hpc.cycle()
    found = scrape.find("DCGM_FI_DEV_GPU_TEMP")
    assert [(each.labels["gpu"], each.labels.get("hpc_job")) for each in found] == [
        *(("0", None), ("1", "8"), ("1", "9"), ("2", None), ("3", None))
    ]
    assert not {"job_id", "user"} & found[1].labels.keys()


def test_a_lost_gpu_keeps_its_job_and_costs_no_other(hpc):
    hpc.slurm.start(1, record(1, "gpu:2(IDX:0-1)"))
    hpc.start()
    hpc.cycle()
    hpc.machine.fault("2", "lost")
    scrape = hpc.cycle()
    assert (scrape.up(2), jobs(scrape)) == (0, [("1", "0"), ("1", "2")])
