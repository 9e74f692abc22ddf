"""A simulated node whose agents serve the GpuRepair objects of a stand-in for the API server."""

import contextlib

from gpuwarden.agent.repairs import queue
from gpuwarden.integrations.kubernetes import watch
from gpuwarden.integrations.kubernetes.repair_requests import service
from rigs.agent import wait_for
from rigs.api import cluster_for

FINAL = ("Succeeded", "Failed", "Cancelled", "Rejected", "Expired")


class Requests:
    def __init__(self, node, api):
        self.node, self.api, self.server = node, api, api.serve_repairs()
        self.create, self.delete = self.server.create, self.server.delete
        self.status = self.server.status

    def until(self, name, *phases, text=""):
        """Return the status once it has one of these phases, or else a final one, and `text`."""

        def look():
            status = self.status(name)
            return status.get("phase") in (phases or FINAL) and text in str(status) and status

        return wait_for(look, lambda: self.status(name))

    def answer(self, name, *args, **spec):
        """Create a request, and return its final phase and its message."""
        self.create(name, *args, **spec)
        status = self.until(name)
        return status["phase"], status["message"]

    def automatic(self, count=1):
        """Return the name of the last automatic repair, once there are that many."""

        def look():
            names = [name for name in [*self.server.objects] if name.startswith("auto-node-")]
            return len(names) == count and names[-1]

        return wait_for(look, lambda: self.server.objects)

    def occupy(self, load=0.5):
        """Start a process on GPU 0, or end it with a load of 0."""
        self.node.machine.load("0:2", load, **({"pid": 4_000_002} if load else {}))

    @property
    def resets(self):
        return self.node.gpu()["resets"]


@contextlib.contextmanager
def requests_for(node, kubelet_pods, monkeypatch):
    """Agents in this process also get short pauses."""
    monkeypatch.setattr(service, "PAUSE", 0.03)
    monkeypatch.setattr(queue, "_PAUSE", 0.05)
    monkeypatch.setattr(watch, "FIRST_RETRY", 0.05)
    node.variables["GPUWARDEN_REPAIR_REQUESTS"] = "true"
    with cluster_for(node, kubelet_pods, monkeypatch) as api:
        yield Requests(node, api)
