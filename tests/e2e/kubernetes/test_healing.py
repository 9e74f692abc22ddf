"""Resets under a real kubelet, API server and scheduler."""

import threading

import pytest

from cluster import NODE
from gpuwarden.sim.machine import Machine
from rigs.agent import TIMEOUT, wait_for
from rigs.health import healthy, issues
from rigs.repair_node import RepairNode

GPU, SLICE = "nvidia.com/gpu", "nvidia.com/mig-3g.40gb"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"


@pytest.fixture
def repair_node(tmp_path, cluster):
    repair_node = RepairNode(tmp_path, Machine(tmp_path / "machine"))
    repair_node.machine.create("h100*2")
    for profile, start in (("1g.10gb", 1), ("3g.40gb", 4)):
        repair_node.machine.add_slice("0", profile, start)
    repair_node.variables |= {"GPUWARDEN_KUBELET_SOCKET": "", "NODE_NAME": NODE}
    repair_node.variables |= {"GPUWARDEN_KUBECONFIG": cluster.kubeconfig("agent")}
    yield repair_node
    repair_node.stop()


def node(cluster):
    return cluster.call("GET", f"/api/v1/nodes/{NODE}")


def owners(scrape):
    found = scrape.find("gpuwarden_owner_info")
    return {each.labels["pod"]: each.labels["gpu"] for each in found}


def test_a_partitioned_gpu_is_emptied_reset_and_used_again(cluster, repair_node, pods):
    agent = repair_node.serve("--device-plugin", "--node-events", "--interval", "5s")
    cluster.wait_for_node(
        lambda status: status["allocatable"][SLICE] == status["allocatable"][GPU] == "1"
    )
    pods.create("victim", resource=SLICE, labels={"app": "victim"})
    pods.create("bystander", resource=GPU)
    bystander, _ = pods.running("bystander"), pods.running("victim")
    agent.until(lambda scrape: owners(scrape) == {"victim": "0", "bystander": "1"})
    before, other = repair_node.setup(), repair_node.gpu(1)
    budget = {"selector": {"matchLabels": {"app": "victim"}}, "minAvailable": 1}
    cluster.call("POST", BUDGETS, {"metadata": {"name": "victim"}, "spec": budget})

    scrapes, done = [], threading.Event()

    def keep_scraping():
        while not done.wait(0.05):
            try:
                scrapes.append(healthy(agent.scrape(), gpu=1))
            except Exception as error:
                scrapes.append(error)

    scraper = threading.Thread(target=keep_scraping, daemon=True)
    scraper.start()
    repair_node.machine.fault("0", "xid=119")
    agent.until(issues)
    command = repair_node.begin("reset", 0, "--yes", "--evict")
    assert any("disruption budget" in line for line in command.stdout)
    assert "deletionTimestamp" not in pods.running("victim")["metadata"]
    assert not node(cluster)["spec"]
    cluster.call("DELETE", f"{BUDGETS}/victim")
    assert command.wait(TIMEOUT) == 0, command.stdout.read()

    def victims():
        return cluster.call("GET", "/api/v1/pods?labelSelector=app%3Dvictim")["items"]

    # The kubelet frees a pod's devices a moment before it deletes the pod's object.
    assert all("deletionTimestamp" in each["metadata"] for each in victims())
    wait_for(lambda: not victims())
    assert (repair_node.setup(), repair_node.gpu()["resets"], repair_node.gpu(1)) == (
        before,
        1,
        other,
    )
    cluster.wait_for_node(lambda status: status["allocatable"][SLICE] == "1")
    pods.create("successor", resource=SLICE)
    pods.running("successor")
    scrape = agent.until(lambda found: owners(found) == {"successor": "0", "bystander": "1"})
    done.set()
    scraper.join()
    assert healthy(scrape) == [1] * 4
    assert len(scrapes) > 20
    assert [each for each in scrapes if each != [1]] == []
    assert pods.running("bystander")["status"] == bystander["status"]
    wait_for(lambda: cluster.call("GET", "/api/v1/events?fieldSelector=reason=GPUReset")["items"])


def test_where_another_plugin_allocates_the_node_is_tainted_and_only_our_fence_is_lifted(
    cluster, repair_node
):
    def patch(**body):
        cluster.call("PATCH", f"/api/v1/nodes/{NODE}", body)

    repair_node.machine.load("0:4", 0.5, pid=4_000_002)
    command = repair_node.begin("reset", 0, "--yes")
    assert any("is using the GPU" in line for line in command.stdout)
    (ours,) = node(cluster)["spec"]["taints"]
    theirs = {"key": "example.com/maintenance", "effect": "NoSchedule"}
    patch(spec={"unschedulable": True, "taints": [ours, theirs]})
    try:
        command.kill()
        agent = repair_node.serve()
        wait_for(lambda: node(cluster)["spec"]["taints"] == [theirs], lambda: agent.log)
        assert node(cluster)["spec"]["unschedulable"]
        assert "gpuwarden/fenced-for" not in node(cluster)["metadata"]["annotations"]

        # With this annotation it is a cordon that an earlier release has left.
        patch(metadata={"annotations": {"gpuwarden/cordoned-for": "reset of GPU 0"}})
        repair_node.machine.load("0:4", 0)
        assert repair_node.run("reset", 0, "--yes").returncode == 0
        assert node(cluster)["spec"] == {"taints": [theirs]}
    finally:
        patch(spec={"unschedulable": None, "taints": None})
    agent.stop()
    done = repair_node.run("reset", 0, "--yes", GPUWARDEN_KUBECONFIG=cluster.kubeconfig("nobody"))
    assert (done.returncode, "grant get and patch on nodes" in done.stderr) == (1, True)
