"""Sharers' own use, and use without an allocation."""

import pynvml
import pytest

from gpuwarden.host import processes
from gpuwarden.host.processes import HostProcesses, parse_cgroup
from gpuwarden.model.owners import Origin
from gpuwarden.sim.nvml import FUNCTIONS
from rigs.scheduled import dra, plugin

UID = "0f3a1c2e-9b7d-4e61-8a55-1234567890ab"
SNAKE = UID.replace("-", "_")
ID, OTHER_ID = "ab" * 32, "cd" * 32
OWNER = "gpuwarden_owner_info"


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        (f"0::/kubepods/burstable/pod{UID}/{ID}", Origin(UID, ID)),
        (
            f"0::/kubepods.slice/kubepods-pod{SNAKE}.slice/cri-containerd-{ID}.scope",
            Origin(UID, ID),
        ),
        (
            f"0::/../../kubepods-besteffort-pod{SNAKE}.slice/crio-{ID}.scope/container",
            Origin(UID, ID),
        ),
        (f"9:rdma:/\n4:memory:/kubepods/pod{UID}/{ID}\n0::/\n", Origin(UID, ID)),
        (
            f"1:cpu:/system.slice/c.service/kubepods-pod{SNAKE}.slice:cri-containerd:{ID}",
            Origin(UID, ID),
        ),
        (f"0::/kubepods/pod{'e' * 32}/{ID}", Origin("e" * 32, ID)),
        (f"0::/kubepods/pod{UID}", Origin(UID)),
        (f"0::/kubepods/pod{UID}/{ID}/kubepods/pod{'e' * 32}/{OTHER_ID}", Origin(UID, ID)),
        (f"0::/system.slice/docker-{ID}.scope", Origin()),
        (f"0::/user.slice/tripod{UID}", Origin()),
    ],
)
def test_cgroups(text, origin):
    assert parse_cgroup(text) == origin


def test_a_containers_own_proc_is_not_asked_about_the_hosts_pids(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "_HOST_PID_NAMESPACE", 0)
    assert not HostProcesses(tmp_path.parents[-1], simulated=False).can_look_up
    mounted = HostProcesses(tmp_path, simulated=False)
    assert (mounted.can_look_up, mounted.sees_all) == (True, False)


def use(scrape, **labels):
    families = ("share_ratio", "memory_bytes", "utilization_ratio")
    return [scrape.value(f"gpuwarden_owner_{family}", **labels) for family in families]


def strangers(scrape):
    found = scrape.find(OWNER, source="process")
    return [(each.labels["gpu"], each.labels.get("pod")) for each in found]


@pytest.fixture
def shared(scheduled):
    """On GPU 0, "busy" has two replicas and two processes, and "idle" has one replica."""
    scheduled.machine.create("h100*2")
    scheduled.give("busy", plugin("nvidia1/vgpu0", "nvidia1/vgpu1"))
    scheduled.give("idle", plugin("nvidia1/vgpu2"))
    for pid, load in ((10, 0.25), (11, 0.5)):
        scheduled.process(pid, "busy")
        scheduled.machine.load("0", load, pid=pid, memory=1000)
    scheduled.start()
    return scheduled


@pytest.fixture
def watched(shared):
    shared.watch("busy")
    shared.watch("idle")
    return shared


def test_each_sharer_has_its_own_use(watched):
    scrape = watched.cycle()
    assert (use(scrape, pod="busy"), use(scrape, pod="idle")) == (
        [2 / 3, 2000, 0.75],
        [1 / 3, 0, 0],
    )
    del watched.pods["idle"]
    assert watched.cycle().names(pod="busy") == {OWNER}


def test_without_the_watch_there_are_only_shares_and_no_pod_is_accused(shared):
    shared.machine.load("1", 0.1, pid=10)
    scrape = shared.cycle()
    assert (use(scrape, pod="busy"), strangers(scrape)) == ([2 / 3, None, None], [])


def test_a_process_out_of_sight_makes_own_use_absent_instead_of_zero(watched):
    watched.machine.load("0", 0.1, pid=99)
    scrape = watched.cycle()
    assert (use(scrape, pod="idle"), strangers(scrape)) == ([1 / 3, None, None], [])


def test_an_empty_list_is_zero_only_with_sight_of_the_host(watched):
    watched.machine.load("0", 0)
    assert use(watched.cycle(), pod="idle") == [1 / 3, None, None]
    watched.process(1)
    watched.start()
    assert use(watched.cycle(), pod="idle") == [1 / 3, 0, 0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("nvmlDeviceGetGraphicsRunningProcesses_v3", [2 / 3, None, None]),
        ("nvmlDeviceGetProcessUtilization", [2 / 3, 2000, None]),
    ],
)
def test_a_failing_list_gives_nothing_for_that_cycle(watched, function, expected):
    watched.tap.fail_once(function, pynvml.NVML_ERROR_UNKNOWN)
    assert use(watched.cycle(), pod="busy") == expected
    assert use(watched.cycle(), pod="busy") == [2 / 3, 2000, 0.75]


