"""A GpuRepair runs once and its status is true, whatever happens to the agent."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from rigs.agent import TIMEOUT, Agent, wait_for
from rigs.requests import FINAL, requests_for
from rigs.slurm import write

DYING = (sys.executable, "-P", Path(__file__).parent / "rigs/dying.py")
# E2E_KILLS=all kills the agent after each effect of a reset, and not only after a few.
KILLS = range(1, 20) if os.environ.get("E2E_KILLS") == "all" else (4, 9)


@pytest.fixture
def requests(fast_node, kubelet_pods, monkeypatch):
    fast_node.variables["GPUWARDEN_HOST_ROOT"] = fast_node.folder / "host"
    boot(fast_node, "first")
    with requests_for(fast_node, kubelet_pods, monkeypatch) as requests:
        yield requests


def boot(node, name):
    write(node.folder / "host/proc/sys/kernel/random/boot_id", f"{name}\n")


@pytest.mark.parametrize("effects", KILLS)
def test_after_a_kill_the_status_agrees_with_the_gpu(fast_node, requests, effects):
    before = fast_node.setup()
    requests.create("reset", gpus=["0"])
    requests.create("next", "ClearHealth", gpus=["1"])
    agent = Agent(fast_node.folder, command=(*DYING, str(effects), "serve"), **fast_node.variables)
    try:
        wait_for(lambda: agent.process.poll() or requests.status("reset").get("phase") in FINAL)
    finally:
        agent.process.kill()
        agent.process.wait(TIMEOUT)
    resets, stage = requests.resets, (fast_node.journal()["repair"] or {}).get("step")
    fast_node.serve()
    status = requests.until("reset")
    if "may or may not have happened" in status["message"]:
        assert (status["phase"], stage) == ("Failed", "reset")
    elif resets:
        assert status["phase"] == "Succeeded"
    else:
        assert (status["phase"], f"the stage '{stage}'" in status["message"]) == ("Failed", True)
    assert requests.until("next")["phase"] == "Succeeded"
    assert (requests.resets, fast_node.setup()) == (resets, before)
    wait_for(lambda: not requests.api.taints)


def test_after_a_reboot_it_does_not_run_again(fast_node, requests):
    requests.occupy()
    agent = fast_node.serve_as_process()
    requests.create("reset", gpus=["0"])
    requests.until("reset", "Waiting")
    agent.process.kill()
    agent.process.wait(TIMEOUT)
    fast_node.machine.reboot()
    boot(fast_node, "second")
    fast_node.serve()
    status = requests.until("reset")
    assert (status["phase"], "was rebooted" in status["message"]) == ("Failed", True)
    assert requests.resets == 0


def test_in_a_rolling_update_the_new_agent_waits_and_then_takes_the_queue(fast_node, requests):
    requests.occupy()
    old = fast_node.serve()
    requests.create("first", gpus=["0"])
    requests.create("second", gpus=["0"])
    requests.until("first", "Waiting")
    new = fast_node.serve_as_process()
    wait_for(lambda: "requests.simulated.json: another agent is using it" in new.log)
    assert (requests.status("first")["phase"], requests.status("second")["phase"]) == (
        "Waiting",
        "Queued",
    )
    old.stop()
    status = requests.until("first")
    assert (status["phase"], "the agent was stopped" in status["message"]) == ("Cancelled", True)
    requests.occupy(0)
    assert (requests.until("second")["phase"], requests.resets) == ("Succeeded", 1)


def test_a_request_that_another_agent_takes_first_is_left_to_it(fast_node, requests):
    def overtake(request, answer):
        if request.method == "PATCH" and not requests.status("theirs"):
            status = {"phase": "Running", "agentId": "other", "seenAt": requests.server.time()}
            requests.server.change("theirs", {"status": status})
        return answer()

    requests.server.intercept = overtake
    fast_node.serve().until(lambda s: s.value("gpuwarden_source_up", source="repair_requests"))
    requests.create("theirs", gpus=["0"])
    requests.create("ours", "ClearHealth", gpus=["0"])
    requests.until("ours", "Queued", text="the request theirs")
    requests.server.change("theirs", {"status": {"phase": "Succeeded"}})
    requests.until("ours")
    assert (requests.status("theirs")["agentId"], requests.resets) == ("other", 0)


def test_a_request_that_cannot_be_stored_does_not_run(fast_node, requests):
    fast_node.serve().until(lambda s: s.value("gpuwarden_source_up", source="repair_requests"))
    blocked = fast_node.folder / "state/requests.simulated.json.new"

    def block():
        with contextlib.suppress(FileExistsError):  # the agent is just writing
            blocked.mkdir()
        return blocked.is_dir()

    wait_for(blocked.with_suffix("").exists)
    wait_for(block)
    phase, message = requests.answer("reset", gpus=["0"])
    assert (phase, "cannot write" in message, requests.resets) == ("Rejected", True, 0)


def test_the_first_version_of_the_file_opens_whole(fast_node, requests):
    sample = (Path(__file__).parent / "stored/requests-1.json").read_text()
    write(fast_node.folder / "state/requests.simulated.json", sample)
    requests.create("done", gpus=["0"])
    fast_node.serve()
    status = requests.until("done")
    assert (status["phase"], status["progressSkipped"]) == ("Succeeded", 4)
    assert requests.automatic() == "auto-node-0a1b2c3d"
    assert requests.until(requests.automatic())["message"] == "the reset of GPU 1 succeeded"
    assert requests.resets == 0
