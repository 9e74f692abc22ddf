"""Automatic resets as GpuRepair objects."""

import json

import pytest

from gpuwarden.integrations.kubernetes.repair_requests import service
from gpuwarden.model.control import ResetRequest
from rigs.agent import wait_for
from rigs.api import PAUSE, refusal
from rigs.requests import requests_for

MODES = pytest.mark.parametrize("mode", [(), ("--quarantine",)])


@pytest.fixture
def requests(fast_node, kubelet_pods, monkeypatch):
    monkeypatch.setattr("gpuwarden.repair.automatic.MIN_AGE", 0.1)
    with requests_for(fast_node, kubelet_pods, monkeypatch) as requests:
        yield requests


def faulty(requests, *options, **variables):
    agent = requests.node.serve("--auto-reset", *options, **variables)
    agent.until(lambda scrape: scrape.value("gpuwarden_node_healthy") is not None)
    requests.node.machine.fault("0", "xid=48")
    return agent


def soon(requests, condition):
    return wait_for(lambda: requests.node.clock.advance(1) or condition())


@MODES
def test_an_automatic_reset_is_one_object_from_its_wait_to_its_result(requests, mode):
    requests.occupy()
    faulty(requests, *mode)
    name = requests.automatic()
    status = requests.until(name, "Waiting", text="PID 4000002")
    assert status["progress"][0].endswith("has xid_48.")
    spec = {"nodeName": "node", "action": "Reset", "gpus": ["0"], "automatic": True}
    assert requests.server.objects[name]["spec"] == spec
    requests.occupy(0)
    soon(requests, lambda: requests.resets)
    assert requests.until(name)["phase"] == "Succeeded"
    assert ([*requests.server.objects], requests.resets) == ([name], 1)


@MODES
def test_deleting_it_cancels_it_until_the_verdict_ends(requests, mode):
    requests.occupy()
    agent = faulty(requests, *mode)
    requests.until(name := requests.automatic(), "Waiting", text="PID 4000002")
    requests.delete(name)
    wait_for(lambda: "was deleted, which cancels it" in agent.log)
    agent.until(lambda scrape: not scrape.find("gpuwarden_repair_step"))
    requests.occupy(0)
    requests.node.clock.advance(3600)
    assert requests.answer("dry", gpus=["0"], dryRun=True)[0] == "Succeeded"
    assert ([*requests.server.objects], requests.resets) == (["dry"], 0)


def test_the_pause_holds_up_only_automation(requests):
    requests.api.bodies[PAUSE] = {"data": {"reason": "an upgrade"}}
    faulty(requests, "--quarantine")
    requests.until(name := requests.automatic(), "Waiting", text="an upgrade")
    assert requests.answer("manual", gpus=["0"])[0] == "Succeeded"
    status = requests.until(name)
    assert (status["phase"], "no longer needs" in status["message"]) == ("Cancelled", True)
    assert requests.resets == 1


def test_it_says_which_graver_fault_has_ended_it(fast_node, requests):
    requests.occupy()
    faulty(requests, "--quarantine")
    requests.until(name := requests.automatic(), "Waiting")
    fast_node.machine.fault("0", "xid=64")
    assert requests.until(name)["message"] == "GPU 0 is not reset: a reset does not cure xid_64"


def test_a_failed_attempt_stays_and_the_next_is_another_object(fast_node, requests):
    faulty(requests, "--auto-reset-limit", 2, **fast_node.smi("echo broken; exit 1"))
    requests.automatic(2)
    first, second = requests.server.objects
    assert requests.until(first)["phase"] == "Failed"
    assert "its next try" in requests.until(second, "Waiting")["waitingFor"]


def test_an_operators_reset_of_a_gpu_at_its_limit_begins_no_automatic_one(fast_node, requests):
    agent = faulty(requests, "--auto-reset-limit", 1, **fast_node.smi("exit 1"))
    requests.until(first := requests.automatic())
    agent.until(lambda scrape: scrape.find("gpuwarden_auto_reset_given_up"))
    requests.occupy()
    manual = fast_node.ask(ResetRequest(("0",)))
    agent.until(lambda scrape: not scrape.find("gpuwarden_auto_reset_given_up"))
    manual.cancel()
    manual.reply()
    agent.stop()
    stored = fast_node.folder / "state/requests.simulated.json"
    (record,) = json.loads(stored.read_text())["repairs"]
    assert first.endswith(record["name"])


def test_it_needs_no_api_server_and_is_shown_afterwards(requests, monkeypatch):
    monkeypatch.setattr(service, "_LONGEST_RETRY", 0.1)
    requests.server.intercept = lambda r, answer: refusal(500) if r.method == "POST" else answer()
    agent = faulty(requests)
    agent.until(lambda scrape: scrape.value("gpuwarden_resets_total", result="success"))
    assert requests.answer("clear", "ClearHealth", gpus=["node"])[0] == "Succeeded"
    agent.until(lambda scrape: scrape.value("gpuwarden_source_up", source="repair_requests") == 0)
    agent.stop()

    def lose_reply(request, answer):
        response = answer()
        return refusal(504) if request.method == "POST" and response.status == 200 else response

    requests.server.intercept = lose_reply
    requests.node.serve()
    assert requests.until(requests.automatic())["phase"] == "Succeeded"
    assert (len(requests.server.objects), requests.resets) == (2, 1)
