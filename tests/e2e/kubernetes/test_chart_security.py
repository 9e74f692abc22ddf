"""What the chart's roles and admission policy let a token do, on a real API server.

The nodes are made up, and each token is one that the API server issues for a pod on such a node.
"""

import asyncio
import json
import time

import pytest

from chart import NAME, NAMESPACE, Release
from cluster import HOME, IMAGE
from fencing import LEASES, RULES, places
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.evictor import PodEvictor
from gpuwarden.integrations.kubernetes.pods import watch_pods
from gpuwarden.model.devices import Gpu
from gpuwarden.model.fencing import Limit, Scope
from gpuwarden.repair.context import Workload
from plugins import DRA_API, DRIVER
from rigs.agent import until, wait_for
from rigs.kubernetes_parts import parts_for

ON = {"enabled": True}
OWN, OTHER, CORDONED, LONG = "own", "own.other", "cordoned", "long." * 14 + "name"
NODES, PODS = "/api/v1/nodes", "/api/v1/namespaces/default/pods"
EVENTS, SLICES = "/api/v1/namespaces/default/events", f"{DRA_API}/resourceslices"
REPAIRS = "/apis/gpuwarden.io/v1/gpurepairs"
FENCE = {"key": "gpuwarden/fenced", "effect": "NoSchedule"}
ADMINS = {"key": "maintenance", "effect": "NoSchedule"}
PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
MADE_UP = {"made-up": "true"}


def pod(name, node, account="default"):
    spec = {"nodeName": node, "serviceAccountName": account, "terminationGracePeriodSeconds": 0}
    spec["containers"] = [{"name": "main", "image": IMAGE}]
    return {"metadata": {"name": name, "labels": MADE_UP}, "spec": spec}


def lease(name, holder=OWN, label=None, kind="place", **metadata):
    labels = MADE_UP | {"gpuwarden/node": label or holder, "gpuwarden/lease": kind}
    metadata |= {"name": f"gpuwarden-{name}", "labels": labels}
    return {"metadata": metadata, "spec": {"holderIdentity": holder}}


def rule(node=OWN, name=None, taint=FENCE, **selector):
    selector = {"driver": DRIVER, "pool": node, "device": "gpu-7"} | selector
    labels = MADE_UP | {"gpuwarden/node": node}
    metadata = {"name": name or f"gpuwarden.{node}.gpu-7", "labels": labels}
    return {"metadata": metadata, "spec": {"deviceSelector": selector, "taint": taint}}


def resource_slice(node):
    spec = {"driver": DRIVER, "nodeName": node}
    spec["pool"] = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec["devices"] = [{"name": "gpu-0", "attributes": {"uuid": {"string": "GPU-0"}}}]
    return {"metadata": {"generateName": "slice-"}, "spec": spec}


def event(kind, name, host=OWN, label=OWN):
    about = {"kind": kind, "name": name} | (
        {"uid": name} if kind == "Node" else {"namespace": "default"}
    )
    metadata = {"generateName": "event-", "labels": {"gpuwarden/node": label} if label else {}}
    source = {"component": "gpuwarden", "host": host}
    return {"metadata": metadata, "involvedObject": about, "source": source}


def eviction(name, label=OWN):
    metadata = {"name": name, "labels": {"gpuwarden/node": label} if label else {}}
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}
    return "POST", f"{PODS}/{name}/eviction", body


def repair(node, name="new", **more):
    spec = {"nodeName": node, "action": "Reset", "gpus": ["0"]} | more
    kind = {"apiVersion": "gpuwarden.io/v1", "kind": "GpuRepair"}
    return kind | {"metadata": {"name": name, "labels": MADE_UP}, "spec": spec}


def node(name=OWN, path="", **body):
    return "PATCH", f"{NODES}/{name}{path}", body


def condition(kind):
    return {"conditions": [{"type": kind, "status": "False", "reason": "Changed"}]}


