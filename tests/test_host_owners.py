"""The owners of use outside any pod or job: who they are, their limits, and their records."""

import pwd
import shutil
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuwarden.host import processes
from gpuwarden.host.processes import HostProcesses, has_root_of_host, parse_container
from gpuwarden.integrations.host_processes import limits, names, users
from gpuwarden.model.status_words import shown_owners
from rigs.lab import (
    ALICE,
    BOB,
    GIB,
    LabNode,
    container_id,
    host_owners,
    in_docker,
    write_process,
)
from rigs.scheduled import ScheduledNode, plugin, uid_of
from rigs.slurm import write

ID, OTHER_ID = "ab" * 32, "cd" * 32
ROOTLESS = f"/user.slice/user-{ALICE}.slice/user@{ALICE}.service"


@pytest.fixture
def lab(tmp_path, monkeypatch, caplog):
    node = LabNode(tmp_path, monkeypatch)
    node.machine.create("h100*2")
    node.slurm.gres("".join(f"Name=gpu File={node.file(gpu)}\n" for gpu in (1, 0)), "gpu:2")
    node.start(slurm="off", interval="1s")
    yield node
    node.stop_counting()
    assert "Traceback" not in caplog.text


def titles(node):
    return [each.title for each in shown_owners(node.agent.status().gpus[0])]


def notes(node):
    return " ".join(f"{each.text}; {each.remedy}" for each in node.findings() if each.remedy)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (f"0::/system.slice/docker-{ID}.scope", ID),
        (f"0::/docker/{ID}", ID),
        (f"9:rdma:/\n4:memory:/docker/{ID}\n0::/system.slice/containerd.service\n", ID),
        (f"4:memory:/system.slice/docker-{ID}.scope\n0::/\n", ID),
        (f"0::/../{ID}", ID),
        (f"0::/docker/{ID}/docker/{OTHER_ID}", ID),
        (f"0::{ROOTLESS}/user.slice/docker-{ID}.scope", ID),
        (f"0::/machine.slice/libpod-{ID}.scope/container", ID),
        (f"3:cpu:/libpod_parent/libpod-{ID}", ID),
        (f"0::/libpod_parent/{OTHER_ID}/libpod-{ID}", ID),
        (f"0::/machine.slice/machine-libpod_pod_{OTHER_ID}.slice/libpod-{ID}.scope", ID),
        (f"0::{ROOTLESS}/user.slice/libpod-{ID}.scope/container", ID),
        (f"0::/system.slice/web.service/libpod-payload-{ID}", ID),
        (f"0::/system.slice/nerdctl-{ID}.scope", ID),
        (f"0::/default/{ID}", ID),
        (f"0::/system.slice/containerd.service/system.slice:nerdctl:{ID}", ID),
        ("0::/default/my.task", "my.task"),
        (f"0::/machine.slice/libpod-conmon-{ID}.scope", ""),
        (f"0::{ROOTLESS}/default/mine", ""),
        (f"0::/docker/{ID}0", ""),
        ("0::/system.slice/docker.service", ""),
    ],
)
def test_containers_in_cgroups(text, found):
    assert parse_container(text) == found


def test_two_users_and_a_container_share_a_gpu(lab):
    lab.use(101, ALICE, load=0.1, gib=1)
    lab.use(102, ALICE, load=0.2, gib=2)
    lab.use(103, BOB, load=0.25, gib=4)
    lab.use(104, 0, in_docker(7), load=0.05, gib=8)
    lab.use(105, BOB, load=0.5, device="1")
    scrape, container = lab.run(2), "root/000000000007"
    assert host_owners(scrape, gpu="0") == {"alice": 1, "bob": 1, container: 1}
    assert host_owners(scrape, "memory_bytes") == {
        "alice": 3 * GIB,
        "bob": 4 * GIB,
        container: 8 * GIB,
    }
    assert host_owners(scrape, "utilization_ratio") == {"alice": 0.3, "bob": 0.25, container: 0.05}
    alone = scrape.one("gpuwarden_owner_info", gpu="1")
    assert alone.labels.keys() == {"gpu", "UUID", "node_name", "source", "user"}
    assert not scrape.find(source="process")
    assert not {"gpuwarden_device_allocated", "gpuwarden_owner_share_ratio"} & set(scrape.names())
    assert titles(lab) == ["user alice", "user bob", "container 000000000007 of root"]
    assert "--container-runtime-socket" in notes(lab)


