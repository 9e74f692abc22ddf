"""The life of a quarantine while pods keep coming, whoever hands out the two GPUs."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from cluster import NODE
from gpuwarden.repair.procedure import FENCE_DELAY
from plugins import DRA_API
from rigs.agent import wait_for

LEASES = "/apis/coordination.k8s.io/v1/namespaces/gpuwarden/leases"
RULES = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"
_ENDED = ("Succeeded", "Failed")


def is_tainted(cluster):
    taints = cluster.call("GET", f"/api/v1/nodes/{NODE}")["spec"].get("taints", ())
    return any(each["key"] == "gpuwarden/fenced" for each in taints)


def tainted_devices(cluster):
    return {e["spec"]["deviceSelector"]["device"] for e in cluster.call("GET", RULES)["items"]}


def places(cluster):
    found = cluster.call("GET", f"{LEASES}?labelSelector=gpuwarden/lease%3Dplace")["items"]
    return sorted(each["spec"]["holderIdentity"] for each in found)


class Submitter:
    """Keeps more short pods going than there are GPUs, and notes where the scheduler puts them."""

    def __init__(self, cluster, pods, request):
        self._cluster, self._pods, self._request = cluster, pods, request
        # For each ResourceClaim its device. Under a device plugin, for each pod the node.
        self.placed = {}
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor()

    def __enter__(self):
        self._running = self._pool.submit(self._run)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._running.result()
        self._pool.shutdown()
        self._pods.delete_all()  # while the DRA driver is still there to release their claims

    def on(self, place):
        return {name for name, where in dict(self.placed).items() if where == place}

    def _run(self):
        numbers = itertools.count()
        while not self._stop.wait(0.25):
            pods = self._pods.all()
            if sum(pod["status"]["phase"] not in _ENDED for pod in pods) < 4:
                self._pods.create(f"short-{next(numbers)}", seconds=2, **self._request)
            self.placed |= {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in pods}
            for claim in self._cluster.call("GET", f"{DRA_API}/resourceclaims")["items"]:
                if allocation := claim["status"].get("allocation"):
                    (result,) = allocation["devices"]["results"]
                    self.placed[claim["metadata"]["name"]] = result["device"]


def go_through_a_quarantine(cluster, pods, node, **request):
    """`request` is how a pod asks for a GPU. With a claim, only the bad GPU may be fenced."""
    verifying, has_rules = node.folder / "verifying", "claim" in request
    body = f"touch {verifying}; while [ -e {verifying} ]; do sleep 0.1; done"
    options = ("--quarantine", "--auto-reset", "--interval", "1s")
    options += ("--verify-command", node.script(node.folder / "verify", body))
    agent = node.serve(*options)

    def until(condition):
        return wait_for(condition, lambda: agent.log)

    def place_of(gpu):
        return f"gpu-{node.gpu(gpu)['minor']}" if has_rules else NODE

    def fenced():
        return tainted_devices(cluster) | ({NODE} if is_tainted(cluster) else set())

    def break_gpu(gpu, xid):
        """Return what had been put on the GPU when its fence took effect."""
        began = time.monotonic()
        node.machine.fault(str(gpu), f"xid={xid}")
        until(lambda: place_of(gpu) in fenced())
        print(f"XID {xid} was fenced after {time.monotonic() - began:.1f} s")
        time.sleep(FENCE_DELAY)
        return work.on(place_of(gpu))

    def wait_for_a_pod_on(gpu):
        earlier = {pod["metadata"]["name"] for pod in pods.all() if "nodeName" in pod["spec"]}
        agent.until(lambda e: {o.labels["pod"] for o in owners(e, gpu=gpu)} - earlier)

    def owners(scrape, **labels):
        return scrape.find("gpuwarden_owner_info", source="kubelet", **labels)

    pods.create("long", seconds=8, **request)
    (owner,) = owners(agent.until(owners))
    bad = int(owner.labels["gpu"])
    neighbour = 1 - bad
    with Submitter(cluster, pods, request) as work:
        before = break_gpu(bad, 48)
        assert (fenced(), places(cluster), node.gpu(bad)["resets"]) == ({place_of(bad)}, [NODE], 0)
        if has_rules:
            wait_for_a_pod_on(neighbour)
        until(verifying.exists)
        assert (work.on(place_of(bad)), fenced()) == (before, {place_of(bad)})
        verifying.unlink()
        wait_for_a_pod_on(bad)
        until(lambda: not (fenced() or places(cluster)))

        before = break_gpu(bad, 64)
        agent.stop()
        agent = node.serve(*options)
        break_gpu(neighbour, 48)
        until(verifying.exists)
        verifying.unlink()
        agent.until(lambda e: e.value("gpuwarden_resets_total", result="success"))
        if has_rules:
            wait_for_a_pod_on(neighbour)
        else:
            time.sleep(2)
        assert (work.on(place_of(bad)), fenced()) == (before, {place_of(bad)})
        phases = {pod["metadata"]["name"]: pod["status"]["phase"] for pod in pods.all()}
        assert (phases["long"], "Failed" in phases.values()) == ("Succeeded", False)

    assert [node.gpu(gpu)["resets"] for gpu in (bad, neighbour)] == [1, 1]
    assert node.run("health", "clear", bad).returncode == 0
    until(lambda: not (fenced() or places(cluster)))
