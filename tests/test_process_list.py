"""The list of processes: what the agent tells whom, and what a command adds from /proc."""

import asyncio
import json
import os
import pwd
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from gpuwarden.agent.process_list import Peer, list_processes, peer_of
from gpuwarden.cli.status_processes import CommandLines, place_of
from gpuwarden.host.process_details import identity_of
from gpuwarden.model.processes import ProcessList, ProcessStatus
from rigs import lab
from rigs.agent import wait_for
from rigs.scheduled import plugin, uid_of
from rigs.slurm import record, write

ROOT, ALICE, BOB = (Peer(0, uid, frozenset({uid, 100})) for uid in (0, 61001, 61002))
# No host has such PIDs.
FIRST, SECOND = 5_000_001, 5_000_002


def describe(node, pid, uid, start_ticks=1):
    folder = node.host_root / f"proc/{pid}"
    write(folder / "stat", f"{pid} (a) b) S {'0 ' * 18}{start_ticks} 0\n")
    write(folder / "status", f"Name:\ta\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")
    write(folder / "cmdline", f"train\0--id\0{pid}\0")


def listed(node, peer=ROOT):
    node.agent.supervisor.list_processes()
    return asyncio.run(list_processes(node.agent, peer))


@pytest.fixture
def shared(scheduled):
    """Alice's pod has GPU 0, and Bob works on a slice of GPU 1."""
    scheduled.machine.create("h100*2")
    scheduled.slice_id = scheduled.add_slice(1, "2g.20gb", 2)
    scheduled.give("train", plugin(scheduled.gpu(0)["uuid"]))
    scheduled.watch("train")
    scheduled.process(1)
    scheduled.process(FIRST, "train", "c" * 64)
    scheduled.process(SECOND)
    describe(scheduled, FIRST, ALICE.uid)
    describe(scheduled, SECOND, BOB.uid)
    scheduled.machine.load("0", 0.5, pid=FIRST, memory=2**31)
    scheduled.machine.load("1:2", 0.5, pid=SECOND, memory=2**30)
    scheduled.start()
    scheduled.cycle(3)
    return scheduled


def test_each_process_has_its_device_user_owner_and_use(shared):
    found = CommandLines().add_to(listed(shared))
    first, second = found.processes
    assert (first.pid, first.gpu, first.instance_id, first.uid) == (FIRST, 0, None, ALICE.uid)
    assert (first.owner, first.container) == ("pod ns/train", "c" * 12)
    assert (first.memory_bytes, first.utilization_ratio) == (2**31, 0.5)
    assert first.command == f"train --id {FIRST}"
    assert (second.gpu, second.instance_id, second.owner) == (1, shared.slice_id, None)
    assert (second.memory_bytes, second.utilization_ratio, found.notes) == (2**30, None, ())


def test_a_process_is_not_given_the_name_of_the_pod_that_holds_its_gpu(shared):
    write(shared.host_root / f"proc/{FIRST}/cgroup", f"0::/kubepods/pod{uid_of('other')}\n")
    shared.cycle()
    assert listed(shared).processes[0].owner == f"pod with UID {uid_of('other')}"


def test_a_process_of_the_host_has_the_hosts_names(tmp_path, monkeypatch):
    node = lab.LabNode(tmp_path, monkeypatch)
    try:
        node.use(FIRST, lab.ALICE, load=0.1)
        node.use(SECOND, lab.BOB, lab.in_docker(7), load=0.1)
        node.start()
        node.cycle(3)
        found = [(each.user, place_of(each)) for each in listed(node).processes]
    finally:
        node.stop()
    assert found == [("alice", "-"), ("bob", "container 000000000007")]


def test_a_job_is_named_as_on_its_gpu(hpc):
    hpc.slurm.start(7, record(7, "gpu:1(IDX:2)"))
    hpc.use(7, 3, 0.5, pid=FIRST)
    hpc.start()
    hpc.cycle(3)
    (process,) = listed(hpc).processes
    assert process.owner == hpc.agent.status().gpus[3].owners[0].title
    assert process.owner.startswith("job 7 of ")


