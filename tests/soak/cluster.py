"""Stand-ins for the kubelet, and for as much of the API server as fences and repairs need."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from aiohttp import web

from gpuwarden.sim import kubelet
from rigs.api import LEASES, NODES, PAUSE, FakeCluster
from rigs.plugin_host import PluginHost
from soak.slurm import NODE_NAME
from soak.truth import Pod


class Kubelet:
    """A kubelet that can answer late, and restart with an incomplete list. It hosts plugins."""

    def __init__(self, socket: Path, pods: Callable[[], list[Pod]]) -> None:
        self.socket = socket
        # An answer takes this long, and is that old when it comes.
        self.lag = 0.0
        # While it starts, the only pods that it knows of.
        self.known: set[Pod] | None = None
        self.last_answers: deque[list[Pod]] = deque(maxlen=3)
        self.plugins = PluginHost(socket.with_name("plugins"))
        self.plugins.folder.mkdir(parents=True)
        # The DRA driver's socket shows the agent that it runs, even while no pod has a claim.
        (driver := socket.parent.parent / "plugins" / "gpu.nvidia.com").mkdir(parents=True)
        (driver / "dra.sock").touch()
        self._pods = pods
        self._running = contextlib.AsyncExitStack()

    async def start(self, wall: float = 0.0) -> None:
        """Date the socket by the node's clock, since the kernel's does not jump with it."""
        methods = {"/v1.PodResourcesLister/List": self._list}
        await self._running.enter_async_context(kubelet.serving(self.socket, methods))
        os.utime(self.socket, (wall, wall))
        await self._running.enter_async_context(self.plugins.running())

    def offered(self) -> set[str]:
        """Return the ids of the devices that plugins call healthy."""
        return {name for resource in self.plugins.health for name in self.plugins.usable(resource)}

    def plugin_sockets(self) -> int:
        """Count the plugins' open sockets, up to a listener and a connection for each resource."""
        names = [Path(each).name for each in Path("/proc/net/unix").read_text().split()]
        own = {each.name for each in self.plugins.folder.iterdir()} - {"kubelet.sock"}
        return sum(min(2, names.count(each)) for each in own)

    async def stop(self) -> None:
        await self._running.aclose()
        self.socket.unlink(missing_ok=True)
        self.plugins.health.clear()

    async def _list(self, stream: Any) -> None:
        await stream.recv_message()
        pods = [pod for pod in self._pods() if self.known is None or pod in self.known]
        self.last_answers.append(pods)
        await asyncio.sleep(self.lag)
        await stream.send_message(kubelet.reply(pod.listed for pod in pods))


class ApiServer(FakeCluster):
    """An API server that keeps one Node object and the fleet's Leases, and has nothing else."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, pytest.MonkeyPatch())
        self.node = self.add_node(NODE_NAME)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if "watch" in request.query:
            await web.StreamResponse().prepare(request)
            await asyncio.Event().wait()
        if request.path.endswith("/status"):
            return web.json_response(self.node)
        if request.path.startswith((NODES, LEASES, PAUSE)):
            return await super().handle(request)
        # A pod, a ResourceClaim without a status, or an empty list.
        metadata = {"resourceVersion": "1", "uid": "1"}
        return web.json_response({"metadata": metadata, "spec": {}, "items": []})
