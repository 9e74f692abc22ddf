"""The limits on the size of the API server's replies. They count bytes after decompression."""

import contextlib
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

import httpx2

MAX_REPLY = 16 * 2**20
# By default the API server takes no object over 3 MiB.
MAX_WATCH_EVENT = 4 * 2**20
MAX_ERROR_BODY = 64 * 2**10
MAX_OBJECTS = 20_000


class ReplyTooLargeError(Exception):
    """The message names the cause and the remedy."""


async def limit_response(response: Any) -> None:
    """Bounds a body that has not been read yet. This is a response hook for httpx."""
    if response.is_success and "watch" in response.request.url.params:
        # httpx's own lines end at 1 MiB, and at characters such as U+0085 within a JSON string.
        response.aiter_lines = partial(_watch_events, response)
    else:
        encoded = httpx2.Response(
            response.status_code,
            headers=response.headers.copy(),
            stream=response.stream,
            request=response.request,
        )
        response.headers.pop("Content-Encoding", None)
        response.stream = _LimitedBody(encoded)


def check_count(count: int, kind: str) -> None:
    """Raises ReplyTooLargeError."""
    if count > MAX_OBJECTS:
        raise ReplyTooLargeError(
            f"the API server lists over {MAX_OBJECTS:,} {kind} on this node; delete those that "
            "have ended"
        )


class _LimitedBody(httpx2.AsyncByteStream):
    def __init__(self, encoded: httpx2.Response) -> None:
        self._encoded = encoded

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        is_error = not self._encoded.is_success
        room = MAX_ERROR_BODY if is_error else MAX_REPLY
        async with contextlib.aclosing(self._encoded.aiter_bytes()) as chunks:
            async for chunk in chunks:
                if len(chunk) > room and is_error:
                    yield chunk[:room]  # its status code still tells what is wrong
                    return
                if len(chunk) > room:
                    raise _too_large("a reply", MAX_REPLY)
                room -= len(chunk)
                yield chunk

    async def aclose(self) -> None:
        await self._encoded.aclose()


async def _watch_events(response: httpx2.Response) -> AsyncGenerator[bytes, None]:
    line = bytearray()
    async with contextlib.aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            for number, part in enumerate(chunk.split(b"\n")):
                if number and line:
                    yield bytes(line)
                    line.clear()
                line += part
                if len(line) > MAX_WATCH_EVENT:
                    raise _too_large("a watch event", MAX_WATCH_EVENT)
    if line:
        yield bytes(line)


def _too_large(what: str, limit: int) -> ReplyTooLargeError:
    return ReplyTooLargeError(
        f"{what} of the API server is over {limit >> 20} MiB; look for oversized objects of this "
        "node, and check that the address is the API server's"
    )
