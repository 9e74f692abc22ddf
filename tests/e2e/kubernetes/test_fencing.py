"""The quarantine and its limit under a real kubelet, API server and scheduler.

Rules need a node that has not had a plugin for nvidia.com/*, so this file runs before those tests.
"""

import asyncio
import time

from cluster import IMAGE
from fencing import LEASES, RULES, go_through_a_quarantine, places
from gpuwarden.model.devices import Gpu
from gpuwarden.model.fencing import Limit, Scope
from plugins import DRA_API, DRIVER, DevicePlugin, WholeGpuDraDriver, running
from rigs.agent import wait_for
from rigs.kubernetes_parts import parts_for

RESOURCE = "example.com/gpu"
DAEMON_SETS = "/apis/apps/v1/namespaces/default/daemonsets"


def test_under_a_dra_driver_only_the_bad_gpu_is_fenced(cluster, pods, plain_node):
    with running(WholeGpuDraDriver(cluster, plain_node.machine)) as driver:
        wait_for(driver.registered.is_set)
        driver.publish()
        try:
            go_through_a_quarantine(cluster, pods, plain_node, claim="any")
        finally:
            driver.remove()


def test_under_another_device_plugin_the_node_is_fenced(cluster, pods, plain_node):
    with running(DevicePlugin(RESOURCE, [plain_node.gpu(index)["uuid"] for index in (0, 1)])):
        cluster.wait_for_node(lambda status: status["allocatable"][RESOURCE] == "2")
        go_through_a_quarantine(cluster, pods, plain_node, resource=RESOURCE)


def test_a_daemon_sets_pod_is_named_and_not_evicted(cluster, pods, plain_node):
    container = {"name": "main", "image": IMAGE, "resources": {"limits": {RESOURCE: 1}}}
    pod = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": [container]}
    labels = {"app": "probe"}
    spec = {"selector": {"matchLabels": labels}}
    spec["template"] = {"metadata": {"labels": labels}, "spec": pod}
    with running(DevicePlugin(RESOURCE, [plain_node.gpu()["uuid"]])):
        cluster.wait_for_node(lambda status: status["allocatable"][RESOURCE] == "1")
        cluster.call("POST", DAEMON_SETS, {"metadata": {"name": "nvidia-probe"}, "spec": spec})
        try:
            plain_node.serve().until(lambda scrape: scrape.find("gpuwarden_owner_info"))
            done = plain_node.run("reset", 0, "--yes", "--evict")
            assert (done.returncode, "its DaemonSet nvidia-probe" in done.stderr) == (1, True)
            assert ["deletionTimestamp" in each["metadata"] for each in pods.all()] == [False]
            assert "default/nvidia-probe" in plain_node.run("doctor").stdout
        finally:
            cluster.call("DELETE", DAEMON_SETS)


def test_nodes_that_fail_at_once_stay_within_the_limit_and_leave_nothing_behind(cluster):
    # Their names are too long for a label.
    names = [f"{'long.' * 14}n{number}" for number in range(20)]
    scope = Scope((Gpu(0, "GPU-0"),), reason="quarantine: GPU 0 has xid_48")
    cluster.call("DELETE", LEASES)
    for name in names:
        node = {"metadata": {"name": name, "labels": {"made-up": "true"}}}
        cluster.call("POST", "/api/v1/nodes", node | {"spec": {"unschedulable": True}})
    spec = {"driver": DRIVER, "nodeName": names[0]}
    spec["pool"] = {"name": names[0], "generation": 1, "resourceSliceCount": 1}
    spec["devices"] = [{"name": "gpu-0", "attributes": {"uuid": {"string": "GPU-0"}}}]
    cluster.call("POST", f"{DRA_API}/resourceslices", {"metadata": {"name": "s"}, "spec": spec})

    async def race():
        kubeconfig = cluster.kubeconfig("agent")
        nodes = [parts_for(kubeconfig, time.monotonic, name) for name in names]
        for _ in range(3):
            await asyncio.gather(*(each.limiter.release() for each in nodes))
            assert places(cluster) == []
            limit = Limit(20, is_percentage=True)
            answers = await asyncio.gather(*(each.limiter.hold(limit, scope) for each in nodes))
            winners = [name for name, answer in zip(names, answers, strict=True) if not answer]
            assert (len(winners), sorted(winners)) == (4, places(cluster))
        await nodes[0].fence.apply(scope)

    try:
        asyncio.run(race())
        assert len(cluster.call("GET", RULES)["items"]) == 1
    finally:
        cluster.call("DELETE", "/api/v1/nodes?labelSelector=made-up")
        cluster.call("DELETE", f"{DRA_API}/resourceslices")
    wait_for(lambda: not any(cluster.call("GET", path)["items"] for path in (LEASES, RULES)))
