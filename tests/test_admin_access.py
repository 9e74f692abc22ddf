"""DRA claims with admin access, which look at a GPU without holding it."""

import json
import re

import pytest
from aiohttp import web

from rigs.agent import wait_for
from rigs.api import FakeCluster, refusal
from rigs.scheduled import NVIDIA, dra, owners, unresolved

CLAIMS = "/apis/resource.k8s.io/v1/namespaces/ns/resourceclaims/"
ALLOCATED, SHARE = "gpuwarden_device_allocated", "gpuwarden_owner_share_ratio"


@pytest.fixture
def api(tmp_path, monkeypatch):
    with FakeCluster(tmp_path, monkeypatch).in_background() as api:
        yield api


@pytest.fixture
def give(api, kubelet_pods, repair_node):
    """Gives a pod a claim of its own name on whole GPUs: `held` plainly, `watched` as an admin."""
    repair_node.machine.create("h100*2")
    repair_node.variables |= {"GPUWARDEN_KUBELET_SOCKET": kubelet_pods.socket, "NODE_NAME": "node"}

    def give(name, held=(), watched=()):
        names = {index: f"gpu-{repair_node.gpu(index)['minor']}" for index in (*held, *watched)}
        results = [
            {"driver": NVIDIA, "pool": "pool", "device": device}
            | ({"adminAccess": True} if index in watched else {})
            for index, device in names.items()
        ]
        api.bodies[CLAIMS + name] = {"status": {"allocation": {"devices": {"results": results}}}}
        kubelet_pods.give(name, dra(name, *names.values()))

    return give


def allocated(scrape):
    return {each.labels["gpu"]: each.value for each in scrape.find(ALLOCATED)}


def about_admin_access(repair_node):
    findings = json.loads(repair_node.run("doctor", "--json").stdout)["findings"]
    (found,) = (each for each in findings if re.search("admin ?access", each["text"], re.I))
    return found


def refuse(api, name, code):
    async def handler(_request):
        return refusal(code)

    api.handlers[CLAIMS + name] = handler


def test_it_makes_no_owner_and_takes_no_share(repair_node, api, give):
    give("exporter", watched=[0, 1])
    give("tenant", held=[0])
    agent = repair_node.serve("--kubeconfig", api.kubeconfig)
    scrape = agent.until(owners)
    assert owners(scrape) == [("tenant", "0", "")]
    scrape = agent.until(lambda found: allocated(found) == {"0": 1, "1": 0})
    assert (scrape.find(SHARE), unresolved(scrape)) == ([], {})
    finding = about_admin_access(repair_node)
    assert (finding["level"], finding["text"].endswith(": ns/exporter")) == ("ok", True)


def test_it_goes_by_the_device_within_a_claim(repair_node, api, give):
    give("mixed", held=[1], watched=[0])
    scrape = repair_node.serve("--kubeconfig", api.kubeconfig).until(owners)
    assert owners(scrape) == [("mixed", "1", "")]


def test_a_claim_that_cannot_be_read_yet_is_in_doubt_and_holds_no_other_up(repair_node, api, give):
    give("tenant", held=[0])
    agent = repair_node.serve("--kubeconfig", api.kubeconfig)
    agent.until(owners)
    refuse(api, "validator", 500)
    give("validator", watched=[1])
    scrape = agent.until(lambda found: allocated(found) == {"0": 1})
    assert (owners(scrape), unresolved(scrape)) == ([("tenant", "0", "")], {"unconfirmed": 1})
    give("sharer", held=[0])
    scrape = agent.until(lambda found: len(owners(found)) == 2)
    assert [pod for pod, _, _ in owners(scrape)] == ["sharer", "tenant"]


def test_it_stays_no_owner_once_its_allocation_has_ended(repair_node, api, give):
    calls = []

    async def deallocated(request):
        calls.append(request)
        return web.json_response({"status": {}})

    give("validator", watched=[1])
    agent = repair_node.serve("--kubeconfig", api.kubeconfig)
    agent.until(lambda found: allocated(found) == {"0": 0, "1": 0})
    api.handlers[CLAIMS + "validator"] = deallocated
    wait_for(lambda: len(calls) > 1)
    assert allocated(agent.scrape()) == {"0": 0, "1": 0}


@pytest.mark.parametrize("code", [None, 403, 503], ids=["no API", "no right", "never answered"])
def test_doctor_warns_where_claims_cannot_be_read(repair_node, api, give, code):
    for name in ("exporter", "tenant"):
        refuse(api, name, code)
    give("exporter", watched=[0, 1])
    agent = repair_node.serve(*(("--kubeconfig", api.kubeconfig) if code else ()))
    agent.until(lambda found: len(owners(found)) == 2)
    finding = about_admin_access(repair_node)
    assert (finding["level"], "dra.enabled" in finding["remedy"]) == ("note", True)
    give("tenant", held=[0])
    agent.until(lambda found: len(owners(found)) == 3)
    finding = about_admin_access(repair_node)
    assert finding["level"] == "problem"
    assert [each.rpartition(": ")[2] for each in finding["steps"]] == ["ns/exporter, ns/tenant"]


@pytest.mark.parametrize("with_agent", [True, False])
def test_a_reset_neither_waits_for_it_nor_evicts_its_pod(
    repair_node, api, give, kubelet_pods, with_agent
):
    evicted = []

    async def evict(request):
        evicted.append((await request.json())["metadata"]["name"])
        kubelet_pods[:] = [pod for pod in kubelet_pods if b"tenant" not in pod]
        return web.json_response({})

    give("exporter", watched=[0, 1])
    give("tenant", held=[0])
    for name in ("exporter", "tenant"):
        api.handlers[f"/api/v1/namespaces/ns/pods/{name}/eviction"] = evict
    repair_node.variables["GPUWARDEN_KUBECONFIG"] = api.kubeconfig
    if with_agent:
        repair_node.serve()
    done = repair_node.run("reset", "0", "--yes", "--evict", "--wait", "15s")
    assert (done.returncode, evicted) == (0, ["tenant"]), done.stdout + done.stderr
