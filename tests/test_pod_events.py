"""The events on the pods that an XID or an issue hits, at the API server's socket."""

import asyncio
import contextlib
import time
from unittest import mock

import pytest

from gpuwarden.integrations.kubernetes import node_reports, pod_events
from gpuwarden.model.health import Action, XidEvent
from rigs.agent import until
from rigs.api import FakeApi, refusal
from rigs.scheduled import plugin, uid_of
from rigs.settings import context_of, kubernetes_of

EVENTS, PODS = "/api/v1/namespaces/ns/events", "/api/v1/namespaces/ns/pods"


class Rig:
    """A node with the pods a and b on its two GPUs."""

    def __init__(self, node, api):
        self.node, self.api = node, api

    def add(self, name, device, age=100, uid=None):
        start = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - age))
        self.api.bodies[f"{PODS}/{name}"] = {
            "metadata": {"uid": uid or uid_of(name)},
            "spec": {"nodeName": "node"},
            "status": {"startTime": start},
        }
        self.node.give(name, plugin(device["uuid"]))

    def fault(self, device, fault):
        self.node.machine.fault(device, fault)
        self.node.cycle()

    def xid(self, code, at=None, action=Action.RESTART_APP):
        uuid = self.node.gpu(0)["uuid"]
        self.events.report_xid(XidEvent("", code, 1, "", action, uuid, None, at or time.time()))

    @contextlib.asynccontextmanager
    async def running(self):
        node = self.node
        self.api.kubeconfig.touch()
        node.start(kubeconfig=self.api.kubeconfig)
        self.events = pod_events.PodEvents(
            kubernetes_of(node.settings), context_of(node.agent.tasks)
        )
        node.agent.outputs.all.append(self.events)
        node.cycle(2)
        async with self.api.running(self.events.run):
            yield

    async def written(self):
        await asyncio.wait_for(self.events.flush(), 20)
        return [event for _, _, event in self.api.writes]

    async def hit(self):
        return [(e["involvedObject"]["name"], e["count"]) for e in await self.written()]

    def play(self, scenario):
        async def run():
            async with self.running():
                return await scenario()

        return asyncio.run(run())


@pytest.fixture
def rig(scheduled, tmp_path, monkeypatch):
    monkeypatch.setattr(node_reports, "PAUSE", 0.001)
    rig = Rig(scheduled, FakeApi(tmp_path, monkeypatch))
    rig.api.bodies[EVENTS] = {}
    scheduled.machine.create("h100*3")
    rig.add("a", scheduled.gpu(0))
    rig.add("b", scheduled.gpu(1))
    return rig


def test_an_xid_and_an_issue_are_told_to_their_own_pods(rig):
    async def scenario():
        rig.fault("0", "xid=31*3")
        rig.fault("1", "remap-failed")
        rig.node.cycle(12)
        return await rig.written()

    issue, xid = rig.play(scenario)
    about = {"apiVersion": "v1", "kind": "Pod", "namespace": "ns", "name": "a", "uid": uid_of("a")}
    assert (xid["involvedObject"], xid["metadata"]["namespace"]) == (about, "ns")
    assert (xid["type"], xid["reason"], xid["count"]) == ("Warning", "XIDError", 3)
    assert xid["message"].startswith("XID 31: an illegal address, most likely the program's")
    assert (issue["involvedObject"]["name"], issue["reason"]) == ("b", "GPUIssue")
    assert issue["message"].startswith("GPU 1 on node had the health issue row_remap_failed")


def test_an_xid_blames_one_program_only_if_no_other_pod_shares_the_gpu(rig):
    async def scenario():
        rig.fault("all", "xid=31")
        return await rig.written()

    first, second = (rig.node.gpu(index)["uuid"] for index in (0, 1))
    rig.node.give("a", one=plugin(f"{first}::0"), two=plugin(f"{first}::1"))
    rig.add("b", {"uuid": f"{second}::0"})
    rig.add("c", {"uuid": f"{second}::1"})
    events = rig.play(scenario)
    is_shared = {e["involvedObject"]["name"]: "shared the GPU" in e["message"] for e in events}
    assert is_shared == {"a": False, "b": True, "c": True}


