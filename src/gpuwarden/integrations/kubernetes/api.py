"""The API server: credentials, errors, and a watch that keeps itself alive."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import httpx2
import msgspec
from lightkube import ApiError, AsyncClient, KubeConfig
from lightkube.generic_resource import create_global_resource

from gpuwarden.base.errors import InputError
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.yaml_files import read_yaml
from gpuwarden.integrations.kubernetes.api_limits import (
    ReplyTooLargeError,
    check_count,
    limit_response,
)
from gpuwarden.model.snapshot import SourceStatus, next_status

DRA_GROUP = "resource.k8s.io"
DRA_VERSIONS = ("v1", "v1beta2", "v1beta1")
UNAUTHORIZED, FORBIDDEN, NOT_FOUND, GONE = 401, 403, 404, 410
CALL_TIMEOUT = 10.0
LIST_TIMEOUT = 60.0
NODE = create_global_resource("", "v1", "Node", "nodes")

# A connection can die without a word, so every watch is begun anew from a list this often.
_WATCH_LIFETIME = 300
_WATCH_PACE = 1.0
_LONGEST_RETRY = 30.0
# Few nodes have more pods, and later pages cost the API server more than the first.
_PAGE_SIZE = 250

_Item = TypeVar("_Item")
_files = SerialIO(timeout=5.0)

for _name in ("httpx", "httpx2", "httpcore", "httpcore2"):  # they log every request
    logging.getLogger(_name).setLevel(logging.WARNING)


@contextlib.asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Any]:
    """Reads the credentials anew, which picks up rotated ones. None is the service account."""
    client = await _read_credentials(lambda: AsyncClient(_credentials(kubeconfig)))
    last_watch = -math.inf

    async def pace(request: Any) -> None:
        nonlocal last_watch
        if "watch" in request.url.params:
            await asyncio.sleep(last_watch + _WATCH_PACE - time.monotonic())
            last_watch = time.monotonic()

    # lightkube reopens an ended watch without a pause, takes replies of any size, and reads the
    # token on the event loop. It has no public way to change any of that.
    http = client._client._client
    http.event_hooks["request"].append(pace)
    http.event_hooks["response"].append(limit_response)
    if (user := client.config.user) and user.token_file:
        http.auth = _TokenFile(Path(user.token_file))
    try:
        yield client
    finally:
        await client.close()


class _TokenFile(httpx2.Auth):
    """A bearer token from a file, which is read again when the API server refuses it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = ""

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        for _ in range(2):
            self._token = self._token or (await _read_credentials(self._path.read_text)).strip()
            request.headers["Authorization"] = f"Bearer {self._token}"
            if (yield request).status_code != UNAUTHORIZED:
                return
            self._token = ""


async def _read_credentials(read: Callable[[], _Item]) -> _Item:
    try:
        return await _files.run(read)
    except TimeoutError as error:
        raise InputError("reading the kubeconfig, a certificate or the token hangs") from error


def _credentials(kubeconfig: Path | None) -> KubeConfig:
    if kubeconfig is None:
        return KubeConfig.from_service_account()
    path = kubeconfig.expanduser()
    content = read_yaml(path)
    if not isinstance(content, dict) or not {"clusters", "contexts"} <= content.keys():
        raise InputError(f"{path} is no kubeconfig, since it lacks clusters or contexts")
    return KubeConfig.from_dict(content, fname=path)


def status_code(error: Exception) -> int | None:
    if isinstance(error, httpx2.HTTPStatusError) and error.response is not None:
        return error.response.status_code
    return error.status.code if isinstance(error, ApiError) else None  # from within a watch


def explain(error: Exception, rights: str) -> str:
    if status_code(error) == FORBIDDEN:
        return forbidden(rights)
    if status_code(error) == NOT_FOUND:
        return "the API server does not have this resource"
    if isinstance(error, ReplyTooLargeError):
        return str(error)
    if isinstance(error, TimeoutError):
        return "the API server's answer takes too long; check it and the network"
    cause = str(error).partition("\n")[0][:200] or type(error).__name__
    return f"{cause}; check the API server and the credentials"


def forbidden(rights: str) -> str:
    return f"access is forbidden; grant {rights}"


def no_such_node(name: str) -> str:
    return f"there is no node {name!r}; set NODE_NAME to its name in Kubernetes"


class _Page(msgspec.Struct):
    metadata: dict[str, Any] = {}
    items: list[msgspec.Raw] | None = None


