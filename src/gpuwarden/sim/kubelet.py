"""Stands in for the kubelet's PodResources socket, with its own encoding of the messages."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import CodecBase
from grpclib.protocol import H2Protocol
from grpclib.server import Server

from gpuwarden.sim import SimError

_LENGTH_DELIMITED = 2

_Methods = Mapping[str, Callable[[Any], Awaitable[None]]]


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])


def field(number: int, *values: str | bytes) -> bytes:
    """Encode a string or message field, once for each value. A message is its joined fields."""
    encoded = (value.encode() if isinstance(value, str) else value for value in values)
    tag = _varint(number << 3 | _LENGTH_DELIMITED)
    return b"".join(tag + _varint(len(value)) + value for value in encoded)


class RawCodec(CodecBase):
    """Passes gRPC messages on as bytes."""

    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


class _Server(Server):
    """A server that closes its connections when it stops. grpclib leaves callers waiting."""

    def __init__(self, methods: _Methods) -> None:
        kind = Cardinality.UNARY_STREAM  # on the wire, a single reply is a stream of one
        handlers = {path: Handler(each, kind, bytes, bytes) for path, each in methods.items()}
        super().__init__([SimpleNamespace(__mapping__=lambda: handlers)], codec=RawCodec())
        self._clients = weakref.WeakSet[H2Protocol]()

    def _protocol_factory(self) -> H2Protocol:
        self._clients.add(client := super()._protocol_factory())
        return client

    def close(self) -> None:
        super().close()
        for client in list(self._clients):
            if hasattr(client, "connection"):
                client.connection.close()


@contextlib.asynccontextmanager
async def serving(socket: Path, methods: _Methods) -> AsyncIterator[None]:
    """Serve gRPC methods on a Unix socket. Each gets its grpclib stream, which carries bytes."""
    server = _Server(methods)
    await server.start(path=str(socket))
    try:
        yield
    finally:
        server.close()
        # grpclib waits forever on a call whose client hung up in the middle of a large reply.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await server.wait_closed()


def plugin_devices(resource: str, *ids: str) -> bytes:
    """Encode a device plugin's allocation. As in the kubelet, each id has its own entry."""
    return field(2, *(field(1, resource) + field(2, each) for each in ids))


def dra_claim(namespace: str, name: str, *devices: tuple[str, str, str]) -> bytes:
    """Encode a ResourceClaim. Each device is a driver, a pool and a name."""
    entries = (field(2, driver) + field(3, pool) + field(4, each) for driver, pool, each in devices)
    return field(5, field(2, name) + field(3, namespace) + field(4, *entries))


def pod(namespace: str, name: str, **containers: bytes) -> bytes:
    """Encode a pod. Each container has the joined results of `plugin_devices` and `dra_claim`."""
    entries = (field(1, container) + held for container, held in containers.items())
    return field(1, name) + field(2, namespace) + field(3, *entries)


def reply(pods: Iterable[bytes]) -> bytes:
    return field(1, *pods)


@contextlib.contextmanager
def running_kubelet(socket: Path, answer: Callable[[], Awaitable[bytes]]) -> Iterator[None]:
    """Serve the `List` call from a thread of its own. Raises SimError."""
    started: Future[Callable[[], object]] = Future()

    async def list_pods(stream: Any) -> None:
        await stream.recv_message()
        await stream.send_message(await answer())

    async def serve() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        try:
            async with serving(socket, {"/v1.PodResourcesLister/List": list_pods}):
                os.utime(socket, (0, 0))  # its list is whole, unlike that of a new kubelet
                started.set_result(lambda: loop.call_soon_threadsafe(stop.set))
                await stop.wait()
        except OSError as error:
            started.set_exception(SimError(f"cannot listen on {socket}: {error}; set TMPDIR"))

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    end = started.result()
    try:
        yield
    finally:
        end()
        thread.join()
