"""Keeps the memory of one connection small, whichever HTTP parser runs on it."""

import asyncio
import logging
import ssl
from asyncio.sslproto import SSLProtocol
from typing import cast

# One TLS record. OpenSSL's output buffer grows to the largest write, and never shrinks.
_TLS_PIECE = 2**14
_PLAIN_PIECE = 2**16
# Under TLS a writer learns late that its client has left, and asyncio logs each write until then.
_WRITE_WARNINGS = ("socket.send() raised exception.", "SSL connection is closed")
logging.getLogger("asyncio").addFilter(lambda record: record.msg not in _WRITE_WARNINGS)


class ServerTls(SSLProtocol):
    """asyncio's TLS layer, with small buffers.

    Its own take 256 KiB from the start and over 1 MiB under load, and no public setting reaches
    them all. So this class, and no other, uses asyncio's internals.
    """

    max_size = 2**12

    def __init__(self, protocol: asyncio.BaseProtocol, context: ssl.SSLContext) -> None:
        super().__init__(asyncio.get_running_loop(), protocol, context, None, server_side=True)  # type: ignore[arg-type]
        self._set_read_buffer_limits(self.max_size)  # type: ignore[attr-defined]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).set_write_buffer_limits(1)
        super().connection_made(transport)

    def _fatal_error(self, exc: BaseException, message: str = "Fatal error on transport") -> None:
        super()._fatal_error(exc, message)
        # A failed handshake's traceback is a reference cycle that holds all of OpenSSL's buffers.
        exc.__traceback__ = None


class PacedWriter:
    """Writes a body in pieces as the client takes them, so that slow clients share one copy."""

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        # The protocol sets this in pause_writing(), and clears it in resume_writing().
        self.is_paused = False
        self._transport = transport
        self._piece = _TLS_PIECE if transport.get_extra_info("sslcontext") else _PLAIN_PIECE
        self._rest: memoryview | None = None
        self._closes = False

    @property
    def is_busy(self) -> bool:
        return self.is_paused or self._rest is not None

    def start(self, head: bytes, body: bytes, *, then_close: bool) -> None:
        """Begins a reply. The writer must not be busy."""
        # Not in __init__, since this can call the protocol's pause_writing() at once.
        self._transport.set_write_buffer_limits(1)
        self._rest, self._closes = memoryview(body)[self._piece :], then_close
        self._transport.write(head + body[: self._piece])
        self.proceed()

    def proceed(self) -> None:
        """Writes until the reply ends or the client falls behind."""
        while self._rest and not (self.is_paused or self._transport.is_closing()):
            piece, self._rest = self._rest[: self._piece], self._rest[self._piece :]
            self._transport.write(piece)
        if self._rest is not None and not self._rest:
            self._rest = None  # even an empty view would keep the page
            if self._closes:
                self._transport.close()