@pytest.mark.parametrize(
    ("options", "peer", "pids"),
    [
        ("rw", ALICE, [FIRST, SECOND]),
        ("rw,hidepid=invisible", ALICE, [FIRST]),
        ("rw,hidepid=1", BOB, [SECOND]),
        ("rw,gid=100,hidepid=2", BOB, [FIRST, SECOND]),
        ("rw,gid=100,hidepid=ptraceable", BOB, [SECOND]),
        ("rw,hidepid=2", ROOT, [FIRST, SECOND]),
        (None, ALICE, [FIRST]),
        # Its namespace cannot be told, since it has ended.
        ("rw", ALICE._replace(pid=FIRST), [FIRST]),
    ],
)
def test_a_user_learns_only_what_proc_would_show(shared, options, peer, pids):
    if options:
        mounts = f"proc /proc proc rw 0 0\nproc /proc proc {options} 0 0\n"
        write(shared.host_root / "proc/1/mounts", mounts)
    found = listed(shared, peer)
    assert [each.pid for each in found.processes] == list(found.started) == pids
    assert bool(found.notes) == (len(pids) == 1)


def test_the_kernel_says_who_asks():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert peer_of(ours) == (os.getpid(), os.geteuid(), {os.getegid(), *os.getgroups()})


def test_a_reused_pid_gets_neither_the_new_user_nor_the_new_command(shared):
    before = listed(shared)
    now = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
    describe(shared, FIRST, BOB.uid, start_ticks=now)
    assert CommandLines().add_to(before).processes[0].command is None
    shared.now += 5
    after = CommandLines().add_to(listed(shared)).processes[0]
    assert (after.pid, after.uid, after.command) == (FIRST, None, None)


def test_the_same_pid_in_another_namespace_is_not_read():
    pid = os.getpid()
    started = identity_of(Path("/proc"), pid).started

    def command(start):
        found = ProcessList(processes=(ProcessStatus(pid=pid, gpu=0),), started={pid: start})
        return CommandLines().add_to(found).processes[0].command

    assert (bool(command(started)), command(started + 0.01)) == (True, None)


def test_a_process_that_is_stuck_costs_only_its_own_command(shared):
    (stuck := shared.host_root / f"proc/{FIRST}/cmdline").unlink()
    os.mkfifo(stuck)
    reader, found = CommandLines(), listed(shared)
    try:
        wait_for(lambda: reader.add_to(found).processes[1].command)
        assert reader.add_to(found).processes[0].command is None
    finally:
        stuck.write_text("")


def test_the_list_says_what_it_lacks(shared):
    shared.machine.fault("1", "lost")
    shared.cycle()
    found = listed(shared)
    assert (len(found.processes), found.notes) == (1, ("The processes of GPU 1 are unknown",))
    shared.now += 11
    assert listed(shared).processes is None


def test_status_prints_the_list_and_commands_go_nowhere_else(repair_node):
    secret = "--token=\x1b[2J'[red]\"s3cret"
    with subprocess.Popen([secret], executable=shutil.which("cat"), stdin=subprocess.PIPE) as cat:
        repair_node.machine.load("1:0", 0.25, pid=cat.pid, memory=2**30)
        agent = repair_node.serve()
        table = repair_node.run("status", "--processes").stdout
        with_commands = json.loads(repair_node.run("status", "--json", "-p").stdout)
        without = repair_node.run("status", "--json").stdout
        bundle = repair_node.folder / "bundle.json"
        repair_node.run("doctor", "--bundle", bundle)
        elsewhere = [without, agent.get("/")[2].decode(), agent.scrape().text, bundle.read_text()]
    user = pwd.getpwuid(os.getuid()).pw_name
    (line,) = (each for each in table.splitlines() if f" {cat.pid} " in each)
    assert line.split()[1:5] == [str(cat.pid), user, "1.0", "GiB"]
    assert line.endswith(r"--token=\x1b[2J'[red]" + '"s3cret')
    by_pid = {each["pid"]: each for each in with_commands["processes"]}
    assert (by_pid[cat.pid]["command"], by_pid[4_000_001]["command"]) == (secret, None)
    assert {each["pid"] for each in json.loads(without)["processes"]} == set(by_pid)
    assert [each for each in (*elsewhere, agent.log) if "s3cret" in each] == []
