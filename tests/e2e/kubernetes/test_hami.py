"""Pods under a stand-in for HAMi, on a real kubelet and API server."""

import json
import time
from datetime import datetime

import pytest

from cluster import IMAGE
from gpuwarden.sim.kubelet import field
from plugins import DevicePlugin, running
from rigs.agent import wait_for
from rigs.plugin_host import fields_of

RESOURCE, PODS = "example.com/hami", "/api/v1/namespaces/default/pods"
ALLOCATED, TO_ALLOCATE = "hami.io/vgpu-devices-allocated", "hami.io/vgpu-devices-to-allocate"
OWNER = "gpuwarden_owner_info"


class HamiPlugin(DevicePlugin):
    """Like HAMi's, it ignores the kubelet's ids, and gives what the pending pod's annotation says.

    All of its ids name one GPU, so that they are sure to be wrong for the other.
    """

    def __init__(self, cluster, uuid):
        super().__init__(RESOURCE, [f"{uuid}-{number}" for number in range(4)])
        self._cluster = cluster

    def allocate(self, request):
        pods = (each["metadata"] for each in self._cluster.call("GET", PODS)["items"])
        (pod,) = (e for e in pods if e.get("annotations", {}).get(TO_ALLOCATE, "").strip(";"))
        groups = pod["annotations"][TO_ALLOCATE].split(";")
        position = next(number for number, group in enumerate(groups) if group)
        uuids = [each.partition(",")[0] for each in groups[position].split(":") if each]
        (asked,) = fields_of(request)[1]
        assert len(fields_of(asked)[1]) == len(uuids)
        groups[position] = ""
        annotate(self._cluster, pod["name"], TO_ALLOCATE, ";".join(groups), "nvidia-device-plugin")
        variable = field(1, "NVIDIA_VISIBLE_DEVICES") + field(2, ",".join(uuids))
        return field(1, field(1, variable))


def annotate(cluster, name, key, text, manager):
    body = {"metadata": {"annotations": {key: text}}}
    cluster.call("PATCH", f"{PODS}/{name}?fieldManager={manager}", body)


def schedule(cluster, name, uuid, mib):
    """Create a pod as HAMi's scheduler leaves it. Its second container has no GPU."""
    plain = {"image": IMAGE, "imagePullPolicy": "Never"}
    containers = [
        {"name": "main", "resources": {"limits": {RESOURCE: 1}}, **plain},
        {"name": "proxy", **plain},
    ]
    spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": containers}
    spec["automountServiceAccountToken"] = False
    text = f"{uuid},NVIDIA,{mib},0:;;"
    annotations = {ALLOCATED: text, TO_ALLOCATE: text, "hami.io/vgpu-time": str(int(time.time()))}
    body = {"metadata": {"name": name, "annotations": annotations}, "spec": spec}
    return cluster.call("POST", f"{PODS}?fieldManager=scheduler", body)


def allocated(scrape):
    return [scrape.value("gpuwarden_device_allocated", gpu=gpu) for gpu in (0, 1)]


def unresolved(reason):
    return lambda scrape: scrape.value("gpuwarden_unresolved_claims", reason=reason)


def test_pods_are_found_billed_and_waited_for_by_their_annotation(cluster, plain_node, pods):
    node = plain_node
    named, given = (node.gpu(index)["uuid"] for index in (0, 1))
    with running(HamiPlugin(cluster, named)):
        cluster.wait_for_node(lambda status: status["allocatable"][RESOURCE] == "4")
        for name, mib in (("small", 10_000), ("large", 30_000)):
            created = schedule(cluster, name, given, mib)["metadata"]["creationTimestamp"]
            assert pods.environment(name)["NVIDIA_VISIBLE_DEVICES"] == given

    agent = node.serve()
    scrape = agent.until(unresolved("no_pod_metadata"))
    assert (scrape.find(OWNER), allocated(scrape)) == ([], [None, None])
    assert "give --pod-metadata" in " ".join(node.run("doctor").stdout.split())
    plan = node.run("reset", 1, "--dry-run").stdout
    assert "kubelet cannot tell who holds it" in plan
    agent.stop()

    agent = node.serve("--pod-metadata")
    scrape = agent.until(lambda scrape: len(scrape.find(OWNER, gpu=1, container="main")) == 2)
    assert (len(scrape.find(OWNER)), allocated(scrape)) == (2, [0, 1])
    assert scrape.value("gpuwarden_owner_share_ratio", pod="large") == 0.75
    assert (
        "held by pod default/large, pod default/small" in node.run("reset", 1, "--dry-run").stdout
    )

    def seconds():
        records = json.loads(node.run("usage", "--json").stdout)["records"]
        assert {each["gpu"]["uuid"] for each in records} <= {given}
        return {e["owner"]["pod"]: (e["gpu_seconds"], e["end"] - e["start"]) for e in records}

    held, lasted = wait_for(lambda: (found := seconds().get("large")) and found[1] > 1 and found)
    assert held == pytest.approx(0.75 * lasted, abs=0.01)

    # The API server notes its writers' times in whole seconds.
    wait_for(lambda: time.time() > datetime.fromisoformat(created).timestamp() + 2)
    annotate(cluster, "large", ALLOCATED, f"{named},NVIDIA,1,0:;;", "kubectl-annotate")
    # The watch has seen the edit once it has seen a later event.
    pods.delete("small")
    scrape = agent.until(lambda scrape: not scrape.find(OWNER, pod="small"))
    assert [each.labels["gpu"] for each in scrape.find(OWNER, pod="large")] == ["1"]
    agent.stop()

    scrape = node.serve("--pod-metadata").until(unresolved("bad_annotation"))
    assert (scrape.find(OWNER), allocated(scrape)) == ([], [None, None])
