"""Serves the routes with aiohttp, and bounds the memory of each connection."""

import asyncio
import re
import socket
from collections.abc import Sequence
from typing import Any, cast

# Not through aiohttp.web, which loads a router, WebSockets and static files as well.
from aiohttp import web_server
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.web_protocol import RequestHandler
from aiohttp.web_request import BaseRequest
from aiohttp.web_response import Response, StreamResponse

from gpuwarden.integrations.web.access_control import AccessControl
from gpuwarden.integrations.web.clients import Clients, Limits, WebClient
from gpuwarden.integrations.web.routes import Reply, Routes, headers_of, text_reply

_MAX_REQUEST_BYTES = 2**15
_LARGE_REQUEST_BYTES = 2**12
_TOO_LONG = text_reply(431, f"a request may not be larger than {_MAX_REQUEST_BYTES // 1024} KiB")
_TOO_LONG_HEAD = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(_TOO_LONG.body)
)
_UNKNOWN_EXPECTATION = text_reply(417, "the only supported Expect header is 100-continue")
_FAILED = text_reply(500, "the agent failed to answer; see its log")
# OpenSSL's output buffer grows to the largest write, and never shrinks.
_TLS_WRITE_BYTES = 12 * 1024
_PLAIN_WRITE_BYTES = 2**16
# The empty line after a request's headers, which may have begun in the last read.
_EMPTY_LINE = re.compile(rb"\A\r?\n|\n\r?\n")
_BARE_LINE_FEED = re.compile(rb"(?<!\r)\n")
_SERVER = {"Server": "gpuwarden"}
# All connections share it, since it is emptied as soon as it is filled.
_read_buffer = memoryview(bytearray(2048))


class Server:
    """Answers the clients that the access control admits. A bug costs one request or connection."""

    def __init__(self, routes: Routes, access: AccessControl, limits: Limits) -> None:
        self._routes = routes
        self.access = access
        self._clients = Clients(access.context, limits)

    def replace_access(self, access: AccessControl) -> None:
        """Puts a reloaded configuration in force."""
        if access.trust != self.access.trust:
            self._clients.close_all()  # they would keep what their handshakes were granted
        self.access, self._clients.context = access, access.context

    async def run(self, listeners: Sequence[socket.socket]) -> None:
        """Serves until it is cancelled, and then closes every connection."""
        # Without cancellation, the requests of clients that are gone pile up behind bcrypt.
        http = web_server.Server(self._handle, handler_cancellation=True)
        make_request = http.request_factory

        def begin_request(message: RawRequestMessage, *arguments: Any) -> BaseRequest:
            if message.url.absolute:  # aiohttp would crash on a host that is not valid IDNA
                message = message._replace(url=message.url.relative())
            request = make_request(message, *arguments)
            cast(_HttpConnection, request.protocol).begin_request(request)
            return request

        http.request_factory = begin_request
        await self._clients.run(listeners, lambda each: _HttpConnection(http, each, self._clients))

    async def _handle(self, request: BaseRequest) -> StreamResponse:
        connection = cast(_HttpConnection, request.protocol)
        try:
            reply = await self._reply_to(request, connection.client)
        except Exception as error:
            self._clients.log_bug("answering a request", error)
            reply = _FAILED
        headers = _SERVER | headers_of(reply, self.access.config.headers)
        headers["Content-Length"] = str(len(reply.body))
        response = Response(status=reply.status, headers=headers)
        # No route reads a body, so a client that waits for "100 Continue" gets the final reply.
        # It may then send its body or not, so the start of its next request is unknown.
        holds_body_back = request.body_exists and "Expect" in request.headers
        if holds_body_back or reply is _TOO_LONG or self._clients.must_leave(connection.client):
            response.force_close()
        await connection.send(request, response, reply.body)
        return response

    async def _reply_to(self, request: BaseRequest, client: WebClient) -> Reply:
        headers = request.headers
        if request.body_exists and (request.content_length or 0) > _MAX_REQUEST_BYTES:
            return _TOO_LONG
        certificate = request.get_extra_info("peercert")
        if refusal := await self.access.refusal(headers.get("Authorization", ""), certificate):
            return refusal
        self._clients.note_admitted(client)
        if headers.get("Expect", "100-continue").lower() != "100-continue":
            return _UNKNOWN_EXPECTATION
        return self._routes.answer(request.method, request.path, headers.get("Accept-Encoding", ""))


