"""Just enough of protobuf and gRPC to play a kubelet, without the product's schema."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import CodecBase
from grpclib.protocol import H2Protocol
from grpclib.server import Server

_LENGTH_DELIMITED = 2

Method = Callable[[Any], Awaitable[None]]


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )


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

    def __init__(self, methods: Mapping[str, Method]) -> None:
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
async def serving(socket: Path, methods: Mapping[str, Method]) -> AsyncIterator[None]:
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
