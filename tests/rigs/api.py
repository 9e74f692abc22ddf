"""An API server's socket, for the faults and versions that a real one will not show."""

import asyncio
import contextlib
import itertools
import json
import threading
import time
from email.utils import formatdate

from aiohttp import web
from aiohttp.test_utils import RawTestServer

REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
NODES = "/api/v1/nodes"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/gpuwarden/leases"
PAUSE = "/api/v1/namespaces/gpuwarden/configmaps/gpuwarden-pause"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
REPAIRS = "/apis/gpuwarden.io/v1/gpurepairs"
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
            await response.write(_line(*event))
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
        server = RawTestServer(self.handle, host="127.0.0.1")
        # An access log would land in the log of an agent in this process.
        await server.start_server(access_log=None)
        async with server:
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
        self.has_taint_gate, self.repairs = True, None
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

    def serve_repairs(self):
        """Serve the resource GpuRepair. See `FakeRepairs`."""
        self.repairs = FakeRepairs()
        return self.repairs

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
        if self.repairs and request.path.startswith(REPAIRS) and not self.forbidden:
            return await self.repairs.handle(request)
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


class FakeRepairs:
    """The GpuRepair objects, with a clock of their own. A test may call it from its own thread."""

    def __init__(self):
        self.objects = {}
        # How many seconds the server's clock is ahead.
        self.ahead = 0
        self.has_selectable_fields = True
        # Given each request and the function that answers it, it returns the response.
        self.intercept = lambda request, answer: answer()
        # Each is a type and an object. Its number, from 1, is that object's resource version.
        self.events = []
        self._lock, self._watch_epoch = threading.RLock(), 0

    def time(self, ago=0):
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + self.ahead - ago))

    def create(self, name, action="Reset", *, age=0, status=None, **spec):
        body = {"metadata": {"name": name}, "spec": {"nodeName": "node", "action": action} | spec}
        return self._add(body | ({"status": status} if status else {}), age)

    def delete(self, name):
        with self._lock:
            self._announce("DELETED", self.objects.pop(name))

    def change(self, name, patch):
        with self._lock:
            merge_patch(self.objects[name], patch)
            self._announce("MODIFIED", self.objects[name])

    def status(self, name):
        with self._lock:
            return dict(self.objects[name].get("status", {}))

    def history(self, name):
        """List the statuses that an object has had."""
        bodies = (body for kind, body in [*self.events] if kind == "MODIFIED")
        return [each.get("status", {}) for each in bodies if each["metadata"]["name"] == name]

    def expire_watches(self):
        """Make every watcher list again."""
        self._watch_epoch += 1

    async def handle(self, request):
        if request.query.get("fieldSelector") and not self.has_selectable_fields:
            return refusal(400, "field label not supported: spec.nodeName")
        if "watch" in request.query:
            return await self._watch(request)
        body = await request.json() if request.method != "GET" else {}
        with self._lock:
            return self._dated(self.intercept(request, lambda: self._answer(request, body)))

    def _add(self, body, age=0):
        with self._lock:
            body["metadata"] |= {"uid": f"r{len(self.events)}", "creationTimestamp": self.time(age)}
            self.objects[body["metadata"]["name"]] = body
            self._announce("ADDED", body)
            return body

    def _announce(self, kind, body):
        body["metadata"]["resourceVersion"] = str(len(self.events) + 1)
        self.events.append((kind, json.loads(json.dumps(body))))

    def _dated(self, response):
        response.headers["Date"] = formatdate(time.time() + self.ahead, usegmt=True)
        return response

    def _answer(self, request, body):
        name, _, part = request.path.removeprefix(REPAIRS).strip("/").partition("/")
        if request.method == "POST":
            body.pop("status", None)
            prefix = body["metadata"].get("generateName")
            name = body["metadata"].setdefault("name", f"{prefix}{len(self.events)}")
            return refusal(409) if name in self.objects else web.json_response(self._add(body))
        if not name:
            items = [each for each in self.objects.values() if _is_selected(request, each)]
            metadata = {"resourceVersion": str(len(self.events))}
            return web.json_response({"metadata": metadata, "items": items})
        if (found := self.objects.get(name)) is None:
            return refusal(404)
        expected = body.get("preconditions") or body.get("metadata") or {}
        if any(expected.get(e) not in (None, found["metadata"][e]) for e in _PRECONDITIONS):
            return refusal(409)
        if request.method == "DELETE":
            self.delete(name)
        elif request.method == "PATCH":
            assert part == "status"
            self.change(name, {"status": body["status"]})
        return web.json_response(found)

    async def _watch(self, request):
        sent, epoch = int(request.query["resourceVersion"]), self._watch_epoch
        response = self._dated(web.StreamResponse())
        await response.prepare(request)
        while epoch == self._watch_epoch:
            for kind, body in self.events[sent:]:
                sent += 1
                if _is_selected(request, body):
                    await response.write(_line(kind, body))
            await asyncio.sleep(0.02)
        await response.write(_line("ERROR", {"code": 410}))
        return response


def _is_selected(request, body):
    selector = request.query.get("fieldSelector")
    return not selector or selector == f"spec.nodeName={body['spec']['nodeName']}"


def _line(kind, body):
    return json.dumps({"type": kind, "object": body}).encode() + b"\n"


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
