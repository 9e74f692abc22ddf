"""The gRPC connection to the kubelet's PodResources socket."""

import asyncio
import math
import os
import random
import time
from pathlib import Path
from typing import Any

from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.const import Status
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError

from gpuwarden.base.threads import SerialIO
from gpuwarden.integrations.kubernetes import grpc_limits
from gpuwarden.integrations.kubernetes.file_faults import explain_failed_look, is_failed_look
from gpuwarden.integrations.kubernetes.pod_resources import LIST, KnownPods, parse_reply
from gpuwarden.integrations.kubernetes.state import Claim
from gpuwarden.model.owners import PodName

TIMEOUT = 5.0
# All of the node's clients share 100 calls a second, so a refusal is soon over.
_RATE_LIMIT_PAUSES = (0.02, 0.05, 0.1, 0.2)


class KubeletError(Exception):
    """The message names the cause and the remedy."""


class _Bytes(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


class Connection:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._files = SerialIO(TIMEOUT)
        self._channel: Channel | None = None
        self._known: KnownPods = {}
        # A restarted kubelet makes a new socket file. None until one was seen.
        self.socket_identity: tuple[int, int] | None = None

    async def list(self) -> tuple[list[PodName], list[Claim]]:
        """Raises KubeletError."""
        try:
            status = await self._stat()
            if (identity := (status.st_ino, status.st_ctime_ns)) != self.socket_identity:
                self.close()
                self.socket_identity = identity
            async with asyncio.timeout(TIMEOUT):
                # grpclib cancels the calling task when the connection breaks. Early releases of
                # Python 3.11 would take that for the end of our own task.
                return parse_reply(await asyncio.create_task(self._call()), self._known)
        except Exception as error:  # grpclib meets a malformed reply with assertions, too
            self.close()
            raise KubeletError(self._explain(error)) from error

    @property
    def socket_age(self) -> float:
        return time.time() - self.socket_identity[1] / 1e9 if self.socket_identity else math.inf

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    async def _stat(self) -> os.stat_result:
        try:
            return await self._files.run(self._path.stat)
        except OSError as error:
            if is_failed_look(error):
                raise KubeletError(explain_failed_look(self._path, error)) from error
            raise

    async def _call(self) -> Any:
        self._channel = self._channel or Channel(path=str(self._path), codec=_Bytes())
        method = UnaryUnaryMethod(self._channel, LIST, bytes, bytes)
        for pause in _RATE_LIMIT_PAUSES:
            try:
                return await grpc_limits.call(method, b"")
            except GRPCError as error:
                if error.status is not Status.RESOURCE_EXHAUSTED:
                    raise
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
        return await grpc_limits.call(method, b"")

    def _explain(self, error: Exception) -> str:
        if isinstance(error, KubeletError):
            return str(error)
        if isinstance(error, grpc_limits.MessageTooLargeError):
            return (
                f"its list of pods is over {grpc_limits.MAX_MESSAGE >> 20} MiB; look for a device "
                "plugin that hands out very many ids"
            )
        if isinstance(error, TimeoutError):
            return f"no answer within {TIMEOUT:g} s; see the kubelet's log"
        if isinstance(error, PermissionError):
            return f"this user may not open {self._path}; run as root"
        if isinstance(error, OSError):
            return (
                f"cannot connect to {self._path} ({error.strerror or error}); check that the "
                "kubelet runs, and that the socket's folder is mounted instead of the socket"
            )
        if isinstance(error, GRPCError) and error.status is Status.RESOURCE_EXHAUSTED:
            return "other clients use up its rate limit; find the one that polls it so fast"
        return f"its answer was broken ({error!r}); see the kubelet's log"
