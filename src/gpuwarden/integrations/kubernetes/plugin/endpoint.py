"""Serves one resource over gRPC, and keeps it registered with the kubelet."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from grpclib.server import Server

from gpuwarden.base import sockets
from gpuwarden.base.threads import SerialIO, explain_file_fault, is_file_fault
from gpuwarden.base.timeouts import up_to
from gpuwarden.host import pci
from gpuwarden.integrations.kubernetes import grpc_messages
from gpuwarden.integrations.kubernetes.plugin.allocation import AllocationError, allocate
from gpuwarden.integrations.kubernetes.plugin.messages import REGISTER, SERVICE, VERSION, api
from gpuwarden.integrations.kubernetes.plugin.offers import Offers, prefer
from gpuwarden.integrations.kubernetes.settings import PluginSettings, Sharing

log = logging.getLogger(__name__)

CHECK_PERIOD = 0.5
# How long the kubelet may not watch before the plugin registers again. It is long, since the
# kubelet may have switched to another plugin of the same resource.
UNWATCHED_TIMEOUT = 15.0
_CALL_TIMEOUT = 5.0
FILE_TIMEOUT = 5.0
# Short, since the agent may be stopping.
_REMOVAL_TIMEOUT = 1.0

_Identity = tuple[int, int] | None


class Endpoint:
    """The device plugin service for one resource. Calls `changed` when its `problem` changes."""

    def __init__(
        self, resource: str, settings: PluginSettings, changed: Callable[[], None]
    ) -> None:
        # None until it has tried to register; empty while it is registered.
        self.problem: str | None = None
        self._resource = resource
        self._settings = settings
        self._changed = changed
        self._path = settings.folder / f"gpuwarden-{resource.partition('/')[2]}.sock"
        self._kubelet = settings.folder / "kubelet.sock"
        self._options = api.DevicePluginOptions(has_preference=settings.replicas > 1)
        self._offers: Offers = {}
        self._listing = api.ListAndWatchResponse()
        self._watchers: set[asyncio.Event] = set()
        self._last_watched = -math.inf
        # By PCI bus id.
        self._numa_nodes: dict[str, int | None] = {}
        self._socket_files, self._sys_files = SerialIO(FILE_TIMEOUT), SerialIO(FILE_TIMEOUT)
        self._driver_files = SerialIO(FILE_TIMEOUT)

    def offer(self, offers: Offers) -> None:
        """Replace the offers, and send the kubelet the new list if it differs."""
        self._offers = offers
        listing = api.ListAndWatchResponse()
        for name, (target, obstacle) in offers.items():
            device = listing.devices.add(id=name, health="Unhealthy" if obstacle else "Healthy")
            if (node := self._numa_nodes.get(target.device.gpu.pci_bus_id)) is not None:
                device.topology.nodes.add(id=node)
        if listing != self._listing:
            self._listing = listing
            for watcher in self._watchers:
                watcher.set()

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._serve()
            except OSError as error:
                self._set_problem(
                    explain_file_fault(self._path.parent, error)
                    if is_file_fault(error)
                    else f"cannot listen in {self._path.parent}: {error.strerror or error}; "
                    "run as root, with that folder of the kubelet mounted"
                )
            await asyncio.sleep(CHECK_PERIOD)

    def __mapping__(self) -> dict[str, Handler]:
        one, many = Cardinality.UNARY_UNARY, Cardinality.UNARY_STREAM
        methods = {
            "GetDevicePluginOptions": (self._send_options, one, api.Empty, api.DevicePluginOptions),
            "ListAndWatch": (self._list_and_watch, many, api.Empty, api.ListAndWatchResponse),
            "GetPreferredAllocation": (self._prefer, one, api.Preferences, api.IdLists),
            "Allocate": (self._allocate, one, api.IdLists, api.AllocateResponse),
        }
        return {SERVICE + name: Handler(*each) for name, each in methods.items()}

    async def _serve(self) -> None:
        """Serve until the socket is removed, which a kubelet does when it starts."""
        listener, own = await self._socket_files.run(
            lambda: (sockets.listen(self._path), sockets.identity(self._path))
        )
        server = Server([self])
        await server.start(sock=listener)
        try:
            registered_with = None
            while True:
                await self._read_numa_nodes()
                present, kubelet = await self._identities()
                # A newer agent may have taken the name. Taking it back would disconnect that one.
                if present is None:
                    return
                if self._watchers:
                    self._last_watched = time.monotonic()
                is_dropped = time.monotonic() - self._last_watched > UNWATCHED_TIMEOUT
                if present != own and is_dropped:
                    return
                if present == own and (not kubelet or kubelet != registered_with or is_dropped):
                    self._last_watched = time.monotonic()
                    registered_with = kubelet if await self._register() else None
                await asyncio.sleep(CHECK_PERIOD)
        finally:
            server.close()
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_REMOVAL_TIMEOUT):
                    await self._socket_files.run(partial(_remove, self._path, own))
            async with up_to(CHECK_PERIOD):
                await server.wait_closed()

    async def _identities(self) -> tuple[_Identity, _Identity]:
        """Identify the plugin's socket file and the kubelet's, retrying until that works.

        Giving up would end the server, and the kubelet would then turn new pods away.
        """
        problem = self.problem
        while True:
            try:
                found = await self._socket_files.run(
                    lambda: (sockets.identity(self._path), sockets.identity(self._kubelet))
                )
            except OSError as error:
                self._set_problem(explain_file_fault(self._path.parent, error))
                await asyncio.sleep(CHECK_PERIOD)
            else:
                self._set_problem(problem)
                return found

    async def _read_numa_nodes(self) -> None:
        """Add the topology of new GPUs to the offers. While /sys hangs they are offered without."""
        root = self._settings.host_root
        bus_ids = {each.target.device.gpu.pci_bus_id for each in self._offers.values()}
        if new := bus_ids - self._numa_nodes.keys():
            with contextlib.suppress(OSError):
                self._numa_nodes |= await self._sys_files.run(
                    lambda: {each: pci.numa_node(root, each) for each in new}
                )
                self.offer(self._offers)

    async def _register(self) -> bool:
        request = api.RegisterRequest(
            version=VERSION,
            endpoint=self._path.name,
            resource=self._resource,
            options=self._options,
        )
        try:
            with contextlib.ExitStack() as stack:
                opening = partial(stack.enter_context, sockets.short_address(self._kubelet))
                channel = Channel(path=await self._socket_files.run(opening))
                stack.callback(channel.close)
                register = UnaryUnaryMethod(channel, REGISTER, api.RegisterRequest, api.Empty)
                async with asyncio.timeout(_CALL_TIMEOUT):
                    # In a task, since grpclib cancels the calling one when the connection breaks.
                    await asyncio.create_task(grpc_messages.call(register, request))
        except Exception as error:  # grpclib also raises AssertionError on a malformed reply
            cause = getattr(error, "strerror", "") or getattr(error, "message", "") or repr(error)
            self._set_problem(
                f"cannot register at {self._kubelet}: {cause}; check that the kubelet runs, and "
                "that --device-plugin-dir is its folder"
            )
            return False
        log.info("%s is registered with the kubelet", self._resource)
        self._set_problem("")
        return True

    def _set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._changed()

    async def _send_options(self, stream: Any) -> None:
        await _request(stream)
        await stream.send_message(self._options)

    async def _list_and_watch(self, stream: Any) -> None:
        """Send each new list of devices. A slow reader gets only the latest one."""
        await _request(stream)
        has_changed = asyncio.Event()
        self._watchers.add(has_changed)
        try:
            while True:
                has_changed.clear()
                await stream.send_message(self._listing)
                await has_changed.wait()
        finally:
            self._watchers.discard(has_changed)

    async def _prefer(self, stream: Any) -> None:
        reply, packed = api.IdLists(), self._settings.sharing is Sharing.MPS
        for each in (await _request(stream)).containers:
            ids = prefer(each.available, each.required, each.size, packed=packed)
            reply.containers.add(ids=ids)
        await stream.send_message(reply)

    async def _allocate(self, stream: Any) -> None:
        reply = api.AllocateResponse()
        for container in (await _request(stream)).containers:
            work = partial(allocate, list(container.ids), self._offers, self._settings)
            try:
                reply.containers.append(await self._driver_files.run(work))
            except (AllocationError, OSError) as error:
                hangs = "reading the driver's files hangs; see the kernel log"
                cause = hangs if isinstance(error, TimeoutError) else str(error)
                log.warning("the device plugin refused a request for %s: %s", self._resource, cause)
                raise GRPCError(Status.FAILED_PRECONDITION, cause) from error
        await stream.send_message(reply)


async def _request(stream: Any) -> Any:
    async with asyncio.timeout(_CALL_TIMEOUT):
        return await grpc_messages.receive(stream)


def _remove(path: Path, own: _Identity) -> None:
    if sockets.identity(path) == own:
        path.unlink(missing_ok=True)
