"""Node events and the node condition, at the API server's socket."""

import asyncio
import contextlib

import pytest

from gpuwarden.integrations.kubernetes import node_reports
from gpuwarden.model.health import Action, XidEvent
from gpuwarden.model.rate_limiter import RateLimiter
from gpuwarden.model.sample import Outage
from rigs.agent import until
from rigs.api import FakeApi, refusal
from rigs.settings import context_of, kubernetes_of

STATUS, EVENTS = "/api/v1/nodes/node/status", "/api/v1/namespaces/default/events"


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr(node_reports, "PAUSE", 0.01)
    api = FakeApi(tmp_path, monkeypatch)
    api.bodies = {STATUS: {"status": {}}, EVENTS: {}}
    return api


@contextlib.asynccontextmanager
async def writing(kind, node, api):
    api.kubeconfig.touch()
    node.machine.create("h100*2")
    node.start(kubeconfig=api.kubeconfig)
    writer = kind(kubernetes_of(node.settings), context_of(node.agent.tasks))
    async with api.running(writer.run):
        yield writer


def test_many_xids_are_rate_limited_and_fatal_ones_go_first():
    limiter = RateLimiter(burst=2, period=30)
    for code in [*range(200, 900), 200, 200]:
        limiter.put(XidEvent("GPU 0", code, 1, "", Action.NONE))
    limiter.put(XidEvent("GPU 0", 48, 1, "", Action.RESET))
    taken = [limiter.take(now) for now in (0, 0, 0, 29, 30, 30)]
    assert [each and (each.code, each.count) for each in taken] == [
        *((48, 1), (200, 3), None, None, (201, 1), None)
    ]


def test_an_event_waits_for_the_right_to_write_it(node, api):
    async def scenario():
        async with writing(node_reports.NodeEvents, node, api) as events:
            node.agent.health.xids.listeners.append(events.report_xid)
            node.cycle()
            api.forbidden = True
            node.machine.fault("1", "xid=31*3")
            node.cycle()
            await until(lambda: events.status and "grant create on events" in events.status.problem)
            api.forbidden = False
            await until(lambda: events.status.up)

    asyncio.run(scenario())
    ((_, _, event),) = api.writes
    assert event["involvedObject"] == {"kind": "Node", "name": "node", "uid": "node"}
    assert (event["type"], event["reason"], event["count"]) == ("Warning", "XIDError", 3)
    assert event["message"].startswith("GPU 1 (GPU-")


@pytest.mark.parametrize("code", [400, 403, 422, 500])
def test_an_event_that_is_always_rejected_holds_no_other_up(node, api, caplog, code):
    async def admit(request):
        if (await request.json())["reason"] == "Unwelcome":
            return refusal(code, "denied by policy")
        return None

    async def scenario():
        api.handlers[EVENTS] = admit
        async with writing(node_reports.NodeEvents, node, api) as events:
            events.report_repair("Unwelcome", "", is_warning=True)
            events.report_xid(XidEvent("GPU 0", 48, 1, "", Action.RESET))
            await until(lambda: api.writes)
            await asyncio.wait_for(events.flush(), 20)
            events.report_repair("Later", "", is_warning=False)
            await until(lambda: len(api.writes) == 2 and events.status.up)

    asyncio.run(scenario())
    assert [event["reason"] for _, _, event in api.writes] == ["XIDError", "Later"]
    assert "(Unwelcome) is dropped, because the API server rejects it: denied by" in caplog.text


def test_no_event_is_dropped_while_all_are_refused(node, api, monkeypatch):
    monkeypatch.setattr(node_reports, "_LONGEST_RETRY", 0.01)

    async def scenario():
        async with writing(node_reports.NodeEvents, node, api) as events:
            api.forbidden = True
            for reason in "ABC":
                events.report_repair(reason, "", is_warning=False)
            await until(lambda: len(api.queries) > 7)
            api.forbidden = False
            await asyncio.wait_for(events.flush(), 20)

    asyncio.run(scenario())
    assert sorted(event["reason"] for _, _, event in api.writes) == list("ABC")


def test_the_condition_follows_the_health_state_and_has_a_heartbeat(node, api, monkeypatch):
    def written():
        return [body["status"]["conditions"][0] for _, _, body in api.writes]

    async def scenario():
        async with writing(node_reports.NodeCondition, node, api) as condition:

            async def told(status):
                node.agent.observe()
                await until(lambda: written() and written()[-1]["status"] == status)

            node.agent.outputs.all.append(condition)
            node.cycle()
            await told("False")
            node.agent.take(Outage("gone"))
            await told("Unknown")
            monkeypatch.setattr(node_reports, "HEARTBEAT", 0.05)
            for code in (62, 48, 62):
                node.machine.fault("1", f"xid={code}")
            node.cycle()
            await told("True")
            api.bodies[STATUS] = {"status": {"conditions": written()[-1:]}}
            await until(lambda: "lastTransitionTime" not in written()[-1])

    asyncio.run(scenario())
    assert {kind for _, kind, _ in api.writes} == {"application/strategic-merge-patch+json"}
    assert [each["reason"] for each in written()[:3]] == ["Healthy", "NotRead", "Xid62"]
    assert all("lastTransitionTime" in each for each in written()[:3])
    (_, gpu) = node.agent.snapshot.devices
    assert [each.reason for each in gpu.issues] == ["xid_62", "xid_48"]
    assert written()[-1]["message"] == " ".join(each.message for each in gpu.issues)


@pytest.mark.parametrize(
    ("fault", "options", "status", "reason"),
    [
        ("init-failed", {}, "True", "Missing"),
        ("none", {"expect_gpus": 9}, "True", "TooFewGpus"),
        ("xid=54", {}, "False", "NeedsInspection"),
        ("init-failed", {"issue_actions": "missing=inspect"}, "False", "NeedsInspection"),
        ("vfio", {}, "False", "Healthy"),
    ],
)
def test_the_condition_covers_the_node_and_its_missing_gpus(
    node, api, fault, options, status, reason
):
    async def scenario():
        api.kubeconfig.touch()
        node.machine.create("h100*2")
        node.machine.fault("1", fault)
        node.start(kubeconfig=api.kubeconfig, host_root=None, **options)
        writer = node_reports.NodeCondition(
            kubernetes_of(node.settings), context_of(node.agent.tasks)
        )
        node.agent.outputs.all.append(writer)
        async with api.running(writer.run):
            node.cycle(2)
            await until(lambda: api.writes)

    asyncio.run(scenario())
    (written,) = api.writes[0][2]["status"]["conditions"]
    assert (written["status"], written["reason"]) == (status, reason)
