"""An API server's socket, for the faults and versions that a real one will not show."""

import asyncio
import contextlib
import itertools
import json
import threading

from aiohttp import web
from aiohttp.test_utils import RawTestServer

REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
NODES = "/api/v1/nodes"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/gpuwarden/leases"
PAUSE = "/api/v1/namespaces/gpuwarden/configmaps/gpuwarden-pause"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
TAINT = "gpuwarden/fenced"
_PRECONDITIONS = ("uid", "resourceVersion")


def refusal(code, message="no"):
    return web.json_response({"kind": "Status", "code": code, "message": message}, status=code)


class FakeApi:
    """An API server on loopback that serves `bodies`, and records `writes` and `queries`."""

    def __init__(self, folder, monkeypatch):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "127.0.0.1")
        self.writes = []
        self.kubeconfig = folder / "kubeconfig"
        self.bodies, self.queries, self.forbidden = {}, [], False
        self.events = asyncio.Queue()
        # By path, a handler that goes first. It returns None to leave a request to the others.
        self.handlers = {}
        self.bodies[REVIEWS], self.denied_verbs = {}, set()

    def issue_token(self, token):
        self.token = token
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": self.url}}],
            "users": [{"name": "c", "user": {"token": token}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def list(self, path, *items):
        self.bodies[path] = {"metadata": {"resourceVersion": "1"}, "items": items}

    async def handle(self, request):
        self.queries.append(dict(request.query))
        if request.path in self.handlers:
            response = await self.handlers[request.path](request)
            if response is not None:
                return response
        code = 401 if request.headers["Authorization"] != f"Bearer {self.token}" else None
        code = code or (403 if self.forbidden else None if request.path in self.bodies else 404)
        if code:
            return refusal(code)
        if request.path == REVIEWS:
            asked = (await request.json())["spec"]["resourceAttributes"]
            return web.json_response(
                {"status": {"allowed": asked["verb"] not in self.denied_verbs}}
            )
        if "watch" in request.query and "watch" in self.denied_verbs:
            return refusal(403)
        if request.method != "GET":
            self.writes.append((request.path, request.content_type, await request.json()))
        if "watch" not in request.query:
            return web.json_response(self.bodies[request.path])
        response = web.StreamResponse()
        await response.prepare(request)
        while event := await self.events.get():
            await response.write(
                json.dumps({"type": event[0], "object": event[1]}).encode() + b"\n"
            )
            if event[0] == "ERROR":
                break
        return response

    @contextlib.contextmanager
    def in_background(self):
        """Serve from a thread, for a test without an event loop."""
        started, stop = threading.Event(), threading.Event()

        async def serve():
            async with self.running(asyncio.Event().wait):
                started.set()
                await asyncio.to_thread(stop.wait)

        thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
        thread.start()
        started.wait()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    @contextlib.asynccontextmanager
    async def running(self, run):
        async with RawTestServer(self.handle, host="127.0.0.1") as server:
            self.url = f"http://127.0.0.1:{server.port}"
            self.issue_token("first")
            task = asyncio.create_task(run())
            try:
                yield
            finally:
                task.cancel()
                await asyncio.wait([task])


class FakeCluster(FakeApi):
    """Also stores what is written to nodes, Leases and DeviceTaintRules, as a real server does."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        self.collections = {NODES: {}, LEASES: {}}
        self.has_taint_gate = True
        # Pairs of a method and the last word of a collection's path.
        self.refused = set()
        self.requests, self.peers = [], set()
        self._versions = map(str, itertools.count(1))
        self.node = self.add_node("node")

    def add_node(self, name):
        return self.store(NODES, {"metadata": {"name": name}, "spec": {}})

    def store(self, path, body):
        body["metadata"].setdefault("uid", f"uid-{next(self._versions)}")
        body["metadata"]["resourceVersion"] = next(self._versions)
        self.collections[path][body["metadata"]["name"]] = body
        return body

    def serve_rules(self, version="v1alpha3"):
        self.rules = self.collections[f"/apis/resource.k8s.io/{version}/devicetaintrules"] = {}

    def offer(self, devices, **more):
        """Publish a DRA driver's devices, given as their attributes by name."""
        listed = [
            {"name": name, "attributes": {key: {"string": text} for key, text in facts.items()}}
            for name, facts in devices.items()
        ]
        spec = {"pool": {"name": "node", "resourceSliceCount": 1}, "devices": listed, **more}
        self.list(SLICES, {"metadata": {"uid": "1"}, "spec": spec})

    @property
    def tainted_devices(self):
        return sorted(each["spec"]["deviceSelector"]["device"] for each in [*self.rules.values()])

    @property
    def taints(self):
        return [each["key"] for each in self.node["spec"].get("taints") or ()]

    @property
    def annotations(self):
        return self.node["metadata"].get("annotations", {})

    @property
    def places(self):
        leases = [*self.collections[LEASES].items()]
        return sorted(each["spec"]["holderIdentity"] for name, each in leases if "-place-" in name)

    async def handle(self, request):
        self.requests.append((request.method, request.path))
        self.peers.add(request.transport.get_extra_info("peername"))
        path, _, name = request.path.rpartition("/")
        path, name = (path, name) if path in self.collections else (request.path, None)
        if (request.method, path.rpartition("/")[2]) in self.refused:
            return refusal(403)
        if self.forbidden or not (
            path in self.collections or (request.method, path) == ("POST", SLICES)
        ):
            return await super().handle(request)
        if request.path in self.handlers:
            response = await self.handlers[request.path](request)
            if response is not None:
                return response
        return await self.answer(request, path, name)

    async def answer(self, request, path, name=None):
        body = await request.json() if request.method != "GET" else {}
        if path == SLICES:
            assert request.query["dryRun"] == "All"
            if not self.has_taint_gate:
                del body["spec"]["devices"][0]["taints"]
            return web.json_response(body)
        objects = self.collections[path]
        if request.method == "POST":
            is_taken = body["metadata"]["name"] in objects
            return refusal(409) if is_taken else web.json_response(self.store(path, body))
        if name is None:
            key, value = request.query["labelSelector"].split("=")
            found = [e for e in objects.values() if e["metadata"]["labels"].get(key) == value]
            return web.json_response({"items": found})
        if (found := objects.get(name)) is None:
            return refusal(404)
        expected = body.get("preconditions") or body.get("metadata") or {}
        if any(expected.get(e) not in (None, found["metadata"][e]) for e in _PRECONDITIONS):
            return refusal(409)
        if request.method == "DELETE":
            del objects[name]
        elif request.method == "PATCH" and "dryRun" not in request.query:
            merge_patch(found, body)
            self.store(path, found)
        return web.json_response(found)


def merge_patch(into, patch):
    for key, value in patch.items():
        if isinstance(value, dict):
            merge_patch(into.setdefault(key, {}), value)
        elif value is None:
            into.pop(key, None)
        else:
            into[key] = value


@contextlib.contextmanager
def cluster_for(node, kubelet_pods, monkeypatch):
    """Serve a cluster in the background, and point the agents of a RepairNode at it."""
    api = FakeCluster(node.folder, monkeypatch)
    node.variables |= {"GPUWARDEN_KUBELET_SOCKET": kubelet_pods.socket, "NODE_NAME": "node"}
    node.variables["GPUWARDEN_KUBECONFIG"] = api.kubeconfig
    with api.in_background():
        yield api
        node.stop()
