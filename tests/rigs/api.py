"""An API server's socket, for the faults and versions that a real one will not show."""

import asyncio
import contextlib
import json
import threading

from aiohttp import web
from aiohttp.test_utils import RawTestServer

REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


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
