"""`gpuwarden health clear`, and the socket that it goes through."""

import socket
import stat

import pytest

from gpuwarden.base.sockets import short_address
from rigs.agent import Agent, run, wait_for
from rigs.health import healthy, issues


@pytest.fixture
def state(tmp_path):
    """Too long for a socket's address."""
    return tmp_path / ("s" * 120)


@pytest.fixture
def agent(machine, serve, state):
    machine.create("h100*2")
    agent = serve("--state-dir", state)
    agent.until(lambda scrape: len(scrape.find("DCGM_FI_DEV_XID_ERRORS")) == 2)
    return agent


def clear(state, *names):
    return run("health", "clear", *names, GPUWARDEN_STATE_DIR=state)


def test_a_verdict_outlives_a_kill_and_so_does_clearing_it(machine, serve, agent, state):
    def scrape_after_a_kill():
        nonlocal agent
        agent.process.kill()
        agent.process.wait()  # until then it has the locks of the state folder
        agent = serve("--state-dir", state)
        return agent.until(lambda scrape: len(healthy(scrape)) == 2)

    for gpu in "01":
        machine.fault(gpu, "xid=48")
    machine.fault("1", "remap-failed")
    saved = state / "health.simulated.json"
    wait_for(lambda: saved.exists() and saved.read_text().count('"reason"') == 3)
    assert healthy(scrape_after_a_kill()) == [0, 0]

    first, second = machine.describe()["gpus"]
    done = clear(state, first["pci_bus_id"][4:].lower())
    assert (done.returncode, done.stdout) == (0, f"GPU 0 ({first['uuid']}): cleared xid_48\n")
    done = clear(state, second["uuid"])
    assert (done.returncode, "row_remap_failed stays" in done.stdout) == (1, True)
    assert issues(scrape_after_a_kill()) == [("row_remap_failed", "replace")]


def test_only_the_owner_may_open_it_and_bad_requests_change_nothing(machine, agent, state):
    path = state / "control.sock"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    machine.fault("0", "xid=48")
    agent.until(issues)
    done = clear(state, "0", "7")
    assert (done.returncode, "no GPU '7'" in done.stderr) == (2, True)
    for request in (b"nonsense\n", b'{"type": "reboot"}\n', b"[" * 60_000 + b"\n"):
        with socket.socket(socket.AF_UNIX) as client, short_address(path) as address:
            client.connect(address)
            client.sendall(request)
            assert b"refusal" in client.makefile("rb").readline()
    assert healthy(agent.scrape()) == [0, 1]

    path.unlink()
    wait_for(path.exists)
    wait_for(lambda: clear(state, "0").returncode == 0)
    agent.stop()
    assert "no agent listens" in clear(state, "0").stderr
    assert "Traceback" not in agent.log


def test_a_request_that_is_too_large_is_told_so(agent, state):
    done = clear(state, "0" * 70_000)
    assert (done.returncode, "larger than 64 KiB" in done.stderr) == (2, True)


def test_a_second_agent_leaves_the_firsts_socket_and_file_alone(machine, agent, state, tmp_path):
    (tmp_path / "second").mkdir()
    before = (state / "control.sock").stat().st_ino
    second = Agent(tmp_path / "second", "--state-dir", state, GPUWARDEN_SIM=machine.folder)
    try:
        second.until(lambda scrape: scrape.find("gpuwarden_source_up", source="health_file"))
        assert "another agent is using it" in second.log
        assert (state / "control.sock").stat().st_ino == before
        machine.fault("0", "xid=48")
        second.until(issues)
        assert clear(state, "0").returncode == 0
        agent.stop()
        second.until(lambda scrape: healthy(scrape) == [1, 1])
        wait_for(lambda: clear(state, "0").returncode == 0)
    finally:
        second.stop()
