"""The client for the API server. It limits the size of every reply, after decompression.

Its libraries take several MiB, so only `connect` loads them.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.base.threads import in_thread
from gpuwarden.integrations.kubernetes.replies import ApiError as ApiError
from gpuwarden.integrations.kubernetes.replies import Body as Body
from gpuwarden.integrations.kubernetes.replies import ignoring as ignoring
from gpuwarden.integrations.kubernetes.replies import message_of, time_of
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.repair.fences import NoRightsError

if TYPE_CHECKING:
    from httpx2 import AsyncClient, Response

# The versions of the DRA API, best first.
DRA_APIS = [f"/apis/resource.k8s.io/{version}" for version in ("v1", "v1beta2", "v1beta1")]
BAD_REQUEST, FORBIDDEN, NOT_FOUND, CONFLICT, GONE, TIMED_OUT = 400, 403, 404, 409, 410, 504
CALL_TIMEOUT = 10.0
_IMPORT_TIMEOUT = 60.0

MAX_REPLY = 16 * 2**20
# By default the API server accepts no object over 3 MiB.
MAX_WATCH_EVENT = 4 * 2**20
MAX_OBJECTS = 20_000

# The shortest time between two requests to watch.
WATCH_PAUSE = 1.0
# To connect, read, write and get a connection. A watch may be silent for any time.
_WATCH_TIMEOUTS = (CALL_TIMEOUT, None, CALL_TIMEOUT, CALL_TIMEOUT)
# Few nodes have more pods, and later pages cost the API server more than the first.
_PAGE_SIZE = 250

_Item = TypeVar("_Item")


class ReplyTooLargeError(Exception):
    """A reply is past a limit. The message names the cause and the remedy."""


class _Page(msgspec.Struct):
    metadata: dict[str, Any] = {}
    # Decoded one at a time, since a whole page would take many times its size in memory.
    items: list[msgspec.Raw] | None = None


class Client:
    """Makes requests by path. Its methods raise ApiError, and whatever httpx raises."""

    def __init__(self, http: "AsyncClient") -> None:
        self._http = http
        # The last reply's Date header, and when it came, on the monotonic clock.
        self._date = "", 0.0

    def server_time(self) -> float:
        """Return the time by the API server's clock. Without a reply that tells, it is our own."""
        date, received = self._date
        sent = time_of(date)
        return time.time() if sent is None else sent + time.monotonic() - received

    async def get(self, path: str) -> Body:
        return msgspec.json.decode(await self._call("GET", path), type=dict[str, Any])

    async def create(self, path: str, body: Body, **query: str) -> Body:
        reply = await self._call("POST", path, json=body, params=query)
        return msgspec.json.decode(reply, type=dict[str, Any])

    async def delete(self, path: str, uid: str | None = None) -> None:
        """With a `uid`, another object of the same name is spared, and the status is 409."""
        await self._call("DELETE", path, json={"preconditions": {"uid": uid}} if uid else {})

    async def patch(self, path: str, body: Body, kind: str = "merge", **query: str) -> None:
        """Send a patch of the `kind` "merge" or "strategic-merge"."""
        headers = {"Content-Type": f"application/{kind}-patch+json"}
        await self._call("PATCH", path, json=body, headers=headers, params=query)

    async def list(
        self,
        path: str,
        selector: str,
        reduce: Callable[[Body], _Item | None],
        labels: str = "",
        not_older_than: str = "",
    ) -> tuple[dict[str, _Item], str]:
        """Return what `reduce` makes of each object, by UID, and the list's resource version.

        An object is left out if that is None.
        With the version `not_older_than` ("0" for any), the server's cache answers in one page.
        """
        items: dict[str, _Item] = {}
        selectors = {"fieldSelector": selector} | ({"labelSelector": labels} if labels else {})
        paged = selectors | {"limit": str(_PAGE_SIZE)}
        # With a limit, many versions of Kubernetes would read every pod of the cluster from etcd.
        cached = {"resourceVersion": not_older_than, "resourceVersionMatch": "NotOlderThan"}
        query = selectors | cached if not_older_than else paged
        while True:
            page = msgspec.json.decode(await self._call("GET", path, params=query), type=_Page)
            for body in map(msgspec.json.decode, page.items or ()):
                if (item := reduce(body)) is not None:
                    items[body["metadata"]["uid"]] = item
                check_count(len(items), path.rpartition("/")[2])
            if not page.metadata.get("continue"):
                return items, page.metadata.get("resourceVersion", "")
            query = paged | {"continue": page.metadata["continue"]}
            del page  # frees its bytes before the next page arrives

    async def watch(self, path: str, selector: str, version: str) -> AsyncGenerator[Body]:
        """Yield the events after the resource `version`. A watch that ends is opened again."""
        while True:
            opened = time.monotonic()
            query = {"fieldSelector": selector, "resourceVersion": version, "watch": "true"}
            async with (
                self._open("GET", path, params=query, timeout=_WATCH_TIMEOUTS) as response,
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
            content = bytearray()
            async with contextlib.aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    content += chunk
                    if len(content) > MAX_REPLY:
                        raise _too_large("a reply", MAX_REPLY)
            return content

    @contextlib.asynccontextmanager
    async def _open(self, method: str, path: str, **options: Any) -> AsyncGenerator["Response"]:
        options.setdefault("timeout", CALL_TIMEOUT)
        async with self._http.stream(method, path, **options) as response:
            self._date = response.headers.get("Date", ""), time.monotonic()
            if not response.is_success:
                await response.aread()
                raise ApiError(response.status_code, message_of(response))
            yield response


@contextlib.asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncGenerator[Client]:
    """Open a client with fresh credentials. Without a kubeconfig it uses the service account."""
    try:
        # In a thread, so that a stalled disk does not stop the agent.
        module = await in_thread(_load_libraries, _IMPORT_TIMEOUT)
    except OSError as error:
        raise ActionError(
            f"cannot read gpuwarden's own files: {error.strerror}; check their disk"
        ) from error
    async with contextlib.aclosing(await module.http_client(kubeconfig)) as http:
        yield Client(http)


@contextlib.asynccontextmanager
async def session(settings: KubernetesSettings, goal: str, rights: str) -> AsyncGenerator[Client]:
    """Open a client for a few calls that need `rights`. Any failure becomes an ActionError."""
    require(settings, goal)
    with explaining(rights):
        async with connect(settings.kubeconfig) as client, asyncio.timeout(CALL_TIMEOUT):
            yield client


@contextlib.contextmanager
def explaining(rights: str) -> Iterator[None]:
    """Turn any failure into an ActionError, which is a NoRightsError if access is forbidden."""
    try:
        yield
    except ActionError:
        raise
    except Exception as error:  # the client or the credentials
        kind = NoRightsError if status_code(error) == FORBIDDEN else ActionError
        raise kind(f"Kubernetes: {explain(error, rights)}") from error


def require(settings: KubernetesSettings, goal: str) -> None:
    """Raise NoRightsError unless the agent has credentials for the API server."""
    if not settings.has_api:
        raise NoRightsError(f"{goal} needs the API server; give --kubeconfig or a service account")


async def read_config_map(kubeconfig: Path | None, namespace: str, name: str, key: str) -> str:
    """Return the text under one key of a ConfigMap. Raises InputError."""
    title = f"the ConfigMap {namespace}:{name}"
    try:
        async with connect(kubeconfig) as client, asyncio.timeout(CALL_TIMEOUT):
            found = await client.get(f"/api/v1/namespaces/{namespace}/configmaps/{name}")
    except Exception as error:  # the client or the credentials
        if status_code(error) == NOT_FOUND:
            raise InputError(f"{title} does not exist; create it, or correct its name") from error
        raise InputError(f"{title}: {explain(error, 'get on configmaps')}") from error
    text = (found.get("data") or {}).get(key)
    if not isinstance(text, str):
        raise InputError(f"{title} has no key {key!r}; put the counters there")
    return text


async def first_found(paths: Sequence[str], call: Callable[[str], Awaitable[_Item]]) -> _Item:
    """Try `call` on one version of an API after another, until the status is not 404."""
    for path in paths[:-1]:
        with ignoring(NOT_FOUND):
            return await call(path)
    return await call(paths[-1])


def status_code(error: Exception) -> int | None:
    return error.code if isinstance(error, ApiError) else None


def explain(error: Exception, rights: str) -> str:
    """Return the cause and the remedy of a failed request that needed these `rights`."""
    if status_code(error) == FORBIDDEN:
        return forbidden(rights)
    if status_code(error) == NOT_FOUND:
        return "the API server does not have this resource"
    if isinstance(error, ReplyTooLargeError | ActionError | InputError):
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


@cache
def _load_libraries() -> Any:
    """Import all that a request needs. anyio, under httpx, loads its parts only on first use."""
    anyio = import_module("anyio")
    anyio.run(anyio.sleep, 0)
    return import_module(f"{__package__}.credentials")


async def _lines(response: "Response") -> AsyncGenerator[bytes]:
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