def test_a_slice_has_its_own_users(lab):
    lab.machine.set_mig("0", True)
    first, second = (lab.add_slice(0, "3g.40gb", start) for start in (0, 4))
    lab.use(101, ALICE, load=0.1, device="0:0")
    lab.use(102, BOB, load=0.1, gib=2, device="0:0")
    lab.use(103, BOB, load=0.1, device="0:4")
    scrape = lab.run(2)
    assert host_owners(scrape, "memory_bytes", gi=first) == {"alice": GIB, "bob": 2 * GIB}
    assert host_owners(scrape, gi=second) == {"bob": 1}
    assert host_owners(scrape, "utilization_ratio") == {}


def test_owner_labels_and_totals_leave_them_out(lab):
    lab.start(slurm="off", owner_labels="true", owner_totals="true", interval="1s")
    lab.use(101, 0, in_docker(7), load=0.5)
    scrape = lab.run(15)
    assert set(scrape.names(source="host")) == {"gpuwarden_owner_info"}
    assert set(scrape.names(container="000000000007")) == {"gpuwarden_owner_info"}


def test_they_can_be_turned_off(lab):
    lab.start(slurm="off", host_owners="false", interval="1s")
    lab.use(101, ALICE, load=0.5)
    assert (host_owners(lab.run(2)), lab.records()) == ({}, [])
    assert "GPUWARDEN_HOST_OWNERS" in lab.source_named("host").unused().remedy


def test_an_intruder_beside_a_job(lab):
    lab.start(interval="1s")
    lab.submit(5)
    lab.slurm.join(5, 500)
    lab.machine.load("0", 0.5, 500, 10 * GIB)
    lab.use(101, ALICE, load=0.2, gib=2)
    lab.use(102, BOB, load=0.9, device="1")
    scrape = lab.run(20)
    assert host_owners(scrape) == {"alice": 1, "bob": 1}
    assert host_owners(scrape, "memory_bytes") == {"alice": 2 * GIB}
    assert host_owners(scrape, "utilization_ratio") == {"alice": 0.2}
    assert [each.value for each in scrape.find("gpuwarden_device_allocated")] == [1, 0]
    merged = scrape.find(source="process")
    assert [sorted(each.labels) for each in merged] == [["UUID", "gpu", "node_name", "source"]] * 2
    assert titles(lab)[1:] == ["user alice (not allocated)"]
    assert {e.labels["source"] for e in scrape.find("gpuwarden_usage_gpu_seconds_total")} == {
        "slurm"
    }
    job = next(each for each in lab.records() if "job_id" in each.owner)
    assert job.gpu_seconds == pytest.approx(job.end - job.start, abs=0.01)

    lab.use(103, 0, load=0.1, gib=3)
    (lab.host_root / "proc/103/status").unlink()
    lab.run(1)
    assert titles(lab)[1:] == [
        "processes of the host (not allocated)",
        "user alice (not allocated)",
    ]
    assert shown_owners(lab.agent.status().gpus[0])[1].memory_bytes is None


def test_the_json_keeps_the_owner_process_as_it_is_without_the_hosts_owners(lab):
    lab.submit(5)
    lab.slurm.join(5, 500)
    lab.machine.load("0", 0.5, 500, 10 * GIB)
    lab.use(101, ALICE, load=0.2, gib=2)
    found = []
    for is_on in ("false", "true"):
        lab.start(interval="1s", host_owners=is_on)
        lab.run(5)
        found.append({each.source: each for each in lab.agent.status().gpus[0].owners})
    off, on = found
    assert (list(off), list(on)) == (["slurm", "process"], ["slurm", "process", "host"])
    assert on["process"] == replace(off["process"], repeated="all")
    assert (on["slurm"].repeated, on["host"].repeated) == (None, None)


