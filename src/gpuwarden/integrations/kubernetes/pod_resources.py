"""The client for the kubelet's PodResources v1 service, which lists each container's devices."""

import asyncio
import os
from pathlib import Path
from typing import Any

from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.threads import SerialIO, explain_file_fault, is_file_fault
from gpuwarden.integrations.kubernetes import grpc_messages
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER, Assignment, DraDevice
from gpuwarden.model.owners import PodName

TIMEOUT = 5.0
_RATE_LIMIT_RETRIES = 4
_LIST = "/v1.PodResourcesLister/List"
_ALLOCATABLE = "/v1.PodResourcesLister/GetAllocatableResources"

_SCHEMA: grpc_messages.Schema = {
    "Request": {},
    "Reply": {1: ("pods", ["bytes"])},
    "Pod": {1: ("name", "string"), 2: ("namespace", "string"), 3: ("containers", ["Container"])},
    "Container": {1: ("name", "string"), 2: ("devices", ["Devices"]), 5: ("claims", ["Claim"])},
    "Allocatable": {1: ("devices", ["Devices"])},
    "Devices": {1: ("resource", "string"), 2: ("ids", ["string"])},
    "Claim": {2: ("name", "string"), 3: ("namespace", "string"), 4: ("devices", ["Device"])},
    "Device": {2: ("driver", "string"), 3: ("pool", "string"), 4: ("name", "string")},
}
messages = grpc_messages.message_classes(_SCHEMA)

# Parsed pods by their bytes. The kubelet shuffles the pods, but most repeat in the next reply.
KnownPods = dict[bytes, tuple[PodName, list[Assignment]]]


class KubeletError(Exception):
    """The kubelet gave no usable list. The message names the cause and the remedy."""


class PodResourcesClient:
    """Calls the kubelet's socket, and connects again after a failure or the kubelet's restart."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files = SerialIO(TIMEOUT)
        self._channel: Channel | None = None
        self._known: KnownPods = {}
        # The socket's inode and ctime in ns, which a restart changes. None until it was seen.
        self.socket_identity: tuple[int, int] | None = None
        # On the wall clock.
        self.socket_made_at = 0.0

    async def list(self) -> tuple[list[PodName], list[Assignment]]:
        """Return all pods, and the devices of their containers. Raises KubeletError."""
        status = None
        try:
            status = await self._files.run(self._path.stat)
            if _identity_of(status) != self.socket_identity:
                self.close()
                self.socket_identity, self.socket_made_at = _identity_of(status), status.st_mtime
            earlier = set(self._known)
            async with asyncio.timeout(TIMEOUT):
                # grpclib cancels the calling task when the connection breaks. Early releases of
                # Python 3.11 would take that for the end of this task.
                listed = parse_reply(await asyncio.create_task(self._call()), self._known)
            # Pods are also missing if a new kubelet has answered, so see that it is still the same.
            if not (earlier and earlier.issubset(self._known)):
                status = await self._files.run(self._path.stat)
        except Exception as error:  # grpclib also raises AssertionError on a malformed reply
            self.close()
            if status is None and isinstance(error, OSError) and is_file_fault(error):
                raise KubeletError(explain_file_fault(self._path, error)) from error
            raise KubeletError(self._explain(error)) from error
        if _identity_of(status) != self.socket_identity:
            raise KubeletError("the kubelet has just restarted")
        return listed

    async def offers(self) -> dict[str, tuple[str, ...]]:
        """Return the device plugins' healthy ids by resource. Raises KubeletError."""
        try:
            async with asyncio.timeout(TIMEOUT):
                reply = await asyncio.create_task(self._call(_ALLOCATABLE, messages.Allocatable))
        except Exception as error:
            self.close()
            raise KubeletError(self._explain(error)) from error
        found: dict[str, set[str]] = {}
        for each in reply.devices:
            found.setdefault(each.resource, set()).update(each.ids)
        return {resource: tuple(ids) for resource, ids in found.items()}

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    async def _call(self, name: str = _LIST, reply: Any = messages.Reply) -> Any:
        self._channel = self._channel or Channel(path=str(self._path))
        method = UnaryUnaryMethod(self._channel, name, messages.Request, reply)
        # All of the node's clients share 100 calls a second, so a refusal is soon over.
        backoff = Backoff(0.03, 0.3, factor=2.25, jitter=2 / 3)
        for _ in range(_RATE_LIMIT_RETRIES):
            try:
                return await grpc_messages.call(method, messages.Request())
            except GRPCError as error:
                if error.status is not Status.RESOURCE_EXHAUSTED:
                    raise
            await asyncio.sleep(backoff.next())
        return await grpc_messages.call(method, messages.Request())

    def _explain(self, error: Exception) -> str:
        if isinstance(error, grpc_messages.MessageTooLargeError):
            return (
                f"the kubelet's list of pods is over {grpc_messages.MAX_MESSAGE >> 20} MiB; look "
                "for a device plugin that allocates very many ids"
            )
        if isinstance(error, TimeoutError):
            return f"the kubelet gave no answer within {TIMEOUT:g} s; see the kubelet's log"
        if isinstance(error, PermissionError):
            return f"this user may not open {self._path}; run as root"
        if isinstance(error, OSError):
            return (
                f"cannot connect to {self._path} ({error.strerror or error}); check that the "
                "kubelet runs, and that the socket's folder is mounted instead of the socket"
            )
        if isinstance(error, GRPCError) and error.status is Status.RESOURCE_EXHAUSTED:
            return "other clients use up the kubelet's rate limit; find the one that polls most"
        return f"the kubelet's answer was malformed ({error!r}); see the kubelet's log"


def _identity_of(socket: os.stat_result) -> tuple[int, int]:
    return socket.st_ino, socket.st_ctime_ns


def parse_reply(reply: Any, known: KnownPods) -> tuple[list[PodName], list[Assignment]]:
    """Return all pods and their devices, with repeats, and update `known`. Raises DecodeError."""
    pods = {each: known.get(each) or _parse_pod(each) for each in reply.pods}
    known.clear()
    known.update(pods)
    return [name for name, _ in pods.values()], [e for _, listed in pods.values() for e in listed]


def _parse_pod(data: bytes) -> tuple[PodName, list[Assignment]]:
    pod = messages.Pod.FromString(data)
    name, listed = PodName(pod.namespace, pod.name), []
    for container in pod.containers:
        for devices in container.devices:
            listed += [Assignment(name, container.name, each) for each in devices.ids]
        for claim in container.claims:
            listed += [Assignment(name, container.name, each) for each in _nvidia_devices(claim)]
    return name, listed


def _nvidia_devices(claim: Any) -> list[DraDevice]:
    devices = {(each.driver, each.pool, each.name) for each in claim.devices}
    return [
        DraDevice(claim.namespace, claim.name, pool, name, len(devices))
        for driver, pool, name in sorted(devices)
        if driver == NVIDIA_DRA_DRIVER
    ]
