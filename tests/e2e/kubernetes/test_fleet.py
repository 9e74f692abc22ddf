"""`gpuwarden cluster` on a real API server and kubelet, for a user with few rights."""

import os
import statistics
import subprocess
import time
import urllib.error
from contextlib import ExitStack, suppress

import pytest

from chart import one, render
from cluster import NODE, SOCKET
from fencing import LEASES, is_tainted, places
from gpuwarden.sim.machine import Machine
from made_up_nodes import NODES, add_nodes, remove_nodes
from plugins import DevicePlugin, running
from rigs.agent import COMMAND, TIMEOUT, environment, wait_for
from rigs.fleet import REPAIRS, SUMMARY
from rigs.repair_node import RepairNode
from users import User

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
RESOURCE = "example.com/gpu"
OPTIONS = ("--node-summary", "--repair-requests", "--quarantine", "--interval", "1s")


def is_served(cluster, path):
    with suppress(urllib.error.HTTPError):
        return cluster.call("GET", path)


@pytest.fixture(scope="module")
def oncall(cluster):
    """A user who may only read nodes and manage GpuRepairs, and the chart's definition of those."""
    objects = render(repair={"enabled": True, "requests": True})
    path = f"{DEFINITIONS}/gpurepairs.gpuwarden.io"
    if not is_served(cluster, path):
        cluster.call("POST", DEFINITIONS, one(objects, "CustomResourceDefinition"))
    wait_for(lambda: is_served(cluster, REPAIRS))
    rule = {"apiGroups": ["gpuwarden.io"], "resources": ["gpurepairs", "gpurepairs/status"]}
    role = {"kind": "ClusterRole", "metadata": {"name": "fleet-agent"}}
    verbs = ["get", "list", "watch", "create", "patch", "delete"]
    cluster.grant(role | {"rules": [rule | {"verbs": verbs}]}, "agent")
    yield User(cluster, "oncall")
    cluster.call("DELETE", path)
    wait_for(lambda: not is_served(cluster, path))


def repairs(cluster):
    found = cluster.call("GET", REPAIRS)["items"]
    return sorted((*e["spec"].get("gpus", ()), e.get("status", {}).get("phase", "")) for e in found)


def last_write(cluster):
    """The API server's own record, from which the age of a summary is taken."""
    managers = cluster.call("GET", f"{NODES}/{NODE}")["metadata"]["managedFields"]
    return max(each["time"] for each in managers if each["manager"] == "gpuwarden-summary")


def test_a_user_finds_a_bad_gpu_resets_it_and_cancels_another_request(
    cluster, oncall, pods, plain_node
):
    node = plain_node
    with running(DevicePlugin(RESOURCE, [node.gpu(1)["uuid"]])):
        cluster.wait_for_node(lambda status: status["allocatable"][RESOURCE] == "1")
        pods.create("training", resource=RESOURCE)
        agent = node.serve(*OPTIONS)
        agent.until(lambda scrape: scrape.find("gpuwarden_owner_info", pod="training"))
        pods.running("training")
        oncall.until(lambda nodes: [each["state"] for each in nodes] == ["healthy"])
        first_write = last_write(cluster)
        if os.environ.get("E2E_TIMING"):
            compare_with_kubectl(oncall)
            add_nodes(cluster, [f"bare-{number:03}" for number in range(300)], bare=True)
            ratio = compare_with_kubectl(oncall)
            remove_nodes(cluster)
            assert ratio <= 2

        node.machine.fault("0", "xid=48")
        (found,) = oncall.until(lambda nodes: nodes[0]["gpus"]["fenced"] and nodes[0]["fenced_for"])
        assert (found["state"], [each["gpu"] for each in found["notes"]]) == ("unhealthy", ["0"])
        print(oncall.succeed("status"))

        print(oncall.succeed("reset", NODE, "0", "--dry-run"))
        assert (node.gpu(0)["resets"], repairs(cluster)) == (0, [])
        print(oncall.succeed("reset", NODE, "0"))
        oncall.until(
            lambda nodes: (nodes[0]["state"], nodes[0]["gpus"]["healthy"]) == ("healthy", 2)
        )

        waiting = oncall.kubectl("gpuwarden", "reset", NODE, "1")
        wait_for(lambda: ("1", "Waiting") in repairs(cluster), lambda: agent.log)
        oncall.until(lambda nodes: nodes[0]["state"] == "repairing")
        # The request is Waiting from its fence on, and names the pod only a second later.
        assert any("training" in line for line in waiting.stdout)
        print(cancelled := oncall.succeed("cancel", NODE, "1"))
        print(waiting.communicate(timeout=TIMEOUT)[0])
        assert (waiting.returncode, "cancelled" in cancelled) == (1, True)
        oncall.until(lambda nodes: nodes[0]["state"] == "healthy")
        assert ([node.gpu(index)["resets"] for index in (0, 1)], is_tainted(cluster)) == ([1, 0], 0)
        assert repairs(cluster) == [("0", "Succeeded")]
        assert [each["status"]["phase"] for each in pods.all()] == ["Running"]

    refused = oncall.run("pause")
    assert (refused.returncode, "ask for create and patch on" in refused.stderr) == (2, True)
    assert "ask for list on nodes" in User(cluster, "nobody").run("status").stderr
    agent.stop()
    oncall.until(lambda nodes: nodes[0]["state"] == "silent")
    assert last_write(cluster) > first_write
    node.serve()
    wait_for(lambda: SUMMARY not in str(cluster.call("GET", f"{NODES}/{NODE}")["metadata"]))
    assert "silent" not in oncall.succeed("status")