def test_an_xid_that_is_also_an_issue_is_told_once(rig):
    async def scenario():
        rig.fault("1", "xid=62")
        rig.node.cycle(2)
        return await rig.hit()

    assert rig.play(scenario) == [("b", 1)]


def test_only_an_xid_of_the_whole_gpu_reaches_other_slices(rig):
    for name, start in (("c", 0), ("d", 1)):
        rig.node.add_slice(2, "1g.10gb", start)
        rig.add(name, rig.node.gpu(2)["slices"][start])

    async def scenario():
        rig.fault("2:1", "xid=31")
        rig.fault("2", "xid=13")
        assert await rig.hit() == [("d", 1)]
        rig.fault("2", "xid=62")
        return await rig.hit()

    assert rig.play(scenario) == [("d", 1), ("c", 1), ("d", 1)]


@pytest.mark.parametrize("name", ["a", "next"])
@pytest.mark.parametrize("may_read_pods", [True, False])
def test_a_pod_that_came_later_gets_no_event(rig, name, may_read_pods):
    async def forbid(_):
        return None if may_read_pods else refusal(403)

    async def scenario():
        rig.fault("0", "xid=54")
        del rig.node.pods["a"], rig.api.bodies[f"{PODS}/a"]
        rig.node.cycle()
        rig.add(name, rig.node.gpu(0), age=0, uid="later")
        rig.node.cycle(3)
        return await rig.hit()

    rig.api.handlers = dict.fromkeys((f"{PODS}/a", f"{PODS}/next"), forbid)
    assert rig.play(scenario) == []


def test_a_late_xid_goes_to_the_pod_that_has_left_and_not_to_its_namesake(rig):
    rig.node.watch("a")

    async def scenario():
        at = time.time()
        rig.add("a", rig.node.gpu(0), age=0, uid="later")
        rig.node.watch("a", uid="later")
        rig.node.cycle(2)
        rig.xid(31, at)
        return await rig.written()

    assert [each["involvedObject"]["uid"] for each in rig.play(scenario)] == [uid_of("a")]


def test_an_xid_from_before_the_agent_saw_the_pod_needs_its_start_time(rig):
    async def scenario():
        rig.xid(31, time.time() - 20)
        rig.xid(13, time.time() - 40)
        return await rig.written()

    rig.add("a", rig.node.gpu(0), age=30)
    assert [each["message"][:6] for each in rig.play(scenario)] == ["XID 31"]


def test_repeats_are_added_up_and_a_storm_is_cut_short(rig, monkeypatch):
    async def scenario():
        rig.xid(31)
        await rig.written()
        for code in [31] * 50 + [*range(200, 900)]:
            rig.xid(code)
        rig.xid(48, action=Action.RESET)
        written = await rig.written()
        assert (len(written), written[1]["message"][:6]) == (11, "XID 48")
        later = time.monotonic() + pod_events.REPEAT_PERIOD
        monkeypatch.setattr(pod_events, "time", mock.Mock(time=time.time, monotonic=lambda: later))
        rig.events._has_work.set()
        return await rig.hit()

    assert rig.play(scenario)[11:] == [("a", 50)]


def test_without_the_right_to_read_pods_the_event_has_no_uid(rig):
    async def forbid(_):
        return refusal(403)

    async def scenario():
        rig.xid(31)
        return await rig.written()

    rig.api.handlers[f"{PODS}/a"] = forbid
    (event,) = rig.play(scenario)
    assert (event["involvedObject"]["name"], event["involvedObject"].get("uid")) == ("a", None)


def test_a_refused_event_is_dropped_and_an_outage_is_waited_out(rig):
    answers = [403, 422, 503]

    async def answer(_):
        return refusal(answers.pop(0)) if answers else None

    async def scenario():
        rig.xid(31)
        await until(rig.events.statuses)
        (status,) = rig.events.statuses()
        assert status.declined
        assert "grant create on events in all namespaces" in status.problem
        rig.xid(13)
        rig.xid(43)
        return await rig.written()

    rig.api.handlers[EVENTS] = answer
    assert [each["message"][:6] for each in rig.play(scenario)] == ["XID 43"]