def test_pods_and_jobs_are_not_the_hosts_even_if_their_scheduler_is_off(lab):
    lab.use(101, ALICE, f"0::/kubepods/pod{uid_of('a')}/{ID}", load=0.1)
    lab.use(102, ALICE, "0::/system.slice/slurmstepd.scope/job_5/step_0", load=0.1)
    assert (host_owners(lab.run(2)), notes(lab)) == ({}, "")
    lab.use(103, BOB, "0::/system.slice/slurmd.service", load=0.1)
    assert host_owners(lab.run(2)) == {}


def test_a_user_beside_a_pod_has_figures_before_the_pod_has_a_process(lab):
    lab.has_kubelet = True
    lab.give("train", plugin(lab.gpu(0)["uuid"]))
    ScheduledNode.poll(lab)
    lab.use(101, ALICE, load=0.2)
    assert host_owners(lab.run(3), "memory_bytes") == {"alice": GIB}


def test_a_job_files_device_has_no_intruder(lab, tmp_path):
    write(tmp_path / "jobs/0", "77\n")
    lab.start(slurm="off", hpc_job_mapping_dir=tmp_path / "jobs", interval="1s")
    lab.use(101, ALICE, load=0.2)
    lab.use(102, BOB, load=0.2, device="1")
    assert host_owners(lab.run(3)) == {"bob": 1}


def test_a_hidden_process_has_no_owner_but_still_shares(lab):
    lab.use(101, ALICE, load=0.2)
    lab.machine.load("0", 0.5, 102, 5 * GIB)
    assert host_owners(lab.run(2), "memory_bytes") == {"alice": GIB}
    assert "hidepid" in notes(lab)


def test_a_reused_pid_names_nobody(lab):
    lab.use(101, ALICE, load=0.2, started=lab.uptime())
    assert host_owners(lab.run(2)) == {"alice": 1}
    # The driver goes on listing a process that has died.
    shutil.rmtree(lab.host_root / "proc/101")
    assert host_owners(lab.run(2)) == {}
    write_process(lab.host_root, 101, BOB, started=lab.uptime())
    assert host_owners(lab.run(5)) == {}
    lab.machine.load("0", 0)
    lab.run(1)
    lab.use(101, BOB, load=0.2, started=lab.uptime())
    assert host_owners(lab.run(1)) == {"bob": 1}
    lab.use(102, ALICE, load=0.2, started=lab.uptime() + 1.1)
    assert host_owners(lab.run(1)) == {"bob": 1}


def test_a_process_cannot_name_itself_into_another_user(lab):
    lab.use(101, ALICE, load=0.2, name=") S 9 Uid:\t0 ")
    lab.use(
        102, BOB, f"0::/user.slice/user-{BOB}.slice/user@{BOB}.service{ROOTLESS}/{ID}", load=0.1
    )
    assert host_owners(lab.run(2)) == {"alice": 1, f"bob/{ID[:12]}": 1}


def test_a_rootless_container_is_its_users(lab):
    session = f"0::/user.slice/user-{ALICE}.slice/session-4.scope"
    lab.use(101, 100_032, f"0::{ROOTLESS}/user.slice/libpod-{ID}.scope/container", load=0.1)
    lab.use(102, 100_032, session, load=0.1)
    write(lab.host_root / "proc/102/uid_map", f"  0  {ALICE}  1\n  1  100000  65536\n")
    lab.use(103, 0, session, load=0.1)  # under sudo
    write(lab.host_root / "proc/103/uid_map", "0 0 4294967295\n")
    assert host_owners(lab.run(2)).keys() == {f"alice/{ID[:12]}", "alice", "root"}


