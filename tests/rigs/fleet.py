"""An API server as a user of `gpuwarden cluster` sees it, and the nodes on it."""

import json
from datetime import UTC, datetime
from email.utils import formatdate

from aiohttp import web

from rigs.agent import run
from rigs.api import NODES, REPAIRS, FakeApi, merge_patch, refusal

SUMMARY = "gpuwarden/summary"
# The server's clock, which is years behind that of the tests.
NOW = 1_700_000_000


def counts(total=8, **others):
    zero = dict.fromkeys(("unhealthy", "fenced", "repairing", "unknown"), 0)
    return zero | {"total": total, "healthy": total - max(others.values(), default=0)} | others


def summary_text(**changes):
    summary = {"version": 1, "time": NOW, "heartbeat_seconds": 120, "agent_version": "1.0"}
    summary |= {"namespace": "gpus", "takes_requests": True, "node_healthy": True}
    return json.dumps(summary | {"gpus": counts()} | changes)


class FakeFleet(FakeApi):
    """Has nodes, GpuRepairs and ConfigMaps. `agent` gives the statuses of a new request."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        self.nodes, self.repairs, self.config_maps = {}, {}, {}
        self.has_definition, self.page_size = True, 500
        self.requests, self.created, self.most_at_once = [], [], 0
        # A function of a request's method and path, which returns the status to refuse it with.
        self.refuses = lambda method, path: None
        self.agent = lambda spec: [{"phase": "Succeeded", "message": "done"}]
        self._statuses = {}

    def add_node(self, name, text=None, age=0, labels=None, **more):
        metadata = {"name": name, "annotations": {} if text is None else {SUMMARY: text}}
        metadata["labels"] = {"nvidia.com/gpu.present": "true"} if labels is None else labels
        self.nodes[name] = {"metadata": metadata, **more}
        if age is not None:
            self._note_write(name, "gpuwarden-summary", age)
        return self.nodes[name]

    def add_repair(self, name, node, gpus, phase):
        spec = {"nodeName": node, "action": "Reset", "gpus": gpus}
        self.repairs[name] = {"metadata": {"name": name}, "spec": spec, "status": {"phase": phase}}

    def run(self, *args, **variables):
        return run("cluster", *args, **{"KUBECONFIG": self.kubeconfig} | variables)

    def status(self):
        done = self.run("status", "--json")
        assert done.returncode == 0, done.stderr
        return {each["name"]: each for each in json.loads(done.stdout)["nodes"]}

    async def handle(self, request):
        self.requests.append((request.method, request.path))
        self.headers = request.headers
        code = self.refuses(request.method, request.path)
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            code = 401
        if code:
            return refusal(code)
        if request.path.startswith(NODES):
            body = await self._about_nodes(request, *request.path.split("/")[4:5])
        elif request.path.startswith(REPAIRS) and self.has_definition:
            body = await self._about_repairs(request, *request.path.split("/")[5:])
        elif "/configmaps/" in request.path:
            body = await self._about_pause(request, request.path.split("/")[4])
        else:
            body = self.bodies.get(request.path)
        if body is None:
            return refusal(404)
        return web.json_response(body, headers={"Date": formatdate(NOW, usegmt=True)})

    def _note_write(self, name, manager, age):
        when = datetime.fromtimestamp(NOW - age, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self.nodes[name]["metadata"]["managedFields"] = [{"manager": manager, "time": when}]

    async def _about_nodes(self, request, name=None):
        if request.method == "PATCH" and name in self.nodes:
            self.writes.append(await request.json())
            merge_patch(self.nodes[name], self.writes[-1])
            self._note_write(name, request.query["fieldManager"], 0)
        if name:
            return self.nodes.get(name)
        key, _, value = request.query.get("labelSelector", "").partition("=")
        found = [e for e in self.nodes.values() if e["metadata"]["labels"].get(key, "") == value]
        end = (start := int(request.query.get("continue", 0))) + self.page_size
        return {"items": found[start:end], "metadata": {"continue": str(end) * (end < len(found))}}

    async def _about_repairs(self, request, name=None):
        if request.method == "POST":
            body = await request.json()
            name = body["metadata"]["name"]
            self.repairs[name], self._statuses[name] = body, list(self.agent(body["spec"]))
            self.created.append(body["spec"])
            self.most_at_once = max(self.most_at_once, sum(map(bool, self._statuses.values())))
            return body
        if name is None:
            return {"items": list(self.repairs.values())}
        if request.method == "DELETE":
            return self.repairs.pop(name, None)
        if name in self.repairs and self._statuses.get(name):
            self.repairs[name]["status"] = self._statuses[name].pop(0)
        return self.repairs.get(name)

    async def _about_pause(self, request, namespace):
        if request.method == "PATCH":
            self.config_maps[namespace] = await request.json()
        if request.method == "DELETE":
            return self.config_maps.pop(namespace, None)
        return self.config_maps.get(namespace)
