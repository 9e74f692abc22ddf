"""HTTP/1.1 on one connection, parsed by llhttp.

aiohttp would add 12 MiB to every node, and slow each scrape.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple, cast
from urllib.parse import unquote

import httptools

from gpuwarden.integrations.web.buffers import PacedWriter
from gpuwarden.integrations.web.routes import CLOSE, Reply, note

LONGEST_REQUEST = 2**15
_TOO_LONG = note(431, f"a request may have {LONGEST_REQUEST // 1024} KiB")
_MALFORMED = note(400, "this is not HTTP/1.1")
# Thousands of others would fit into one request, and take ten times its size.
_KEPT_HEADERS = (b"authorization", b"accept-encoding")
# Small, since it bounds the requests that wait. One serves all: it is emptied as soon as filled.
_buffer = memoryview(bytearray(2048))


class Request(NamedTuple):
    method: str
    path: str
    authorization: str
    accept_encoding: str
    keep_alive: bool


# A coroutine is a reply that takes a while. A reply with "Connection: close" is the last.
Answer = Callable[["Connection", Request], Reply | Coroutine[None, None, Reply]]


class Connection(asyncio.BufferedProtocol):
    """Answers in order, and reads on only once all is answered and the client has taken it."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        # A reply stands for a request that could not be read.
        self._waiting: deque[Request | Reply] = deque()
        self._pending: asyncio.Task[Reply] | None = None
        self._is_lost = False
        self._url, self._size = b"", 0
        self._headers: dict[bytes, bytes] = {}

    def about_peer(self, name: str) -> Any:
        return self._transport.get_extra_info(name)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._writer = PacedWriter(self._transport)

    def connection_lost(self, error: Exception | None) -> None:
        # These refer to us, and would keep their buffers until the garbage collector's next sweep.
        del self._transport, self._writer
        self._parser, self._is_lost = None, True
        self._waiting.clear()
        if self._pending:
            self._pending.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._parser:
            self._parse(self._parser, bytes(_buffer[:nbytes]))
        self._go_on()

    def pause_writing(self) -> None:
        self._writer.is_paused = True

    def resume_writing(self) -> None:
        self._writer.is_paused = False
        asyncio.get_running_loop().call_soon(self._go_on)

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) in _KEPT_HEADERS:
            self._headers.setdefault(name, value)

    def on_message_complete(self) -> None:
        parser, headers = self._parser, self._headers
        assert parser
        is_modern = parser.get_http_version() == "1.1" and not parser.should_upgrade()
        self._waiting.append(
            Request(
                parser.get_method().decode(),
                _path_of(self._url),
                headers.get(b"authorization", b"").decode("latin-1"),
                headers.get(b"accept-encoding", b"").decode("latin-1"),
                is_modern and parser.should_keep_alive(),
            )
        )
        self._url, self._headers, self._size = b"", {}, 0

    def _parse(self, parser: httptools.HttpRequestParser, piece: bytes) -> None:
        self._size += len(piece)
        if self._size > LONGEST_REQUEST:
            self._give_up(_TOO_LONG)
            return
        try:
            parser.feed_data(piece)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._give_up(_MALFORMED)

    def _give_up(self, reply: Reply) -> None:
        self._parser = None
        self._waiting.append(reply)

    @property
    def _is_closing(self) -> bool:
        return self._is_lost or self._transport.is_closing()

    def _go_on(self) -> None:
        if self._is_closing:
            return
        self._writer.proceed()
        if self._waiting and not (self._pending or self._writer.is_busy or self._is_closing):
            self._answer_next()
        if self._waiting or self._pending or self._writer.is_busy:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def _answer_next(self) -> None:
        request = self._waiting.popleft()
        if not isinstance(request, Request):
            self._send(request, None)
        elif isinstance(reply := self._answer(self, request), tuple):
            self._send(reply, request)
        else:
            self._pending = asyncio.create_task(reply)
            self._pending.add_done_callback(lambda task: self._send_late(task, request))

    def _send_late(self, task: asyncio.Task[Reply], request: Request) -> None:
        self._pending = None
        if not task.cancelled():
            self._send(task.result(), request)
            self._go_on()

    def _send(self, reply: Reply, request: Request | None) -> None:
        if self._is_closing:
            return
        status, headers, body = reply
        if request is None or not request.keep_alive:
            headers = headers | CLOSE
        is_last = CLOSE.items() <= headers.items()
        head = _head(status, tuple(headers.items()))
        # Python leaves the locale of times at C, so the names are English.
        date = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime())
        head += f"Date: {date}\r\nContent-Length: {len(body)}\r\n\r\n"
        if request and request.method == "HEAD":
            body = b""
        self._writer.start(head.encode(), body, then_close=is_last)
        if self._waiting:  # one at a time, so that a flood cannot starve the cycle
            asyncio.get_running_loop().call_soon(self._go_on)


@lru_cache(maxsize=4)
def _path_of(url: bytes) -> str:
    return unquote((httptools.parse_url(url).path or b"/").decode("latin-1"))


@lru_cache(maxsize=16)
def _head(status: int, headers: tuple[tuple[str, str], ...]) -> str:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, headers)]
    return "\r\n".join([*lines, ""])