@pytest.fixture
def real_nodes(cluster, tmp_path):
    """300 nodes, of which the last five have agents that allow the fleet 3 fenced nodes."""
    names, nodes = [f"gpu-{number:03}" for number in range(300)], {}
    cluster.call("DELETE", LEASES)
    add_nodes(cluster, names)
    with ExitStack() as stack:
        stack.callback(remove_nodes, cluster)
        for name in names[-5:]:
            unlisted = {"labels": {"pool": "real"}, "annotations": {SUMMARY: None}}
            cluster.call("PATCH", f"{NODES}/{name}", {"metadata": unlisted})
            (folder := tmp_path / name).mkdir()
            nodes[name] = node = RepairNode(folder, Machine(folder / "machine"))
            stack.callback(node.stop)
            node.variables |= {"GPUWARDEN_KUBELET_SOCKET": SOCKET, "NODE_NAME": name}
            node.variables["GPUWARDEN_KUBECONFIG"] = cluster.kubeconfig("agent")
            node.serve(*OPTIONS, "--quarantine-limit", "1%")
        yield nodes


def test_among_300_nodes_a_layout_rolls_out_and_the_pause_and_the_limit_hold(
    cluster, oncall, real_nodes
):
    oncall.until(lambda nodes: sum(each["state"] == "healthy" for each in nodes) == 300)
    if os.environ.get("E2E_TIMING"):
        assert compare_with_kubectl(oncall) <= 2

    apply = ("mig", "apply", "--selector", "pool=real", "--gpu", "0", "--parallel", "1", "7g.80gb")
    before = [each.layout() for each in real_nodes.values()]
    print(oncall.succeed(*apply, "--dry-run"))
    assert [each.layout() for each in real_nodes.values()] == before
    real_nodes["gpu-296"].machine.load("0:2", 0.5, pid=4_000_002)
    print(stopped := oncall.run(*apply))
    changed = [each.layout() == "7g.80gb@0" for each in real_nodes.values()]
    assert (stopped.returncode, changed) == (1, [True, False, False, False, False])

    pauser = User(cluster, "pauser")
    assert "paused in the namespace gpuwarden" in pauser.succeed("pause", "--reason", "upgrade")
    try:
        for each in real_nodes.values():
            each.machine.fault("1", "xid=48")
        oncall.until(lambda nodes: all(each["paused"] and each["held_back"] for each in nodes[:5]))
        assert ("when 5 agents last looked" in oncall.succeed("status"), places(cluster)) == (1, [])
        assert "gpuwarden (upgrade)" in pauser.succeed("status")
    finally:
        pauser.succeed("resume")

    def is_settled(node):
        assert len(places(cluster)) <= 3
        return node["fenced_for"] or "3 allowed" in (node["held_back"] or "")

    nodes = oncall.until(lambda nodes: all(map(is_settled, nodes[:5])))
    assert sorted(each["name"] for each in nodes[:5]) == list(real_nodes)
    assert sorted(each["name"] for each in nodes if each["fenced_for"]) == places(cluster)
    assert len(places(cluster)) == 3
    print(*oncall.succeed("status").splitlines()[:7], sep="\n")

    fenced = places(cluster)[0]
    print(oncall.succeed("clear", fenced, "1"))
    oncall.until(lambda nodes: {e["name"]: e["state"] for e in nodes}[fenced] == "healthy")
    assert len(places(cluster)) <= 3


def compare_with_kubectl(user, pairs=21):
    """Time whole commands in turn, so that both meet the same load. The first pair warms up."""

    def seconds(*command):
        began = time.perf_counter()
        subprocess.run(command, env=environment(**user.variables), capture_output=True, check=True)
        return time.perf_counter() - began

    commands = (("kubectl", "get", "nodes"), (COMMAND, "cluster", "status"))
    times = [[seconds(*each) for each in commands] for _ in range(pairs + 1)][1:]
    kubectl, ours = map(statistics.median, zip(*times, strict=True))
    low, ratio, high = statistics.quantiles(second / first for first, second in times)
    print(f"\nkubectl {kubectl:.3f} s, status {ours:.3f} s: {ratio:.2f} ({low:.2f} to {high:.2f})")
    return ratio
