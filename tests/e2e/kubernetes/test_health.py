"""The agent as the device plugin of a real kubelet."""

import pytest

from cluster import NODE
from gpuwarden.sim.machine import Machine
from rigs.agent import run, wait_for
from rigs.health import healthy, issues, xids

GPU, SLICE = "nvidia.com/gpu", "nvidia.com/mig-3g.40gb"


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path / "machine")
    machine.create("h100*8")
    return machine


def test_a_bad_gpu_leaves_scheduling_and_comes_back(cluster, machine, serve, pods, tmp_path):
    def start():
        options = ("--device-plugin", "--node-events", "--node-condition")
        return serve(*options, "--kubeconfig", cluster.kubeconfig("agent"))

    def status():
        return cluster.call("GET", f"/api/v1/nodes/{NODE}")["status"]

    def condition(kind="GPUUnhealthy"):
        return next((each for each in status()["conditions"] if each["type"] == kind), {})

    def until_allocatable(count, resource=GPU):
        cluster.wait_for_node(lambda status: status["allocatable"][resource] == str(count))

    def events():
        found = cluster.call("GET", "/api/v1/events?fieldSelector=reason=XIDError")["items"]
        return " ".join(each["message"] for each in found)

    def gpu_of(pod):
        found = agent.until(lambda scrape: scrape.find("gpuwarden_owner_info", pod=pod))
        return found.one("gpuwarden_owner_info", pod=pod).labels

    agent = start()
    until_allocatable(8)
    pods.create("first", resource=GPU)
    pods.running("first")
    held = gpu_of("first")
    assert pods.environment("first")["NVIDIA_VISIBLE_DEVICES"] == held["UUID"]
    bad, other = (str((int(held["gpu"]) + step) % 8) for step in (0, 1))

    machine.fault(other, "xid=31")
    wait_for(lambda: "XID 31" in events())
    assert (healthy(agent.scrape()), xids(agent.scrape())) == ([1] * 8, {31: 1})
    assert (status()["allocatable"][GPU], condition()["status"]) == ("8", "False")

    machine.fault(bad, "xid=48")
    until_allocatable(7)
    wait_for(lambda: condition()["status"] == "True" and "XID 48" in events())
    before = condition()
    assert (before["reason"], status()["capacity"][GPU]) == ("Xid48", "8")
    assert condition("Ready")["status"] == "True"

    agent.stop()
    until_allocatable(0)
    agent = start()
    until_allocatable(7)
    assert issues(agent.scrape(), gpu=bad) == [("xid_48", "reset")]
    wait_for(lambda: condition()["lastHeartbeatTime"] != before["lastHeartbeatTime"])
    assert condition()["lastTransitionTime"] == before["lastTransitionTime"]

    assert run("health", "clear", bad, "--state-dir", tmp_path / "state").returncode == 0
    until_allocatable(8)
    wait_for(lambda: condition()["status"] == "False")

    cluster.restart_kubelet()
    wait_for(lambda: agent.log.count(f"{GPU} is registered") == 2, lambda: agent.log)
    instance = next(str(i) for i in range(8) if str(i) != bad)
    machine.add_slice(instance, "3g.40gb", 4)
    until_allocatable(7)
    until_allocatable(1, SLICE)
    pods.create("second", resource=SLICE)
    pods.running("second")
    assert (gpu_of("second")["gpu"], gpu_of("first")["gpu"]) == (instance, bad)
    assert pods.running("first")["status"]["containerStatuses"][0]["restartCount"] == 0
