"""The summary that the agent publishes on its node."""

import asyncio
import json

import msgspec
import pytest
from msgspec.structs import replace

from gpuwarden.integrations.kubernetes import node_reports, summary
from gpuwarden.model import node_summary
from gpuwarden.model.health import Action
from gpuwarden.model.status import IssueStatus, MissingGpuStatus
from rigs.agent import until, wait_for
from rigs.fleet import SUMMARY, summary_text
from rigs.settings import context_of, kubernetes_of


@pytest.fixture
def agents(fast_node, fleet, monkeypatch):
    monkeypatch.setattr(node_reports, "PAUSE", 0.01)
    fleet.add_node("node")
    fast_node.variables |= {"GPUWARDEN_KUBECONFIG": fleet.kubeconfig, "NODE_NAME": "node"}
    yield fast_node
    fast_node.stop()


def published(fleet):
    return json.loads(fleet.nodes["node"]["metadata"]["annotations"].get(SUMMARY, "{}"))


def test_a_node_goes_from_healthy_to_unhealthy_to_silent_to_not_enabled(agents, fleet):
    agent = agents.serve("--node-summary", "--fleet-namespace", "gpus")
    wait_for(lambda: published(fleet).get("gpus", {}).get("healthy") == 2, lambda: agent.log)
    assert (published(fleet)["namespace"], published(fleet)["takes_requests"]) == ("gpus", False)
    assert set(fleet.requests) == {("PATCH", "/api/v1/nodes/node/status")}
    assert fleet.status()["node"]["state"] == "healthy"

    agents.machine.fault("0", "xid=48")
    wait_for(lambda: published(fleet)["gpus"]["unhealthy"], lambda: agent.log)
    found = fleet.status()["node"]
    assert (found["state"], found["gpus"]["healthy"]) == ("unhealthy", 1)
    assert [(e["gpu"], e["action"], "xid_48" in e["reasons"]) for e in found["notes"]] == [
        ("0", "reset", True)
    ]

    agent.stop()
    assert [(e["state"], e["gpus"]) for e in fleet.status().values()] == [("silent", None)]

    agents.serve()
    wait_for(lambda: not list((agents.folder / "state").glob("summary-*")))
    assert fleet.status()["node"]["state"] == "not_enabled"


def test_a_missing_right_is_reported_both_for_writing_and_for_removing(agents, fleet):
    fleet.refuses = lambda method, path: 403
    agent = agents.serve("--node-summary")
    wait_for(lambda: "grant patch on nodes/status" in agent.log, lambda: agent.log)
    agent.stop()
    agent = agents.serve()
    wait_for(lambda: f"kubectl annotate node node {SUMMARY}-" in agent.log, lambda: agent.log)


def test_a_steady_node_gets_heartbeats_and_a_flapping_one_is_paced(two, fleet, monkeypatch):
    monkeypatch.setattr(node_reports, "PAUSE", 0)
    fleet.add_node("node")
    two.start(kubeconfig=fleet.kubeconfig)
    two.cycle()
    status = two.agent.status()
    context = context_of()._replace(clock=two.clock, status=lambda: status)
    writer = summary.SummaryWriter(kubernetes_of(two.settings), context, None, takes_requests=True)
    is_idle, wait_for_work = asyncio.Event(), writer._wait_for_work
    writer._wait_for_work = lambda seconds: is_idle.set() or wait_for_work(seconds)

    async def writes_after(seconds):
        two.now += seconds
        before = len(fleet.writes)
        is_idle.clear()
        writer.publish(two.agent.snapshot, ())
        await is_idle.wait()
        return len(fleet.writes) - before

    async def scenario():
        nonlocal status
        task = asyncio.create_task(writer.run())
        await until(is_idle.is_set)
        assert [await writes_after(seconds) for seconds in (10, 95, 25, 95)] == [1, 0, 1, 0]
        flaps = []
        for number in range(summary.BURST + 3):
            status = replace(status, problem=f"problem {number}")
            flaps.append(await writes_after(0))
        assert (flaps[:5], flaps[-2:]) == ([1] * 5, [0, 0])
        assert await writes_after(summary.PERIOD) == 1
        assert published(fleet)["problem"] == status.problem
        task.cancel()

    asyncio.run(scenario())


def test_a_gpu_is_judged_by_its_slices_too(node):
    node.machine.create("h100*2")
    for gpu in (0, 1):
        node.add_slice(gpu, "1g.10gb", 0)
    node.start(devices="i")
    node.cycle(2)
    status, blank = node.agent.status(), node_summary.decode(summary_text())
    assert node_summary.summarise(status, blank).gpus.healthy == 2
    gpu = status.gpus[1]
    gpu = replace(gpu, healthy=True, slices=(replace(gpu.slices[0], healthy=False),))
    found = node_summary.summarise(replace(status, gpus=(status.gpus[0], gpu)), blank)
    assert (found.gpus.healthy, found.gpus.unhealthy, found.notes[0].gpu) == (1, 1, "1")


def test_the_summary_of_a_wrecked_node_is_short_and_still_counts_every_gpu(two):
    issues = [IssueStatus(f"{n}" + "é" * 99, Action.REPLACE, "", 0) for n in range(50)]
    missing = [MissingGpuStatus(f"0000:{n:02x}:00.0", None, None, False, issues) for n in range(99)]
    wrecked = {"missing_gpus": missing, "node_issues": issues, "problem": "\U0001f525" * 9999}
    status = replace(two.agent.status(), **wrecked)
    text = msgspec.json.encode(node_summary.summarise(status, node_summary.decode(summary_text())))
    found = node_summary.decode(text.decode())
    assert (len(text) <= 4096, found.gpus.total, found.gpus.unhealthy) == (True, 101, 99)
    assert 0 < len(found.notes) == 99 - found.notes_left_out