def test_a_driver_too_old_for_the_lists_keeps_its_other_values(watched, monkeypatch):
    for version in (2, 3):
        monkeypatch.delitem(FUNCTIONS, f"nvmlDeviceGetComputeRunningProcesses_v{version}")
    scrape = watched.cycle()
    assert (scrape.up(0), use(scrape, pod="busy")) == (1, [2 / 3, None, None])


def test_a_long_list_of_processes_is_whole(watched):
    for pid in range(100, 140):
        watched.process(pid, "idle")
        watched.machine.load("0", 0.001, pid=pid, memory=1)
    assert use(watched.cycle(), pod="idle")[1] == 40


def test_mps_clients_have_memory_and_no_utilisation(watched):
    watched.process(12, "idle")
    watched.machine.load("0", 0.1, pid=12, memory=7, mps=True)
    assert use(watched.cycle(), pod="idle") == [1 / 3, 7, None]


@pytest.mark.parametrize(("model", "expected"), [("gb10", [9, 0.5]), ("h100", [9, None])])
def test_a_process_has_a_size_in_unified_memory_and_no_utilisation_on_a_slice(
    scheduled, model, expected
):
    scheduled.machine.create(model)
    device, name = "0", "nvidia0"
    if model == "h100":
        device, name = (
            "0:0",
            f"nvidia0/gi{scheduled.add_slice(0, '3g.40gb', 0, compute_instances=2)}",
        )
    for replica, pod in enumerate("ab"):
        scheduled.give(pod, plugin(f"{name}/vgpu{replica}"))
        scheduled.watch(pod)
    scheduled.process(10, "a")
    scheduled.machine.load(device, 0.5, pid=10, memory=9)
    scheduled.start()
    assert use(scheduled.cycle(), pod="a")[1:] == expected


@pytest.mark.parametrize(("containers", "memory"), [({ID: "x"}, [5, 0]), ({}, [None, None])])
def test_containers_of_one_pod_are_told_apart_or_left_out(watched, containers, memory):
    watched.give("idle", x=plugin("nvidia1/vgpu2"), y=plugin("nvidia1/vgpu3"))
    watched.watch("idle", containers=containers)
    watched.process(12, "idle", ID)
    watched.machine.load("0", 0.1, pid=12, memory=5)
    scrape = watched.cycle()
    assert [use(scrape, pod="idle", container=name)[1] for name in "xy"] == memory


def test_use_without_an_allocation_is_named_without_pids_and_leaves_the_gpu_free(watched):
    watched.give("nothing")
    watched.watch("nothing")
    for pid, pod in ((20, None), (21, None), (22, "nothing"), (23, "idle")):
        watched.process(pid, pod)
        watched.machine.load("1", 0.1, pid=pid, memory=pid, mps=pod == "idle")
    scrape = watched.cycle()
    assert strangers(scrape) == [("1", None), ("1", "idle"), ("1", "nothing")]
    assert use(scrape, source="process", pod=None) == [None, 41, None]
    assert scrape.one(OWNER, source="process", pod=None).labels.keys() == {
        *("gpu", "UUID", "node_name", "source")
    }
    assert scrape.value("gpuwarden_device_allocated", gpu=1) == 0


@pytest.mark.parametrize(
    "doubt",
    ["none", "init container", "terminating", "no DRA gate", "unresolved", "outage", "no API"],
)
def test_a_pod_is_accused_only_when_nothing_could_explain_it(watched, doubt):
    watched.give("p", dra("claim", "opaque") if doubt == "unresolved" else b"")
    watched.watch(
        "p",
        phase="Pending" if doubt == "init container" else "Running",
        terminating=doubt == "terminating",
        uses_dra=doubt == "no DRA gate",
    )
    watched.process(20, "p")
    watched.machine.load("1", 0.1, pid=20)
    watched.cycle()
    watched.kubelet_up = doubt != "outage"
    if doubt == "no API":
        watched.api["pods_true_until"] = watched.now
    assert strangers(watched.cycle()) == ([("1", "p")] if doubt == "none" else [])


def test_owners_without_an_allocation_are_bounded(watched):
    for pid in range(100, 130):
        watched.give(f"p{pid}")
        watched.watch(f"p{pid}")
        watched.process(pid, f"p{pid}")
        watched.machine.load("1", 0.01, pid=pid, memory=1)
    scrape = watched.cycle()
    assert len(strangers(scrape)) == 9
    assert use(scrape, overflow="true")[1] == 22


def test_a_sidecars_use_is_not_booked_on_the_container_that_holds_the_device(watched):
    watched.watch("idle", containers={ID: "sidecar"})
    watched.process(12, "idle", ID)
    watched.machine.load("0", 0.1, pid=12, memory=5)
    assert use(watched.cycle(), pod="idle") == [1 / 3, 0, 0]