async def list_objects(
    client: Any,
    kind: Any,
    selection: Mapping[str, Any],
    reduce: Callable[[Mapping[str, Any]], _Item],
) -> tuple[dict[str, _Item], str]:
    """Returns what `reduce` makes of each object, by UID, and the list's resource version.

    lightkube's own list decodes a whole page at once, at many times its size in memory.
    """
    fields = ",".join(f"{name}={value}" for name, value in selection["fields"].items())
    options = {"limit": _PAGE_SIZE, "fieldSelector": fields}
    inner, items = client._client, {}
    request = inner.prepare_request(
        "list", kind, namespace=selection.get("namespace"), params=options
    )
    while True:
        response = await inner.send(inner.build_adapter_request(request), stream=True)
        async with contextlib.aclosing(response):
            if not response.is_success:
                await response.aread()
                raise ApiError(request=response.request, response=response)
            content = bytearray()
            async for chunk in response.aiter_bytes():
                content += chunk
        page = msgspec.json.decode(content, type=_Page)
        for body in map(msgspec.json.decode, page.items or ()):
            items[body["metadata"]["uid"]] = reduce(body)
            check_count(len(items), request.url.rpartition("/")[2])
        if not page.metadata.get("continue"):
            return items, page.metadata.get("resourceVersion", "")
        request.params["continue"] = page.metadata["continue"]
        del page  # it keeps its bytes, which would lie beside the next page's


class Watch(Generic[_Item]):
    """The objects of one kind that match `selection`, each boiled down by `reduce`.

    `versions` holds the kind in each API version, best first.
    """

    def __init__(
        self,
        name: str,
        versions: Sequence[Any],
        selection: Mapping[str, Any],
        reduce: Callable[[Mapping[str, Any]], _Item],
        changed: Callable[[], None],
    ) -> None:
        self.items: dict[str, _Item] = {}
        # On the monotonic clock; infinite while the watch is live.
        self.true_until = -math.inf
        self.refused = False
        self._name = name
        self._versions = versions
        self._selection = selection
        self._reduce = reduce
        self._changed = changed
        self._problem: str | None = None
        self._status: SourceStatus | None = None

    def status(self) -> SourceStatus | None:
        if self._problem is not None:
            self._status = next_status(self._status, self._name, self._problem, time.time())
        return self._status

    async def run(self, kubeconfig: Path | None) -> NoReturn:
        delay = 0.5
        while True:
            began = time.monotonic()
            try:
                async with connect(kubeconfig) as client:
                    await self._follow(client)
            # Whatever the client, the credentials or an odd object raise must stay in here.
            except Exception as error:
                if status_code(error) != GONE:
                    self._fail(error)
            delay = 0.5 if time.monotonic() - began > _LONGEST_RETRY else delay
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY)

    async def _follow(self, client: Any) -> None:
        async with asyncio.timeout(LIST_TIMEOUT):
            kind, version = await self._list(client)
        # The right to list is not the right to watch, and only time shows that a watch is open.
        pause = _WATCH_PACE if self.refused else 0
        going_live = asyncio.get_running_loop().call_later(pause, self._go_live)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_LIFETIME):
                    events = client.watch(kind, resource_version=version, **self._selection)
                    async with contextlib.aclosing(events):
                        async for event, body in events:
                            self._apply(event, body)
        finally:
            going_live.cancel()

    def _go_live(self) -> None:
        self.true_until, self._problem, self.refused = math.inf, "", False
        self._changed()

    async def _list(self, client: Any) -> tuple[Any, str]:
        for kind in self._versions:
            try:
                self.items, version = await list_objects(
                    client, kind, self._selection, self._reduce
                )
            except ApiError as error:
                if status_code(error) == NOT_FOUND and kind is not self._versions[-1]:
                    continue
                raise
            break
        return kind, version

    def _apply(self, event: str, body: Mapping[str, Any]) -> None:
        uid = body["metadata"]["uid"]
        before = self.items.pop(uid, None)
        if event != "DELETED":
            check_count(len(self.items) + 1, self._name)
            self.items[uid] = self._reduce(body)
        if self.items.get(uid) != before:
            self._changed()

    def mark_down(self, problem: str) -> None:
        self.true_until, self._problem = min(self.true_until, time.monotonic()), problem

    def _fail(self, error: Exception) -> None:
        self.mark_down(explain(error, f"list and watch on {self._name}"))
        self.refused = status_code(error) in (FORBIDDEN, NOT_FOUND)
        self._changed()
