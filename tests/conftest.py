import gc
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from gpuwarden.sim.machine import Machine
from rigs.agent import COMMAND, starting_agents
from rigs.api import cluster_for
from rigs.faulty import Faults
from rigs.fleet import FakeFleet
from rigs.fork_server import forking
from rigs.node import Node
from rigs.pods import listed_pods
from rigs.programs import needed
from rigs.repair_node import InProcessNode, RepairNode
from rigs.scheduled import ScheduledNode
from rigs.slurm import SlurmNode

_MEMORY = "/dev/shm"

# Each of these has a make target of its own.
collect_ignore = ["e2e", "fuzz", "soak"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and the tested commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure():
    """Keep the tests' many small files in memory, unless TMPDIR says otherwise."""
    if "TMPDIR" not in os.environ and os.access(_MEMORY, os.W_OK):
        found = os.statvfs(_MEMORY)
        if found.f_bavail * found.f_frsize > 2**31 and not found.f_flag & os.ST_NOEXEC:
            os.environ["TMPDIR"] = tempfile.tempdir = _MEMORY


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the loaded code, which it would otherwise scan many times."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.set_threshold(10_000)  # as in the agent
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    with forking():
        yield


@pytest.fixture(scope="session", autouse=True)
def _temporary_folder():
    """Remove the temporary files that killed commands leave behind."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TMPDIR", folder)
        Path(folder).chmod(0o1777)  # some commands run as another user
        yield


@pytest.fixture
def node(tmp_path, caplog):
    caplog.set_level("INFO")
    node = Node(tmp_path)
    yield node
    node.stop()


@pytest.fixture
def two(node):
    """A node with two GPUs, after its first cycle."""
    node.machine.create("h100*2")
    node.start()
    node.cycle()
    return node


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "machine")


@pytest.fixture
def serve(tmp_path, machine):
    """Starts agents, by default on `machine`, and stops them after the test."""
    with starting_agents(tmp_path, allow_tracebacks=True, GPUWARDEN_SIM=machine.folder) as start:
        yield start


@pytest.fixture
def promtool():
    """Returns promtool's complaints about a scrape, which must at least parse."""
    needed("promtool", "prometheus")

    def check(text):
        done = subprocess.run(
            ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
        )
        only_lint = 3
        assert done.returncode in (0, only_lint), done.stderr
        return (done.stdout + done.stderr).splitlines()

    return check


@pytest.fixture
def scheduled(tmp_path, caplog):
    caplog.set_level("INFO")
    node = ScheduledNode(tmp_path)
    yield node
    node.stop()


@pytest.fixture
def hpc(tmp_path, caplog):
    caplog.set_level("INFO")
    node = SlurmNode(tmp_path)
    yield node
    node.stop()


@pytest.fixture
def repair_node(tmp_path, machine):
    repair_node = RepairNode(tmp_path, machine)
    yield repair_node
    repair_node.stop()


@pytest.fixture
def fast_node(tmp_path, machine, caplog):
    """Like `repair_node`, but its agents run in this process, and its repairs hardly pause."""
    caplog.set_level("INFO")
    node = InProcessNode(tmp_path, machine)
    yield node
    node.stop()


@pytest.fixture
def exporter(serve):
    return lambda *args, **variables: serve(*args, command=(COMMAND, "dcgm-exporter"), **variables)


@pytest.fixture
def kubelet_pods(tmp_path):
    """A kubelet's socket, at `.socket`, that lists the pods which the test appends."""
    with listed_pods(tmp_path / "k.sock") as pods:
        yield pods


@pytest.fixture
def api(monkeypatch, fast_node, kubelet_pods):
    """An API server and a kubelet, which the agents of `fast_node` use."""
    with cluster_for(fast_node, kubelet_pods, monkeypatch) as api:
        yield api


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """An API server for `gpuwarden cluster`."""
    with FakeFleet(tmp_path, monkeypatch).in_background() as fleet:
        yield fleet