class _HttpConnection(RequestHandler, asyncio.BufferedProtocol):
    """aiohttp's protocol, given each request only after the reply to the one before.

    By itself aiohttp reads 256 KiB at once, and keeps 32 parsed requests for each client with no
    limit on their total size. It also drops the replies that are due when a client half-closes or
    sends a malformed request, and refuses lines that end in a bare line feed.
    """

    def __init__(self, http: web_server.Server, client: WebClient, clients: Clients) -> None:
        super().__init__(
            http,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_line_size=_MAX_REQUEST_BYTES,
            max_field_size=_MAX_REQUEST_BYTES,
        )
        self.client = client
        self._clients = clients
        self._unparsed = b""
        self._request_bytes = 0
        self._sent_last_reply = self._is_in_body = self._ended_in_cr = False
        # Scheduled to run, or cancelled while a request is answered. None while waiting for bytes.
        self._next_parse: asyncio.Handle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        cast(asyncio.Transport, transport).set_write_buffer_limits(1)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._unparsed += _read_buffer[:nbytes]
        if not self._next_parse:
            self._parse()
        elif self.transport:
            self.transport.pause_reading()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keeps the connection open while replies are due. `_parse` then meets the end again."""
        if not (self._next_parse and self.transport) or self.ssl_context:
            return False
        self.transport.pause_reading()
        return True

    def handle_error(
        self, request: BaseRequest, status: int = 500, exc: Any = None, message: Any = None
    ) -> StreamResponse:
        """Answers a malformed request without logging it. Any other error ends the connection."""
        if not isinstance(exc, HttpProcessingError):
            if not isinstance(exc, ConnectionError):  # else the client has left
                self._clients.log_bug("sending a reply", exc)
            raise ConnectionResetError
        exc.__traceback__ = None  # a reference cycle that holds all of the connection's buffers
        response = Response(status=400, headers=_SERVER, text="this is not valid HTTP/1.1\n")
        response.force_close()
        return response

    def begin_request(self, request: BaseRequest) -> None:
        """Stops parsing until `send` has sent the reply."""
        self._request_bytes, self._is_in_body = 0, True
        request.content.on_eof(lambda: setattr(self, "_is_in_body", False))
        if self._next_parse:
            self._next_parse.cancel()

    async def send(self, request: BaseRequest, response: Response, body: bytes) -> None:
        """Writes in pieces as the client takes them, so that slow clients share one copy."""
        await response.prepare(request)
        size = _TLS_WRITE_BYTES if self.ssl_context else _PLAIN_WRITE_BYTES
        for start in range(0, 0 if request.method == "HEAD" else len(body), size):
            if self.client.is_closing:  # under TLS, aiohttp learns that only later
                raise ConnectionResetError
            await response.write(memoryview(body)[start : start + size])
            await request.writer.drain()
        await response.write_eof()
        self._sent_last_reply = not response.keep_alive
        self._next_parse = asyncio.get_running_loop().call_soon(self._parse)

    def _parse(self) -> None:
        """Gives aiohttp at most one request, or reads on if it has been given everything."""
        self._next_parse = None
        if not self.transport or self.transport.is_closing():
            return
        if not self._unparsed:
            self.transport.resume_reading()
            return
        end = found.end() if (found := _EMPTY_LINE.search(self._unparsed)) else len(self._unparsed)
        piece, self._unparsed = self._unparsed[:end], self._unparsed[end:]
        self._request_bytes += len(piece)
        if self._request_bytes > _MAX_REQUEST_BYTES:
            if not self._sent_last_reply:  # else aiohttp was only discarding a body
                self.transport.write(_TOO_LONG_HEAD + _TOO_LONG.body)
            self.force_close()
            return
        if self._request_bytes - len(piece) <= _LARGE_REQUEST_BYTES < self._request_bytes:
            self._clients.note_large_request(self.client)
        if not (self._is_in_body or (self._ended_in_cr and piece == b"\n")):
            piece = _BARE_LINE_FEED.sub(b"\r\n", piece)
        self._ended_in_cr = piece.endswith(b"\r")
        self.data_received(piece)
        # Only when needed, as it slows a scrape. Under TLS it is cheap, and holds back the EOF.
        if self._unparsed or self.ssl_context:
            self.transport.pause_reading()
        # If the piece has completed a request, `begin_request` runs first and cancels this.
        self._next_parse = asyncio.get_running_loop().call_soon(self._parse)
