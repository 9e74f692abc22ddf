"""The cordon, eviction and the DRA driver in a reset, against a stand-in for the API server."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from gpuwarden.integrations.kubernetes.fence import PodEvictor
from gpuwarden.model.control import ResetRequest
from gpuwarden.repair.context import Workload
from rigs.agent import wait_for
from rigs.api import FakeApi, refusal
from rigs.scheduled import plugin
from rigs.slurm import write

NODE = "/api/v1/nodes/node"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
EVICTION = "/api/v1/namespaces/ns/pods/{}/eviction"
ANNOTATION = "gpuwarden/cordoned-for"
RESET = ResetRequest(("0",))


@pytest.fixture
def api(tmp_path, monkeypatch, fast_node, kubelet_pods):
    """An API server that applies patches to its one node, which is `api.node`."""
    api = FakeApi(tmp_path, monkeypatch)
    api.node = api.bodies[NODE] = {"metadata": {"annotations": {}}, "spec": {}}

    async def patch(request):
        if request.method == "PATCH" and not (api.forbidden or "dryRun" in request.query):
            body = await request.json()
            for part, changes in (
                (api.node["metadata"]["annotations"], body["metadata"]["annotations"]),
                (api.node["spec"], body["spec"]),
            ):
                part.update(changes)
                for key in [key for key, value in part.items() if value is None]:
                    del part[key]

    api.handlers[NODE] = patch
    fast_node.variables |= {"GPUWARDEN_KUBELET_SOCKET": kubelet_pods.socket, "NODE_NAME": "node"}
    fast_node.variables["GPUWARDEN_KUBECONFIG"] = api.kubeconfig
    with api.in_background():
        yield api
        fast_node.stop()


def cordon(api):
    return api.node["spec"].get("unschedulable"), api.node["metadata"]["annotations"]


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


def publish_dra_devices(api, **more):
    spec = {"pool": {"name": "node", "resourceSliceCount": 1}, **more}
    api.list(SLICES, {"metadata": {"uid": "1"}, "spec": spec})


def test_the_node_is_cordoned_for_as_long_as_the_reset_takes(fast_node, api):
    assert "cordon the Kubernetes node node" in fast_node.run("reset", 0, "--dry-run").stdout
    assert cordon(api) == (None, {})
    request = waiting_reset(fast_node)
    assert cordon(api) == (True, {ANNOTATION: "reset of GPU 0"})
    assert fast_node.journal()["fences"] == ["cordon"]
    let_it_finish(fast_node, request)
    assert (cordon(api), fast_node.journal()["fences"]) == ((None, {}), [])


def test_a_cancelled_reset_lifts_its_cordon(fast_node, api):
    request = waiting_reset(fast_node)
    request.cancel()
    assert "cancelled" in request.reply().message
    assert (cordon(api), fast_node.gpu()["changes"]) == ((None, {}), 0)


def test_an_operators_cordon_stays(fast_node, api):
    api.node["spec"]["unschedulable"] = True
    let_it_finish(fast_node, waiting_reset(fast_node))
    assert cordon(api) == (True, {})


def test_it_cordons_again_when_the_operator_uncordons_meanwhile(fast_node, api):
    api.node["spec"]["unschedulable"] = True
    request = waiting_reset(fast_node)
    api.node["spec"].clear()
    let_it_finish(fast_node, request)
    stages = [line[:3] for line in request.said]
    assert request.said.index("cordon the Kubernetes node node") < stages.index("3/7")
    assert cordon(api) == (None, {})


def test_a_cordon_of_an_earlier_release_is_lifted_once_the_api_server_allows_it(fast_node, api):
    api.node["spec"]["unschedulable"] = True
    api.node["metadata"]["annotations"][ANNOTATION] = "reset of GPU 0"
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
        del api.bodies[NODE]
    elif words == "manages MIG":
        publish_dra_devices(api, sharedCounters=[{"name": "gpu-0"}])
    else:
        api.forbidden = True
    done = fast_node.run("reset", 0, "--yes")
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert (cordon(api), fast_node.gpu()["changes"]) == ((None, {}), 0)


@pytest.mark.parametrize("has_dra_driver", [False, True])
def test_with_its_own_plugin_it_cordons_only_beside_a_dra_driver(fast_node, api, has_dra_driver):
    if has_dra_driver:
        publish_dra_devices(api)
    request = waiting_reset(fast_node, "--device-plugin", "--device-plugin-dir", fast_node.hooks)
    assert bool(cordon(api)[0]) == has_dra_driver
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


@pytest.mark.parametrize("status", [200, 404, 409])
def test_an_eviction_spares_a_new_pod_of_the_same_name(api, status):
    bodies = []

    async def evict(request):
        bodies.append(await request.json())
        return refusal(status)

    api.handlers[EVICTION.format("p")] = evict
    evictor = PodEvictor(SimpleNamespace(has_api=True, kubeconfig=api.kubeconfig))
    asyncio.run(evictor.evict(Workload("pod ns/p", ("ns", "p", "uid-1"))))
    assert [each["deleteOptions"] for each in bodies] == [{"preconditions": {"uid": "uid-1"}}]
