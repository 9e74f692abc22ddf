"""Pods' own times, from their objects to the runs that the counting of usage is given."""

import math
import time

import pytest

from gpuwarden.integrations.kubernetes import pod_runs
from gpuwarden.integrations.kubernetes.pod_times import resources_of, times_of
from gpuwarden.integrations.kubernetes.pods import reduce_pod
from gpuwarden.integrations.kubernetes.state import PodTimes
from rigs.scheduled import owners, plugin
from rigs.usage_records import START, record

GPU = "nvidia.com/gpu"


def moment(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(START + seconds))


def ran(start, end=None, restarts=0):
    times = {"startedAt": moment(start)} | ({"finishedAt": moment(end)} if end else {})
    return {"state": {"terminated" if end else "running": times}, "restartCount": restarts}


WAITING = {"state": {"waiting": {}}}
UNKNOWN = {"state": {"terminated": {"startedAt": None, "finishedAt": None}}}


def asking(count, resource=GPU, **more):
    return {"resources": {"limits": {resource: str(count), "cpu": "1"}}, **more}


def pod(phase, *containers, init=(), deleted=False, name="a", resource=GPU):
    """A pod that was admitted at START."""
    statuses = {"containerStatuses": containers, "initContainerStatuses": init}
    return {
        "metadata": {"namespace": "ns", "name": name, "uid": name, "deletionTimestamp": deleted},
        "spec": {"containers": [asking(1, resource) for _ in containers]},
        "status": {"phase": phase, "startTime": moment(0), **statuses},
    }


@pytest.mark.parametrize(
    ("body", "start", "end"),
    [
        (pod("Pending", WAITING), None, None),
        (pod("Pending", WAITING, init=[ran(2, 9)]), 2, None),
        (pod("Running", ran(3, 8), ran(4)), 3, None),
        (pod("Succeeded", ran(10, 20), ran(11, 15), init=[ran(2, 9)]), 2, 20),
        (pod("Failed", WAITING, init=[ran(2, 9)]), 2, 9),
        (pod("Succeeded", ran(600, 700)), 30, 700),
        (pod("Running", ran(3, 8)), 3, None),
        (pod("Running", ran(3, 8), deleted=True), 3, 8),
        (pod("Succeeded", ran(20, 25, restarts=2)), 0, 25),
        (pod("Failed", ran(20, 25, restarts=2), deleted=True), 0, None),
        (pod("Failed", ran(3, 8), UNKNOWN), 3, None),
        (pod("Failed", ran(3, 8), ran(3)), 3, None),
        (pod("Failed", ran(-START, 4)), None, 4),
    ],
)
def test_a_pod_lasts_from_its_first_container_to_its_last(body, start, end):
    assert times_of(body) == PodTimes(*(e if e is None else START + e for e in (0, start, end)))


def test_the_devices_of_an_init_container_are_not_counted_again():
    init = [asking(2), asking(1, restartPolicy="Always")]
    spec = {"initContainers": init, "containers": [asking(2), asking(1), asking(0, "a/b"), {}]}
    assert resources_of({"spec": spec}) == ((GPU, 4),)


class Rig:
    def __init__(self, node):
        self.node, self.offers = node, {}
        node.machine.create("h100*3")
        node.add_slice(2, "3g.40gb", 0)
        node.start()
        node.cycle()
        self._zero = node.now
        self.restart()

    def restart(self, since=None, running=()):
        def wall():
            return START + self.node.now - self._zero

        self.runs = pod_runs.PodRuns(since, running, self.node.clock, wall)
        self.node.api = {}

    def watch(self, *bodies):
        for body in bodies:
            for each in body["status"]["containerStatuses"]:
                each["name"] = "main"
        pods = [reduce_pod(each, ()) for each in bodies]
        self.runs.take(pods)
        self.node.api = {"pods": (*pods, *self.runs.just_deleted()), "pods_true_until": math.inf}

    def listed(self, after=0):
        self.node.now += after
        self.node.poll()
        state, inventory = self.node.kubernetes_state(), self.node.seen.inventory
        return {run.id: run for run in self.runs.runs(state, inventory, self.offers)}


@pytest.fixture
def rig(scheduled):
    return Rig(scheduled)


def test_a_run_stays_open_until_its_end_is_known(rig):
    rig.node.give("a", plugin(rig.node.gpu(0)["uuid"]))
    other = pod("Running", ran(1), name="no-gpu")
    rig.watch(pod("Pending", WAITING), other)
    assert {name: run.start for name, run in rig.listed().items()} == {"a": None}
    assert rig.listed(after=31)["a"].start == START + 30

    del rig.node.pods["a"]
    rig.watch(pod("Running", ran(40)), other)
    assert rig.listed()["a"].end is None
    rig.watch(pod("Succeeded", ran(40, 50)), other)
    rig.watch(other)
    assert rig.listed(after=100)["a"].end == START + 50
    assert rig.listed(after=100) == {}


def test_a_run_whose_end_cannot_come_is_left_out(rig):
    rig.node.give("a", plugin(rig.node.gpu(0)["uuid"]))
    for gone in ([], [pod("Failed", UNKNOWN)]):
        rig.watch(pod("Running", ran(1)))
        assert list(rig.listed()) == ["a"]
        rig.watch(*gone)
        assert rig.listed() == {}
    rig.watch(pod("Running", ran(1)))
    rig.node.api["pods_true_until"] = rig.node.now
    assert (list(rig.listed(after=59)), rig.listed(after=2)) == (["a"], {})


def test_a_finished_pod_does_not_come_back_when_it_is_deleted(rig):
    rig.node.give("a", plugin(rig.node.gpu(0)["uuid"]))
    rig.watch(pod("Succeeded", ran(1, 2)))
    rig.watch()
    assert owners(rig.node.cycle(2)) == []
    assert rig.runs.just_deleted() == []


def test_after_a_restart_the_api_server_says_what_happened_meanwhile(rig):
    owner = {"source": "kubelet", "namespace": "ns", "pod": "a"}
    rig.restart(START + 100, [record(1, owner=owner, run_id="a", is_running=True)])
    assert [(run.id, run.end) for run in rig.listed().values()] == [("a", None)]

    first, second, sliced = (rig.node.gpu(index) for index in range(3))
    rig.offers = {
        GPU: [first["uuid"], second["uuid"]],
        "nvidia.com/mig-3g.40gb": [sliced["slices"][0]["uuid"]],
        "nvidia.com/gpu.shared": [f"{first['uuid']}::0", f"{first['uuid']}::1"],
        "example.com/nic": ["eth0"],
    }
    rig.watch(
        pod("Succeeded", ran(1, 99)),
        pod("Succeeded", ran(1, 99), name="counted"),
        *(pod("Succeeded", ran(1, 110), name=each, resource=each) for each in rig.offers),
        pod("Succeeded", ran(1, 110), ran(1, 110), name="two"),
    )
    runs = rig.listed()
    assert runs.pop("a").end == START + 99
    assert {name: [size for _, size in run.devices] for name, run in runs.items()} == {
        GPU: [1],
        "two": [1, 1],
        "nvidia.com/mig-3g.40gb": [pytest.approx(3 / 7, abs=1e-4)],
        "nvidia.com/gpu.shared": [None],
        "example.com/nic": [],
    }
    ((gpu, _),) = runs[GPU].devices
    assert (gpu.index, gpu.model) == (None, "NVIDIA H100 80GB HBM3")
