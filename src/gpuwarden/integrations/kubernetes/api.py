"""The client for the API server. It limits the size of every reply, after decompression."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import httpx2
import msgspec

from gpuwarden.base.backoff import Backoff
from gpuwarden.integrations.kubernetes.credentials import http_client
from gpuwarden.model.snapshot import SourceStatus, next_status

# The versions of the DRA API, best first.
DRA_APIS = [f"/apis/resource.k8s.io/{version}" for version in ("v1", "v1beta2", "v1beta1")]
FORBIDDEN, NOT_FOUND, CONFLICT, GONE = 403, 404, 409, 410
CALL_TIMEOUT = 10.0
LIST_TIMEOUT = 60.0

MAX_REPLY = 16 * 2**20
# By default the API server accepts no object over 3 MiB.
MAX_WATCH_EVENT = 4 * 2**20
MAX_ERROR_BODY = 64 * 2**10
MAX_OBJECTS = 20_000

# The shortest time between two requests to watch.
WATCH_PAUSE = 1.0
# A connection can die silently, so every watch starts again from a list this often.
_WATCH_LIFETIME = 300
FIRST_RETRY, _LONGEST_RETRY = 0.5, 30.0
# Few nodes have more pods, and later pages cost the API server more than the first.
_PAGE_SIZE = 250

# A Kubernetes object, as decoded from JSON.
Body = Mapping[str, Any]
_Item = TypeVar("_Item")

for _name in ("httpx2", "httpcore2"):  # they log every request
    logging.getLogger(_name).setLevel(logging.WARNING)


class ApiError(Exception):
    """The API server refused a request, with the HTTP status `code`."""

    def __init__(self, code: int, message: object) -> None:
        super().__init__(message or f"the API server answered with status {code}")
        self.code = code


class ReplyTooLargeError(Exception):
    """A reply is past a limit. The message names the cause and the remedy."""


class _Page(msgspec.Struct):
    metadata: dict[str, Any] = {}
    # Decoded one at a time, since a whole page would take many times its size in memory.
    items: list[msgspec.Raw] | None = None


class Client:
    """Makes requests by path. Its methods raise ApiError, and whatever httpx raises."""

    def __init__(self, http: httpx2.AsyncClient) -> None:
        self._http = http
        http.timeout = httpx2.Timeout(CALL_TIMEOUT)
        http.event_hooks["response"].append(_cut_error_body)

    async def get(self, path: str) -> Body:
        return msgspec.json.decode(await self._call("GET", path), type=dict[str, Any])

    async def create(self, path: str, body: Body) -> Body:
        return msgspec.json.decode(await self._call("POST", path, json=body), type=dict[str, Any])

    async def patch(self, path: str, body: Body, kind: str = "merge", **query: str) -> None:
        """Send a patch of the `kind` "merge" or "strategic-merge"."""
        headers = {"Content-Type": f"application/{kind}-patch+json"}
        await self._call("PATCH", path, json=body, headers=headers, params=query)

    async def list(
        self, path: str, selector: str, reduce: Callable[[Body], _Item]
    ) -> tuple[dict[str, _Item], str]:
        """Return what `reduce` makes of each object, by UID, and the list's resource version."""
        items: dict[str, _Item] = {}
        query = {"limit": _PAGE_SIZE, "fieldSelector": selector}
        while True:
            page = msgspec.json.decode(await self._call("GET", path, params=query), type=_Page)
            for body in map(msgspec.json.decode, page.items or ()):
                items[body["metadata"]["uid"]] = reduce(body)
                check_count(len(items), path.rpartition("/")[2])
            if not page.metadata.get("continue"):
                return items, page.metadata.get("resourceVersion", "")
            query["continue"] = page.metadata["continue"]
            del page  # frees its bytes before the next page arrives

    async def watch(self, path: str, selector: str, version: str) -> AsyncGenerator[Body]:
        """Yield the events after the resource `version`. A watch that ends is opened again."""
        timeout = httpx2.Timeout(CALL_TIMEOUT, read=None)
        while True:
            opened = time.monotonic()
            query = {"fieldSelector": selector, "resourceVersion": version, "watch": "true"}
            async with (
                self._open("GET", path, params=query, timeout=timeout) as response,
                contextlib.aclosing(_lines(response)) as lines,
            ):
                async for line in lines:
                    event = msgspec.json.decode(line)
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"].get("code"), event["object"].get("message"))
                    version = event["object"]["metadata"].get("resourceVersion", version)
                    yield event
            await asyncio.sleep(opened + WATCH_PAUSE - time.monotonic())

    async def _call(self, method: str, path: str, **options: Any) -> bytearray:
        async with self._open(method, path, **options) as response:
            content = await _read_past(MAX_REPLY, response)
        if len(content) > MAX_REPLY:
            raise _too_large("a reply", MAX_REPLY)
        return content

    @contextlib.asynccontextmanager
    async def _open(self, method: str, path: str, **options: Any) -> AsyncIterator[httpx2.Response]:
        async with self._http.stream(method, path, **options) as response:
            if not response.is_success:
                await response.aread()
                try:
                    message = response.json()["message"]
                except (ValueError, TypeError, KeyError):  # a proxy may have answered
                    message = response.text
                raise ApiError(response.status_code, message)
            yield response


@contextlib.asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Client]:
    """Open a client with fresh credentials. Without a kubeconfig it uses the service account."""
    async with contextlib.aclosing(await http_client(kubeconfig)) as http:
        yield Client(http)


