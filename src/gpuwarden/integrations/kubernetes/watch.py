"""Keeps a collection of the API server's objects up to date."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.timeouts import up_to
from gpuwarden.integrations.kubernetes import api
from gpuwarden.model.snapshot import SourceStatus, next_status

LIST_TIMEOUT = 60.0
# A connection can die silently, so every watch starts again from a list this often.
_WATCH_LIFETIME = 300
FIRST_RETRY, _LONGEST_RETRY = 0.5, 30.0
# The server's cache has no pages, and more objects than this take too much memory in one reply.
_MOST_FROM_CACHE = 500

_Item = TypeVar("_Item")


@dataclass(eq=False)
class Watch(Generic[_Item]):
    """Keeps what `reduce` makes of each object that matches the field `selector`, by UID."""

    name: str
    # The collection's path in each version of its API, best first.
    paths: Sequence[str]
    selector: str
    # It returns None for an object that is of no interest.
    reduce: Callable[[api.Body], _Item | None]
    changed: Callable[[], None]
    # Whether to list from the API server's cache. The first list may then be a little old.
    from_cache: bool = field(default=False, kw_only=True)
    # Whether to get every object from an API server that does not know the selector's field.
    is_selector_optional: bool = field(default=False, kw_only=True)
    # The cause and the remedy to report if the API server lacks the resource.
    if_missing: str = field(default="", kw_only=True)
    items: dict[str, _Item] = field(default_factory=dict)
    # When `items` stopped being current, on the monotonic clock. Infinite while it is.
    true_until: float = -math.inf
    # Whether the API server forbids the watch, or lacks the resource.
    refused: bool = False
    # The API server's clock, as of the last reply.
    server_time: Callable[[], float] = time.time
    _problem: str | None = None
    _status: SourceStatus | None = None
    # The resource version of the last list or event.
    _version: str = ""

    def status(self) -> SourceStatus | None:
        if self._problem is not None:
            self._status = next_status(self._status, self.name, self._problem, time.time())
        return self._status

    def mark_down(self, problem: str) -> None:
        self.true_until, self._problem = min(self.true_until, time.monotonic()), problem

    async def run(self, kubeconfig: Path | None) -> NoReturn:
        """List and watch for ever. A failure marks the watch as down until a retry works."""
        backoff = Backoff(FIRST_RETRY, _LONGEST_RETRY)
        while True:
            began = time.monotonic()
            try:
                with api.ignoring(api.GONE):  # the resource version has expired
                    async with api.connect(kubeconfig) as client:
                        await self._follow(client)
            except Exception as error:  # the client, the credentials or an odd object
                problem = self.if_missing if api.status_code(error) == api.NOT_FOUND else ""
                self.mark_down(problem or api.explain(error, f"list and watch on {self.name}"))
                self.refused = api.status_code(error) in (api.FORBIDDEN, api.NOT_FOUND)
                self.changed()
            if time.monotonic() - began > _LONGEST_RETRY:
                backoff.reset()
            await asyncio.sleep(backoff.next())

    async def _follow(self, client: api.Client) -> None:
        async with asyncio.timeout(LIST_TIMEOUT):
            events = await api.first_found(self.paths, partial(self._list, client))
        # The right to list is not the right to watch, and only time shows that a watch is open.
        pause = api.WATCH_PAUSE if self.refused else 0
        marking_up = asyncio.get_running_loop().call_later(pause, self._mark_up)
        try:
            async with up_to(_WATCH_LIFETIME), contextlib.aclosing(events):
                async for event in events:
                    self._apply(event["type"], event["object"])
        finally:
            marking_up.cancel()

    async def _list(self, client: api.Client, path: str) -> AsyncGenerator[api.Body]:
        """Replace the items with a new list, and return the events that follow it."""
        self.server_time = client.server_time
        with api.ignoring(*[api.BAD_REQUEST] * self.is_selector_optional):
            return await self._list_selected(client, path)
        # In pages, since the cache would send the whole cluster's objects in one reply.
        self.items, self._version = await client.list(path, "", self.reduce)
        return client.watch(path, "", self._version)

    async def _list_selected(self, client: api.Client, path: str) -> AsyncGenerator[api.Body]:
        read, found = partial(client.list, path, self.selector, self.reduce), None
        if self.from_cache and len(self.items) <= _MOST_FROM_CACHE:
            # A cache that cannot reach the version times out, as after a restore of etcd.
            with api.ignoring(api.TIMED_OUT, api.GONE), contextlib.suppress(api.ReplyTooLargeError):
                found = await read(not_older_than=self._version or "0")
        self.items, self._version = found or await read()
        return client.watch(path, self.selector, self._version)

    def _mark_up(self) -> None:
        self.true_until, self._problem, self.refused = math.inf, "", False
        self.changed()

    def _apply(self, event: str, body: api.Body) -> None:
        uid = body["metadata"]["uid"]
        self._version = body["metadata"].get("resourceVersion", self._version)
        before = self.items.pop(uid, None)
        if event != "DELETED" and (item := self.reduce(body)) is not None:
            api.check_count(len(self.items) + 1, self.name)
            self.items[uid] = item
        if self.items.get(uid) != before:
            self.changed()
