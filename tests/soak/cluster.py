"""Stand-ins for the kubelet, and for as much of the API server as a reset needs."""

import asyncio
import contextlib
import json
from collections import deque
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from aiohttp import web

from gpuwarden.sim import kubelet
from rigs.api import merge_patch
from soak.truth import Pod


class Kubelet:
    """A kubelet that can answer late, and restart with an incomplete list of pods."""

    def __init__(self, socket: Path, pods: Callable[[], list[Pod]]) -> None:
        self.socket = socket
        # An answer takes this long, and is that old when it comes.
        self.lag = 0.0
        # While it starts, the only pods that it knows of.
        self.known: set[Pod] | None = None
        self.last_answers: deque[list[Pod]] = deque(maxlen=3)
        self._pods = pods
        self._running = contextlib.AsyncExitStack()

    async def start(self) -> None:
        methods = {"/v1.PodResourcesLister/List": self._list}
        await self._running.enter_async_context(kubelet.serving(self.socket, methods))

    async def stop(self) -> None:
        await self._running.aclose()
        self.socket.unlink(missing_ok=True)

    async def _list(self, stream: Any) -> None:
        await stream.recv_message()
        pods = [pod for pod in self._pods() if self.known is None or pod in self.known]
        self.last_answers.append(pods)
        await asyncio.sleep(self.lag)
        await stream.send_message(kubelet.reply(pod.listed for pod in pods))


class ApiServer:
    """An API server that keeps one Node object."""

    def __init__(self, kubeconfig: Path) -> None:
        self.kubeconfig = kubeconfig
        metadata = {"name": "node", "uid": "1", "resourceVersion": "1"}
        self.node: dict[str, Any] = {"metadata": metadata, "spec": {}}

    @property
    def is_tainted(self) -> bool:
        return bool(self.node["spec"].get("taints"))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        server = web.Server(self._answer, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        config = {
            "current-context": "soak",
            "clusters": [{"name": "soak", "cluster": {"server": url}}],
            "users": [{"name": "soak", "user": {"token": "soak"}}],
            "contexts": [{"name": "soak", "context": {"cluster": "soak", "user": "soak"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        try:
            yield
        finally:
            await runner.cleanup()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if "watch" in request.query:
            await web.StreamResponse().prepare(request)
            await asyncio.Event().wait()
        if "/nodes/" not in request.path:  # a ResourceClaim without a status, or an empty list
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": []})
        if request.method == "PATCH" and "dryRun" not in request.query:
            merge_patch(self.node, await request.json())
        return web.json_response(self.node)
