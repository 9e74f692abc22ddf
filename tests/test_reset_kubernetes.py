"""The fence, eviction and the DRA driver in a reset, against a stand-in for the API server."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes.evictor import PodEvictor
from gpuwarden.integrations.kubernetes.pods import reduce_pod
from gpuwarden.integrations.kubernetes.state import KubernetesState
from gpuwarden.model.control import ResetRequest
from gpuwarden.repair.context import Workload
from rigs.agent import wait_for
from rigs.api import NODES, TAINT, refusal
from rigs.scheduled import plugin
from rigs.slurm import write

POD = "/api/v1/namespaces/ns/pods/{}"
EVICTION = POD + "/eviction"
ANNOTATION = "gpuwarden/cordoned-for"
RESET = ResetRequest(("0",))


def cordon(api):
    return api.node["spec"].get("unschedulable"), api.annotations


def waiting_reset(node, *options):
    """Begin a reset of GPU 0, and return it once it waits for a process."""
    node.machine.load("0:2", 0.5, pid=4_000_002)
    node.serve(*options)
    request = node.ask(RESET)
    request.until("waiting: PID 4000002")
    return request


def let_it_finish(node, request):
    node.machine.load("0:2", 0)
    reply = request.reply()
    assert (reply.succeeded, node.gpu()["resets"]) == (True, 1), reply


def test_the_node_is_tainted_for_as_long_as_the_reset_takes(fast_node, api):
    assert "taint the Kubernetes node node" in fast_node.run("reset", 0, "--dry-run").stdout
    assert (api.taints, api.annotations) == ([], {})
    request = waiting_reset(fast_node)
    assert (api.taints, api.annotations) == ([TAINT], {"gpuwarden/fenced-for": "reset of GPU 0"})
    assert fast_node.journal()["fences"] == ["kubernetes"]
    api.node["spec"]["unschedulable"] = True  # an operator drains the node meanwhile
    let_it_finish(fast_node, request)
    assert (api.taints, cordon(api), fast_node.journal()["fences"]) == ([], (True, {}), [])


def test_an_option_keeps_the_cordon(fast_node, api):
    request = waiting_reset(fast_node, "--cordon")
    assert (api.taints, cordon(api)) == ([], (True, {ANNOTATION: "reset of GPU 0"}))
    let_it_finish(fast_node, request)
    assert (cordon(api), fast_node.journal()["fences"]) == ((None, {}), [])


def test_a_cancelled_reset_lifts_its_taint(fast_node, api):
    request = waiting_reset(fast_node)
    request.cancel()
    assert "cancelled" in request.reply().message
    assert (api.taints, fast_node.gpu()["changes"]) == ([], 0)


def test_an_operators_cordon_stays(fast_node, api):
    api.node["spec"]["unschedulable"] = True
    let_it_finish(fast_node, waiting_reset(fast_node, "--cordon"))
    assert cordon(api) == (True, {})


def test_it_cordons_again_when_the_operator_uncordons_meanwhile(fast_node, api):
    api.node["spec"]["unschedulable"] = True
    request = waiting_reset(fast_node, "--cordon")
    api.node["spec"].clear()
    let_it_finish(fast_node, request)
    stages = [line[:3] for line in request.said]
    assert request.said.index("cordon the Kubernetes node node") < stages.index("3/7")
    assert cordon(api) == (None, {})


def test_a_cordon_of_an_earlier_release_is_lifted_once_the_api_server_allows_it(fast_node, api):
    api.node["spec"]["unschedulable"] = True
    api.node["metadata"]["annotations"] = {ANNOTATION: "reset of GPU 0"}
    saved = {"version": 1, "boot_id": "earlier", "fences": ["cordon"]}
    write(fast_node.folder / "state/repair.simulated.json", json.dumps(saved))
    api.forbidden = True
    agent = fast_node.serve()
    wait_for(lambda: "the node is still fenced" in agent.log, lambda: agent.log)
    assert fast_node.journal()["fences"] == ["cordon"]
    api.forbidden = False
    wait_for(lambda: not fast_node.journal()["fences"], lambda: agent.log)
    assert cordon(api) == (None, {})


@pytest.mark.parametrize("words", ["grant get and patch on nodes", "set NODE_NAME", "manages MIG"])
def test_what_the_api_server_says_can_block_a_reset(fast_node, api, words):
    if words == "set NODE_NAME":
        api.collections[NODES].clear()
    elif words == "manages MIG":
        api.offer({}, sharedCounters=[{"name": "gpu-0"}])
    else:
        api.forbidden = True
    done = fast_node.run("reset", 0, "--yes")
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert (api.taints, fast_node.gpu()["changes"]) == ([], 0)


@pytest.mark.parametrize("has_dra_driver", [False, True])
def test_with_its_own_plugin_it_taints_only_beside_a_dra_driver(fast_node, api, has_dra_driver):
    if has_dra_driver:
        api.offer({})
    request = waiting_reset(fast_node, "--device-plugin", "--device-plugin-dir", fast_node.hooks)
    assert bool(api.taints) == has_dra_driver
    let_it_finish(fast_node, request)


def test_only_the_pods_on_the_gpu_are_evicted_and_only_within_their_budget(
    fast_node, api, kubelet_pods
):
    budget, evicted = {"allows": False}, []

    async def evict(request):
        if not budget["allows"]:
            return refusal(429)
        evicted.append((await request.json())["metadata"]["name"])
        return web.json_response({})

    for index, name in enumerate(("victim", "bystander")):
        kubelet_pods.give(name, plugin(fast_node.gpu(index)["slices"][0]["uuid"]))
        api.handlers[EVICTION.format(name)] = evict
    fast_node.serve().until(lambda scrape: len(scrape.find("gpuwarden_owner_info")) >= 2)
    budget["allows"] = True
    unasked = fast_node.ask(ResetRequest(("0",), wait=0)).reply()
    assert ("give --evict" in unasked.message, evicted) == (True, [])
    assert "Evict pod ns/victim." in fast_node.run("reset", 0, "--evict", "--dry-run").stdout

    budget["allows"] = False
    request = fast_node.ask(ResetRequest(("0",), evict=True))
    request.until("its disruption budget does not allow it now")
    budget["allows"] = True
    fast_node.clock.advance(2)
    request.until("evicted pod ns/victim")
    assert fast_node.gpu()["changes"] == 0
    kubelet_pods[:] = [pod for pod in kubelet_pods if b"victim" not in pod]
    assert (request.reply().succeeded, evicted) == (True, ["victim"])


def evictor_of(api, *watched):
    settings = SimpleNamespace(has_api=True, kubeconfig=api.kubeconfig, node="node")
    return PodEvictor(settings, lambda: KubernetesState(pods=watched))


def pod_of(kind, name="p", node="node", **metadata):
    owners = [{"kind": kind, "name": "probe"}]
    metadata |= {"namespace": "ns", "name": name, "uid": "uid-1", "ownerReferences": owners}
    return {"metadata": metadata, "spec": {"nodeName": node}}


@pytest.mark.parametrize("status", [200, 404, 409])
def test_an_eviction_spares_a_new_pod_of_the_same_name(api, status):
    bodies = []

    async def evict(request):
        bodies.append(await request.json())
        return refusal(status)

    api.handlers[EVICTION.format("p")] = evict
    evictor = evictor_of(api)
    asyncio.run(evictor.evict(Workload("pod ns/p", ("ns", "p", "uid-1"))))
    assert [each["deleteOptions"] for each in bodies] == [{"preconditions": {"uid": "uid-1"}}]


@pytest.mark.parametrize(("kind", "words"), [("DaemonSet", "DaemonSet probe"), ("Node", "static")])
def test_a_pod_that_would_come_back_blocks_the_reset(fast_node, api, kubelet_pods, kind, words):
    kubelet_pods.give("p", plugin(fast_node.gpu()["slices"][0]["uuid"]))
    api.bodies |= {POD.format("p"): pod_of(kind), EVICTION.format("p"): {}}
    fast_node.serve().until(lambda scrape: scrape.find("gpuwarden_owner_info", pod="p"))
    reply = fast_node.ask(ResetRequest(("0",), evict=True)).reply()
    assert "pod ns/p holds the GPU" in reply.message
    assert words in reply.message
    assert (api.writes, api.taints, fast_node.gpu()["changes"]) == ([], [], 0)


def test_a_daemon_sets_pod_that_is_ending_is_only_waited_for(api):
    api.bodies[POD.format("p")] = pod_of("DaemonSet", deletionTimestamp="2026-01-01T00:00:00Z")
    assert asyncio.run(evictor_of(api).blocker(Workload("pod ns/p", ("ns", "p", "")))) is None


@pytest.mark.parametrize(
    ("status", "name", "watched", "is_evicted"),
    [
        (403, "p", None, True),
        (403, "p", "DaemonSet", False),
        (403, "p", "ReplicaSet", True),
        (403, "p-node", None, False),
        (500, "p", None, False),
    ],
)
def test_a_pod_that_cannot_be_read(api, status, name, watched, is_evicted):
    async def refuse(_):
        return refusal(status)

    api.handlers[POD.format(name)], api.bodies[EVICTION.format(name)] = refuse, {}
    evictor = evictor_of(api, *([reduce_pod(pod_of(watched), ())] if watched else []))
    with contextlib.suppress(ActionError):
        asyncio.run(evictor.evict(Workload("pod", ("ns", name, ""))))
    assert bool(api.writes) == is_evicted


def test_a_pod_of_that_name_on_another_node_is_spared(api):
    api.bodies |= {POD.format("p"): pod_of("StatefulSet", node="other"), EVICTION.format("p"): {}}
    asyncio.run(evictor_of(api).evict(Workload("pod ns/p", ("ns", "p", ""))))
    assert api.writes == []


def test_beside_dynamic_mig_a_gpu_without_slices_is_reset(fast_node, api):
    for start in (2, 4):
        fast_node.machine.remove_slice("0", start)
    devices = {
        f"gpu-{gpu['minor']}-mig-1g10gb-19-{start}": {"parentUUID": gpu["uuid"]}
        for gpu in (fast_node.gpu(0), fast_node.gpu(1))
        for start in range(7)
    }
    api.offer(devices, sharedCounters=[{"name": "gpu-0"}])
    api.serve_rules()
    fast_node.serve()
    request = fast_node.ask(RESET)
    reply = request.reply()
    assert (reply.succeeded, fast_node.gpu()["resets"], api.rules) == (True, 1, {}), reply
    assert "taint 7 DRA devices of the Kubernetes node node" in request.said


def test_a_fence_that_is_always_removed_at_once_ends_the_wait(fast_node, api):
    async def drop_patches(request):
        fast_node.clock.advance(0.3)
        return web.json_response(api.node) if request.method == "PATCH" else None

    api.handlers[f"{NODES}/node"] = drop_patches
    fast_node.serve()
    request = fast_node.ask(ResetRequest(("0",), wait=0))
    assert ("its fence was removed" in request.reply().message, fast_node.gpu()["resets"]) == (
        True,
        0,
    )