def owner(name):
    return [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": "1"}]


CORDON = {"annotations": {"gpuwarden/cordoned-for": "a reset"}}
SUMMARY = {"annotations": {"gpuwarden/summary": "{}"}}
SUCCEEDED = {"status": {"phase": "Succeeded"}}
ALLOWED = [
    node(spec={"taints": [ADMINS, FENCE]}, metadata={"annotations": {"gpuwarden/fenced-for": "x"}}),
    node(spec={"unschedulable": True}, metadata=CORDON),
    node(metadata={"labels": {PLUGIN: "paused"}}),
    node(path="/status", metadata=SUMMARY),
    node(path="/status", status=condition("GPUUnhealthy")),
    ("POST", EVENTS, event("Node", OWN, label=None)),
    ("POST", EVENTS, event("Pod", "here")),
    eviction("here"),
    ("POST", LEASES, lease("place-92")),
    ("DELETE", f"{LEASES}/gpuwarden-place-90", None),
    ("POST", REPAIRS, repair(OWN, automatic=True)),
    ("PATCH", f"{REPAIRS}/{OWN}/status", SUCCEEDED),
    ("DELETE", f"{REPAIRS}/{OWN}", None),
]
# By the words of the refusal.
REFUSED = {
    "only its own node": [
        node(OTHER, spec={"taints": [ADMINS, FENCE]}),
        node(OTHER, metadata={"labels": {PLUGIN: "paused"}}),
        node(OTHER, "/status", metadata=SUMMARY),
        node(OTHER, "/status", status=condition("GPUUnhealthy")),
    ],
    "only the labels": [
        node(metadata={"labels": {"team": "a"}}),
        node(metadata={"labels": {"made-up": None}}),
        node(path="/status", metadata={"labels": {"made-up": "false"}}),
    ],
    "only the annotations": [node(metadata={"annotations": {"example.com/a": "b"}})],
    "only the taint": [
        node(spec={"taints": []}),
        node(spec={"taints": [ADMINS, FENCE | {"effect": "NoExecute"}]}),
    ],
    "only its own cordon": [node(spec={"unschedulable": True})],
    "only the condition": [
        node(path="/status", status=condition("Ready")),
        node(path="/status", status=condition("Other")),
    ],
    "this field": [
        node(spec={"providerID": "cloud://1"}),
        node(metadata={"ownerReferences": owner("gone")}),
        node(metadata={"finalizers": ["example.com/a"]}),
        node(path="/status", status={"capacity": {"nvidia.com/gpu": "8"}}),
    ],
    "in its own name": [("POST", EVENTS, event("Node", OWN, host=OTHER))],
    "events only about": [("POST", EVENTS, event(kind, OTHER)) for kind in ("Node", "Service")],
    "need the label": [
        eviction("there", label=None),
        ("POST", EVENTS, event("Pod", "there", label=None)),
    ],
    "pods of its own node": [eviction("there"), ("POST", EVENTS, event("Pod", "there"))],
    "its own Leases": [
        ("POST", LEASES, lease("place-92", OTHER, label=OWN)),
        ("POST", LEASES, lease("place-92", label=OTHER)),
        ("POST", LEASES, lease("place-92", kind="node")),
        ("POST", LEASES, lease("node-one-more", kind="node")),
        ("DELETE", f"{LEASES}/gpuwarden-place-91", None),
    ],
    "no finalizer": [
        ("POST", LEASES, lease("place-92", finalizers=["example.com/a"])),
        ("POST", LEASES, lease("place-92", ownerReferences=owner(OTHER))),
    ],
    "try out a ResourceSlice": [("POST", SLICES, resource_slice(OTHER))],
    "its own DeviceTaintRules": [
        ("PATCH", f"{RULES}/gpuwarden.{OTHER}.gpu-7", rule(name=f"gpuwarden.{OTHER}.gpu-7")),
        ("DELETE", f"{RULES}/gpuwarden.{OTHER}.gpu-7", None),
    ],
    "fence a GPU of its own node": [
        ("POST", RULES, rule(pool=OTHER)),
        ("POST", RULES, rule(pool=None)),
        ("POST", RULES, rule(driver="example.com")),
        ("POST", RULES, rule(taint=FENCE | {"effect": "NoExecute"})),
        ("POST", RULES, rule(name=f"gpuwarden.{OTHER}.gpu-0")),
    ],
    "own node's GpuRepairs": [
        ("POST", REPAIRS, repair(OTHER, automatic=True)),
        ("PATCH", f"{REPAIRS}/{OTHER}/status", SUCCEEDED),
        ("DELETE", f"{REPAIRS}/{OTHER}", None),
    ],
    "show an automatic repair": [("POST", REPAIRS, repair(OWN))],
}


def try_out(kubeconfig, method, path, body, is_dry_run=True):
    """Make a request, as a dry run unless it deletes. Return the refusal, or None."""

    async def ask():
        async with api.connect(kubeconfig) as client:
            kind = "strategic-merge" if path.startswith(NODES) and "status" in body else "merge"
            options = {"dryRun": "All"} if is_dry_run else {}
            if method == "PATCH":
                await client.patch(path, body, kind, **options)
            elif method == "POST":
                await client.create(path, body, **options)
            else:
                await client.delete(path)

    try:
        return asyncio.run(ask())
    except api.ApiError as error:
        return error


@pytest.fixture(scope="module")
def tokens(cluster):
    """Install the chart with no node to run on. Return a kubeconfig for each node's agent."""
    release, agents = Release(cluster), f"/api/v1/namespaces/{NAMESPACE}/pods"
    features = dict.fromkeys(("quarantine", "nodeEvents", "nodeCondition", "nodeSummary"), ON)
    features["repair"] = ON | {"requests": True, "evict": True}
    release.install(nodeSelector={"no": "node"}, **features)
    release.kubectl("wait", "--for=condition=Established", "crd/gpurepairs.gpuwarden.io")

    def issue(name, *binding):
        config = json.loads(cluster.kubeconfig("nobody").read_text())
        token = release.kubectl("create", "token", NAME, *binding).stdout
        config["users"][0]["user"] = {"token": token}
        (path := HOME / f"token-{name}.kubeconfig").write_text(json.dumps(config))
        return path

    found = {None: issue("unbound")}
    for name in (OWN, OTHER, CORDONED, LONG):
        spec = {"taints": [ADMINS], "unschedulable": name == CORDONED}
        metadata = {"name": name, "labels": MADE_UP | {PLUGIN: "true"}}
        status = {"conditions": [{"type": "Ready", "status": "True"}]}
        cluster.call("POST", NODES, {"metadata": metadata, "spec": spec, "status": status})
        cluster.call("POST", agents, pod(name, name, NAME))
        found[name] = issue(name, "--bound-object-kind=Pod", f"--bound-object-name={name}")
    for number, name in enumerate((OWN, OTHER)):
        cluster.call("POST", PODS, pod(("here", "there")[number], name))
        cluster.call("POST", LEASES, lease(f"place-9{number}", name))
        cluster.call("POST", REPAIRS, repair(name, name))
    cluster.call("POST", RULES, rule(OTHER))
    for words in ("only its own node", "pods of its own node"):  # a policy takes a second to load
        wait_for(lambda: words in str(try_out(found[OWN], *REFUSED[words][0])))  # noqa: B023
    yield found
    for path in (PODS, agents, LEASES, RULES, REPAIRS, NODES):
        cluster.call("DELETE", f"{path}?labelSelector=made-up")
    for path in (LEASES, SLICES):
        cluster.call("DELETE", path)
    release.uninstall()
    release.kubectl("delete", "crd/gpurepairs.gpuwarden.io")


@pytest.mark.parametrize("words", REFUSED)
def test_the_agents_token_cannot_touch_what_is_not_its_own(tokens, words):
    for request in REFUSED[words]:
        refusal = try_out(tokens[OWN], *request)
        assert words in str(refusal), request
        assert refusal.code == 422


def test_it_cannot_store_a_resource_slice(tokens):
    request = ("POST", SLICES, resource_slice(OWN))
    assert try_out(tokens[OWN], *request) is None
    assert "try out a ResourceSlice" in str(try_out(tokens[OWN], *request, is_dry_run=False))


def test_it_can_fence_a_cordoned_node_but_neither_lift_nor_claim_the_cordon(tokens):
    assert try_out(tokens[CORDONED], *node(CORDONED, spec={"taints": [ADMINS, FENCE]})) is None
    for change in ({"spec": {"unschedulable": None}}, {"metadata": CORDON}):
        assert "its own cordon" in str(try_out(tokens[CORDONED], *node(CORDONED, **change)))


def test_a_token_without_a_node_can_change_nothing(tokens):
    for request in ALLOWED:
        assert "the token names no node" in str(try_out(tokens[None], *request)), request


def test_the_token_can_do_what_the_agent_needs(tokens):
    for request in ALLOWED:
        assert try_out(tokens[OWN], *request) is None, request


def test_other_users_are_not_confined(cluster, tokens):
    for request in (node(OTHER, spec={"taints": []}), eviction("there")):
        assert try_out(cluster.kubeconfig("admin"), *request) is None


@pytest.mark.parametrize("name", [OWN, LONG], ids=["short name", "long name"])
def test_the_agents_own_fence_limit_and_evictions_pass(cluster, tokens, name):
    scope = Scope((Gpu(0, "GPU-0"),), reason="quarantine: GPU 0 has xid_48")
    cluster.call("POST", SLICES, resource_slice(name))
    victim = cluster.call("POST", PODS, pod("victim", name))["metadata"]["uid"]

    def rules():
        found = cluster.call("GET", RULES)["items"]
        return [each for each in found if each["spec"]["deviceSelector"]["pool"] == name]

    async def repair():
        parts = parts_for(tokens[name], time.monotonic, name)
        assert await parts.limiter.hold(Limit(5), scope) is None
        await parts.fence.apply(scope)
        assert (len(rules()), name in places(cluster)) == (1, True)
        evictor = PodEvictor(parts.limiter.settings, lambda: None)
        await evictor.evict(Workload("pod", ("default", "victim", victim)))
        await parts.fence.lift()
        await parts.limiter.release()

    asyncio.run(repair())
    assert (rules(), name in places(cluster)) == ([], False)
    assert victim not in json.dumps(cluster.call("GET", PODS))


def test_pods_are_listed_again_from_the_real_servers_cache(cluster, tokens, monkeypatch):
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.watch._WATCH_LIFETIME", 0.1)
    versions, read = [], api.Client.list

    async def noting(*arguments, **options):
        found = await read(*arguments, **options)
        versions.append(options.get("not_older_than"))
        return found

    async def watch_twice():
        task = asyncio.create_task(watch.run(cluster.kubeconfig("admin")))
        await until(lambda: len(versions) > 1)
        task.cancel()

    monkeypatch.setattr(api.Client, "list", noting)
    watch = watch_pods(OTHER, [], lambda: None)
    asyncio.run(watch_twice())
    assert (versions[0], int(versions[1]) > 0) == ("0", True)
    assert "there" in [each.name.name for each in watch.items.values()]


def test_the_roles_for_people_allow_their_job_and_nothing_else(cluster, tokens):
    release, role = Release(cluster), f"{NAME}.{NAMESPACE}"
    binding = ("on-call", "--user=on-call")

    def attempt(*arguments, body=None):
        return release.kubectl("--as=on-call", *arguments, text=json.dumps(body), check=False)

    def config_map(name):
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}

    release.kubectl(
        "create", "clusterrolebinding", *binding, f"--clusterrole={role}.request-repairs"
    )
    release.kubectl("create", "rolebinding", *binding, f"--role={role}.pause")
    apply = ("apply", "--server-side", "--validate=false", "--filename=-")
    try:
        wait_for(lambda: attempt(*apply, body=config_map("gpuwarden-pause")).returncode == 0)
        assert attempt("delete", "configmap/gpuwarden-pause", "--wait=false").stderr == ""
        assert OTHER in attempt("get", "nodes").stdout
        assert attempt(*apply, body=repair(OTHER, "asked")).stderr == ""
        patch = ("--type=merge", "--patch", json.dumps(SUCCEEDED))
        for done in (
            attempt("patch", "gpurepair/asked", "--subresource=status", *patch),
            attempt("label", "node", OTHER, "a=b"),
            attempt("get", "pods"),
            attempt(*apply, body=config_map(f"{NAME}-hooks")),
        ):
            assert "forbidden" in done.stderr, done.args
        assert attempt("delete", "gpurepair/asked").returncode == 0
    finally:
        release.kubectl("delete", "clusterrolebinding/on-call", "rolebinding/on-call")
