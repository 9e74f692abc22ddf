import os
import re
from pathlib import Path

import pytest
import yaml

from cluster import HOME, NODE, SOCKET, Cluster
from gpuwarden.sim.machine import Machine
from plugins import DevicePlugin, DraDriver, running
from pods import Pods, make_claim_templates
from rigs.agent import starting_agents, wait_for
from rigs.repair_node import RepairNode

pytest.register_assert_rewrite("fencing")

# It needs NVIDIA's programs and a cluster of its own: tests/e2e/run kubernetes/nvidia.
collect_ignore = ["nvidia"]


@pytest.fixture(scope="session")
def cluster():
    assert os.environ.get("E2E_ISOLATED") == "yes", "run these tests with 'make e2e'"
    cluster = Cluster()
    try:
        cluster.start()
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": "gpuwarden"}})
        for page in ("kubernetes.md", "health.md", "quarantine-kubernetes.md"):
            grant_the_documented_rights(cluster, page)
        users = {"ClusterRole": ("oncall", "pauser"), "Role": ("pauser",)}
        grant_the_documented_rights(cluster, "cluster.md", lambda role: users[role["kind"]])
        make_claim_templates(cluster)
        yield cluster
    finally:
        cluster.stop()


def grant_the_documented_rights(cluster, name, users_of=lambda role: ("agent",)):
    page = (Path(__file__).parents[3] / "docs" / name).read_text()
    for role in yaml.safe_load_all(re.search(r"```yaml\n(apiVersion: rbac.*?)```", page, re.S)[1]):
        cluster.grant(role, *users_of(role))


@pytest.fixture(scope="session")
def machine(cluster):
    """GPUs 0 and 1 are the DRA driver's. The device plugins hand out 2 whole, and 3 in replicas."""
    machine = Machine(HOME / "machine")
    machine.create("h100*4")
    return machine


@pytest.fixture(scope="session")
def dra_driver(cluster, machine):
    with running(DraDriver(cluster, machine)) as driver:
        wait_for(driver.registered.is_set)
        yield driver


@pytest.fixture
def dra(dra_driver):
    dra_driver.publish()
    return dra_driver


@pytest.fixture(scope="session")
def device_plugins(cluster, machine):
    """Run the device plugins. They register once, so a test that restarts the kubelet is last."""
    whole, shared = (gpu["uuid"] for gpu in machine.describe()["gpus"][2:])
    with (
        running(DevicePlugin("nvidia.com/gpu", [whole])),
        running(DevicePlugin("example.com/share", [f"{shared}::0", f"{shared}::1"])),
    ):
        cluster.wait_for_node(
            lambda status: (
                status["allocatable"]["nvidia.com/gpu"] == "1"
                and status["allocatable"]["example.com/share"] == "2"
            )
        )
        yield


@pytest.fixture
def pods(cluster):
    pods = Pods(cluster)
    yield pods
    pods.delete_all()


@pytest.fixture
def plain_node(tmp_path, cluster):
    """Two whole GPUs to fence and repair."""
    node = RepairNode(tmp_path, Machine(tmp_path / "machine"))
    node.machine.create("h100*2")
    node.variables |= {"GPUWARDEN_KUBELET_SOCKET": SOCKET, "NODE_NAME": NODE}
    node.variables |= {"GPUWARDEN_KUBECONFIG": cluster.kubeconfig("agent")}
    yield node
    node.stop()


@pytest.fixture
def serve(tmp_path, machine):
    """Start agents. They find the kubelet's socket at its usual path, in the rig's /var/lib."""
    variables = {"GPUWARDEN_KUBELET_SOCKET": SOCKET, "NODE_NAME": NODE}
    with starting_agents(tmp_path, GPUWARDEN_SIM=machine.folder, **variables) as start:
        yield start