def test_namespaces_of_the_agents_own_leave_the_user_unknown(monkeypatch, tmp_path):
    absent = 2**22 + 1
    for pid in (1, absent):
        write_process(tmp_path, pid, ALICE)
    monkeypatch.setattr(processes, "_HOST_PID_NAMESPACE", 0)
    monkeypatch.setattr(processes.HostProcess, "uid_map", [["0", "0", "4294967295"]])
    found = HostProcesses(tmp_path, simulated=False).origins([1, absent])
    assert (found[1].host, found[absent].host.uid) == (None, ALICE)
    monkeypatch.setattr(processes.HostProcess, "uid_map", [["0", "1000", "1"]])
    assert HostProcesses(tmp_path, simulated=False).origins([absent])[absent].host is None


def test_daemons_are_marked_and_take_no_time_from_a_user(lab):
    lab.use(100, 0, name="Xorg", load=0.01)
    lab.use(101, ALICE, load=0.5, gib=2)
    lab.use(102, BOB, name="nvidia-cuda-mps", load=0.01, device="1")
    lab.use(103, BOB, load=0.5, gib=3, device="1", mps=True)
    scrape = lab.run(10)
    assert host_owners(scrape, "memory_bytes") == {
        "root/Xorg": GIB,
        "alice": 2 * GIB,
        "bob/nvidia-cuda-mps-server": GIB,
        "bob": 3 * GIB,
    }
    assert host_owners(scrape, "utilization_ratio").keys() == {"root/Xorg", "alice"}
    alice, bob = lab.records()
    assert alice.gpu_seconds == pytest.approx(alice.end - alice.start, abs=0.01)
    assert alice.busy_gpu_seconds / alice.measured_gpu_seconds == pytest.approx(0.5, abs=0.01)
    assert (alice.peak_memory_bytes, bob.peak_memory_bytes) == (2 * GIB, 3 * GIB)
    assert bob.busy_gpu_seconds is None


def test_a_containers_own_users_do_not_name_the_hosts(lab, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda _: pytest.fail("not the host's name service"))
    write(lab.host_root / "etc/passwd", "+\n\n#x:x:7:7\nbad\x1b[2J:x:8:8\n")
    for uid in (7, 8):
        lab.use(100 + uid, uid, load=0.1)
    assert host_owners(lab.run(2)).keys() == {"7", "8"}
    assert "shown by number" in notes(lab)
    (lab.host_root / "etc/passwd").unlink()
    write(lab.host_root / "proc/1/root/etc/passwd", 'a "b" <c>:x:7:7::/:/bin/sh\n')
    assert host_owners(lab.run(31)).keys() == {'a "b" <c>', "8"}


def test_the_root_mount_tells_the_host_from_a_container(tmp_path):
    write(tmp_path / "1/mountinfo", Path("/proc/self/mountinfo").read_text())
    assert has_root_of_host(tmp_path)
    write(tmp_path / "1/mountinfo", "20 1 999:1 / / rw - ext4 /dev/vda1 rw\n")
    assert not has_root_of_host(tmp_path)