async def first_found(paths: Sequence[str], call: Callable[[str], Awaitable[_Item]]) -> _Item:
    """Try `call` on one version of an API after another, until the status is not 404."""
    for path in paths[:-1]:
        with ignoring(NOT_FOUND):
            return await call(path)
    return await call(paths[-1])


@contextlib.contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    """Suppress an ApiError that has one of these HTTP statuses."""
    try:
        yield
    except ApiError as error:
        if error.code not in codes:
            raise


def status_code(error: Exception) -> int | None:
    return error.code if isinstance(error, ApiError) else None


def explain(error: Exception, rights: str) -> str:
    """Return the cause and the remedy of a failed request that needed these `rights`."""
    if status_code(error) == FORBIDDEN:
        return forbidden(rights)
    if status_code(error) == NOT_FOUND:
        return "the API server does not have this resource"
    if isinstance(error, ReplyTooLargeError):
        return str(error)
    if isinstance(error, TimeoutError):
        return "the API server takes too long to answer; check the API server and the network"
    cause = str(error).partition("\n")[0][:200] or type(error).__name__
    return f"{cause}; check the API server and the credentials"


def forbidden(rights: str) -> str:
    return f"the API server forbids access; grant {rights}"


def no_such_node(name: str) -> str:
    return f"there is no node {name!r}; set NODE_NAME to this node's name in Kubernetes"


def check_count(count: int, kind: str) -> None:
    """Raise ReplyTooLargeError if this node has too many objects of one kind."""
    if count > MAX_OBJECTS:
        raise ReplyTooLargeError(
            f"the API server lists over {MAX_OBJECTS:,} {kind} on this node; delete those that "
            "have ended"
        )


async def _read_past(limit: int, response: httpx2.Response) -> bytearray:
    """Read the body to its end, or until it is longer than `limit`."""
    content = bytearray()
    async with contextlib.aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            content += chunk
            if len(content) > limit:
                break
    return content


async def _cut_error_body(response: httpx2.Response) -> None:
    """Keep only the start of an error's body. It is a hook, since httpx itself reads a 401."""
    if not response.is_success:
        whole = httpx2.Response(200, headers=response.headers.copy(), stream=response.stream)
        async with contextlib.aclosing(whole):
            start = (await _read_past(MAX_ERROR_BODY, whole))[:MAX_ERROR_BODY]
        response.headers.pop("Content-Encoding", None)
        response.stream = httpx2.ByteStream(bytes(start))


async def _lines(response: httpx2.Response) -> AsyncGenerator[bytes]:
    """Split a watch into events. httpx's own lines also end at U+0085 within a JSON string."""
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


class Watch(Generic[_Item]):
    """Keeps what `reduce` makes of each object that matches the field `selector`, by UID.

    `paths` has the collection's path in each version of its API, best first.
    """

    def __init__(
        self,
        paths: Sequence[str],
        selector: str,
        reduce: Callable[[Body], _Item],
        changed: Callable[[], None],
    ) -> None:
        self.items: dict[str, _Item] = {}
        # When `items` stopped being current, on the monotonic clock. Infinite while it is.
        self.true_until = -math.inf
        # Whether the API server forbids the watch, or lacks the resource.
        self.refused = False
        self._name = paths[0].rpartition("/")[2]
        self._paths = paths
        self._selector = selector
        self._reduce = reduce
        self._changed = changed
        self._problem: str | None = None
        self._status: SourceStatus | None = None

    def status(self) -> SourceStatus | None:
        if self._problem is not None:
            self._status = next_status(self._status, self._name, self._problem, time.time())
        return self._status

    def mark_down(self, problem: str) -> None:
        self.true_until, self._problem = min(self.true_until, time.monotonic()), problem

    async def run(self, kubeconfig: Path | None) -> NoReturn:
        """List and watch for ever. A failure marks the watch as down until a retry works."""
        backoff = Backoff(FIRST_RETRY, _LONGEST_RETRY)
        while True:
            began = time.monotonic()
            try:
                with ignoring(GONE):  # the resource version has expired
                    async with connect(kubeconfig) as client:
                        await self._follow(client)
            except Exception as error:  # the client, the credentials or an odd object
                self.mark_down(explain(error, f"list and watch on {self._name}"))
                self.refused = status_code(error) in (FORBIDDEN, NOT_FOUND)
                self._changed()
            if time.monotonic() - began > _LONGEST_RETRY:
                backoff.reset()
            await asyncio.sleep(backoff.next())

    async def _follow(self, client: Client) -> None:
        async with asyncio.timeout(LIST_TIMEOUT):
            events = await first_found(self._paths, partial(self._list, client))
        # The right to list is not the right to watch, and only time shows that a watch is open.
        pause = WATCH_PAUSE if self.refused else 0
        marking_up = asyncio.get_running_loop().call_later(pause, self._mark_up)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_LIFETIME), contextlib.aclosing(events):
                    async for event in events:
                        self._apply(event["type"], event["object"])
        finally:
            marking_up.cancel()

    async def _list(self, client: Client, path: str) -> AsyncGenerator[Body]:
        """Replace the items with a new list, and return the events that follow it."""
        self.items, version = await client.list(path, self._selector, self._reduce)
        return client.watch(path, self._selector, version)

    def _mark_up(self) -> None:
        self.true_until, self._problem, self.refused = math.inf, "", False
        self._changed()

    def _apply(self, event: str, body: Body) -> None:
        uid = body["metadata"]["uid"]
        before = self.items.pop(uid, None)
        if event != "DELETED":
            check_count(len(self.items) + 1, self._name)
            self.items[uid] = self._reduce(body)
        if self.items.get(uid) != before:
            self._changed()
