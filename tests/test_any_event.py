"""The event set of all GPUs, which tells whose own set is worth a call."""

import threading
from collections import deque

import pynvml
import pytest

from gpuwarden.driver.worker.any_event import AnyEvent
from gpuwarden.driver.worker.collector import ListeningGpuTask
from rigs.agent import TIMEOUT

WAIT = "nvmlEventSetWait_v2"


class Listeners:
    """Plays the collector, which fetches events once a second."""

    def __init__(self, node):
        self.node, self.any_event = node, AnyEvent(node.clock)
        self.tasks = [ListeningGpuTask(reader, deque()) for reader in node.readers]
        for reader in node.readers:
            reader.xids.any_event = self.any_event
            reader.read()

    def second(self):
        """Return the number of fetches, and each GPU's XIDs with their counts."""
        self.node.now += 1
        self.node.tap.calls.clear()
        self.any_event.fetch()
        for task in self.tasks:
            task.begin_listening()()
        indexes = {each.gpu.uuid: each.gpu.index for each in self.node.readers}
        found = [(indexes[e.gpu_uuid], e.code, e.count) for e in self.node.events.take().xids]
        return self.node.tap.calls.count(WAIT), found

    def is_common(self, events):
        return events is self.any_event._events


@pytest.fixture
def rig(node):
    node.machine.create("h100*3")
    node.start()
    (listeners := Listeners(node)).second()
    return listeners


def test_quiet_gpus_cost_one_call_and_now_and_then_one_each(rig):
    assert [rig.second()[0] for _ in range(45)] == [1] * 43 + [4, 1]


def test_each_xid_comes_at_the_next_fetch_and_counts_once(rig, node):
    for count in (1, 1, 1000):
        node.machine.fault("1", f"xid=31*{count}")
        assert rig.second()[1] == [(1, 31, count)]
    assert rig.second() == (1, [])


def test_an_xid_between_the_two_fetches_counts_once(rig, node):
    node.machine.fault("1", "xid=31")
    node.readers[1].xids.fetch()
    assert [rig.second()[1], rig.second()[1]] == [[(1, 31, 1)], []]


def test_no_xid_is_lost_where_only_the_first_set_gets_it(rig, node):
    timeout = pynvml.NVML_ERROR_TIMEOUT
    node.tap.hooks[WAIT] = lambda real, *args: real(*args) if rig.is_common(args[0]) else timeout
    for _ in range(2):
        node.machine.fault("2", "xid=48")
        assert rig.second()[1] == [(2, 48, 1)]


def test_no_xid_is_lost_while_a_lost_gpu_spoils_the_common_set(rig, node):
    lost = pynvml.NVML_ERROR_GPU_IS_LOST
    node.tap.hooks[WAIT] = lambda real, *args: lost if rig.is_common(args[0]) else real(*args)
    node.machine.fault("0", "fallen-off")
    node.machine.fault("1", "xid=74")
    assert rig.second()[1] == [(0, 79, 1), (1, 74, 1)]
    del node.tap.hooks[WAIT]
    node.machine.fault("0", "none")
    assert [rig.second()[1], rig.second()[1]] == [[], []]


def test_no_xid_waits_for_a_fetch_that_is_stuck(rig, node):
    inside, release = threading.Event(), threading.Event()
    node.tap.bend(WAIT, lambda e, *_: rig.is_common(e) and (inside.set(), release.wait(TIMEOUT)))
    (stuck := threading.Thread(target=rig.any_event.fetch)).start()
    assert inside.wait(TIMEOUT)
    node.machine.fault("1", "xid=62")
    found = rig.second()[1]
    release.set()
    stuck.join()
    assert (found, rig.second()[1], rig.second()) == ([(1, 62, 1)], [], (1, []))


@pytest.mark.parametrize(
    ("code", "calls"), [(pynvml.NVML_ERROR_NOT_SUPPORTED, 2), (pynvml.NVML_ERROR_UNKNOWN, 4)]
)
def test_a_gpu_that_cannot_join_is_asked_by_itself(node, code, calls):
    node.machine.create("h100*3")
    node.start()
    rig = Listeners(node)
    node.tap.fail_once("nvmlDeviceRegisterEvents", code, after=1)
    rig.second()
    assert rig.second() == (calls, [])
    node.machine.fault("0", "xid=62")
    assert rig.second()[1] == [(0, 62, 1)]


def test_a_gpu_with_a_new_handle_is_asked_by_itself(rig, node):
    for fault in ("lost", "none"):
        node.machine.fault("0", fault)
        node.readers[0].read()
        rig.second()
    assert rig.second() == (2, [])
    node.machine.fault("0", "xid=62")
    assert [rig.second()[1], rig.second()[1]] == [[(0, 62, 1)], []]
