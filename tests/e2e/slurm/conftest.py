import os

import pytest

from gpuwarden.sim.machine import Machine
from rigs.agent import starting_agents
from rigs.repair_node import RepairNode
from slurm import Slurm


@pytest.fixture(scope="session")
def daemons():
    assert os.environ.get("E2E_ISOLATED") == "yes", "run these tests with 'make e2e'"
    slurm = Slurm()
    try:
        slurm.start()
        yield slurm
    finally:
        slurm.stop()


@pytest.fixture
def slurm(daemons):
    yield daemons
    daemons.cancel_all()


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path / "machine")
    machine.create("h100*4")
    return machine


@pytest.fixture
def serve(tmp_path, machine, slurm):
    """Start agents, which find slurmd, its files and the node's name by themselves."""
    with starting_agents(tmp_path, GPUWARDEN_SIM=machine.folder, GPUWARDEN_SLURM="auto") as start:
        yield start


@pytest.fixture
def repair_node(tmp_path, slurm):
    repair_node = RepairNode(tmp_path, Machine(tmp_path / "machine"))
    repair_node.machine.create("h100*4")
    repair_node.variables["GPUWARDEN_SLURM"] = "auto"
    yield repair_node
    repair_node.stop()