def test_a_name_service_that_hangs_costs_only_its_own_names(lab, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(pwd, "getpwuid", lambda _: answers.wait() and pwd.struct_passwd("c" * 7))
    accounts = lab.source_named("host")._accounts
    accounts.is_on_host, accounts._service_io = True, users.SerialIO(0.01)
    lab.use(101, 7000, load=0.1)
    lab.use(102, ALICE, load=0.1)
    scrape = lab.run(2)
    assert host_owners(scrape).keys() == {"7000", "alice"}
    assert scrape.value("gpuwarden_source_up", source="user_names") == 0
    answers.set()
    accounts._service_io = users.SerialIO(60)
    scrape = lab.run(int(names.RETRY_PAUSE) + 1)
    assert host_owners(scrape).keys() == {"c", "alice"}
    assert not scrape.find("gpuwarden_source_up", source="user_names")


def test_a_new_owner_waits_briefly_for_its_name(lab):
    lab.are_names_answered = False
    lab.use(101, ALICE, load=0.1)
    assert host_owners(lab.run(1)) == {}
    assert lab.source_named("host").is_starting(lab.agent.snapshot)
    assert host_owners(lab.run(3)) == {str(ALICE): 1}


def test_a_device_has_a_limit_and_newcomers_displace_nobody(lab):
    for number in range(limits.MAX_ON_DEVICE):
        lab.use(200 + number, 9000 + number, load=0.01)
    first = host_owners(lab.run(1))
    for number in range(5):
        lab.use(100 + number, 2000 + number, load=0.01)
    scrape = lab.run(1)
    assert host_owners(scrape) == first | {"true": 1}
    assert host_owners(scrape, "memory_bytes")["true"] == 5 * GIB
    assert "overflow" in notes(lab)
    assert [each.uid for each in lab.records() if "overflow" in each.owner] == [None]


def test_short_lived_containers_make_a_bounded_number_of_series(lab, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WITH_CONTAINERS", 4)
    monkeypatch.setattr(limits, "MAX_OWNERS", 6)
    seen = set()
    for number in range(10):
        lab.use(100 + number, 0, in_docker(number), load=0.1)
        seen |= host_owners(lab.run(1)).keys()
        lab.machine.load("0", 0)
    assert seen == {f"root/{container_id(number)[:12]}" for number in range(4)} | {"root/true"}
    lab.use(200, ALICE, load=0.1)
    lab.use(201, BOB, load=0.1)
    lab.use(202, 0, in_docker(50), load=0.1)
    assert host_owners(lab.run(1)).keys() == {"alice", "true", "root/true"}
    lab.pause(limits.WINDOW)
    assert host_owners(lab.run(1)).keys() == {"alice", "bob", f"root/{container_id(50)[:12]}"}


def test_a_users_record(lab):
    lab.run(2)
    began = lab.wall()
    lab.use(101, ALICE, load=0.5, gib=6)
    lab.run(20)
    lab.machine.load("0", 0)
    lab.run(10)
    (record,) = lab.records()
    assert (record.owner, record.uid) == ({"source": "host", "user": "alice"}, ALICE)
    assert (record.is_running, record.was_shared) == (False, False)
    assert (record.start, record.end) == pytest.approx((began, began + 20), abs=1)
    assert record.busy_gpu_seconds == pytest.approx(10, abs=0.5)
    assert record.energy_joules == pytest.approx(20 * 385, rel=0.05)
    assert record.peak_memory_bytes == pytest.approx(6 * GIB, rel=0.01)


def test_users_who_share_divide_the_time(lab):
    lab.use(101, ALICE, load=0.7, gib=6)
    lab.use(102, BOB, load=0.1, gib=2)
    lab.run(21)
    alice, bob = lab.records()
    seconds = alice.end - alice.start
    parts = [each.gpu_seconds / seconds for each in (alice, bob)]
    assert parts == pytest.approx([0.8, 0.2], abs=0.01)
    assert [alice.busy_gpu_seconds, bob.busy_gpu_seconds] == pytest.approx([14, 2], rel=0.06)
    assert (alice.peak_memory_bytes, bob.peak_memory_bytes) == (6 * GIB, 2 * GIB)
    assert alice.energy_is_estimate


def test_a_record_outlasts_a_restart_only_with_its_process(lab):
    lab.use(101, ALICE, load=0.5, started=10)
    lab.use(102, BOB, load=0.5, started=10, device="1")
    lab.run(12)
    lab.settle(at_once=True)
    lab.pause(100)
    lab.use(102, BOB, load=0.5, started=lab.uptime() - 1, device="1")
    lab.start(slurm="off", interval="1s")
    lab.run(10)
    found = sorted((e.owner["user"], e.end - e.start > 100, e.is_running) for e in lab.records())
    assert found == [("alice", True, True), ("bob", False, False), ("bob", False, True)]
