"""Looks names up in the background, so that no cycle waits and a label changes at most once."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

from gpuwarden.base.errors import ActionError
from gpuwarden.base.timeouts import wait_event
from gpuwarden.integrations import Context

_Key = TypeVar("_Key")

# A new owner is held back for this long, so that its first series already has the name.
NAME_TIMEOUT = 2.0
RETRY_PAUSE = 30.0
_LONGEST_NAME = 128


@dataclass(slots=True)
class _Entry:
    wanted_at: float
    used_at: float
    name: str = ""
    asked_at: float = -math.inf
    problem: str = ""


class Names(Generic[_Key]):
    """The names of the keys in use. A key keeps its first name until it has been out of use."""

    def __init__(self, look_up: Callable[[_Key], Awaitable[str]], context: Context) -> None:
        """`look_up` returns an empty text for a key without a name, or raises ActionError."""
        self._look_up, self._clock, self._changed = look_up, context.clock, context.changed
        self._entries: dict[_Key, _Entry] = {}
        self._is_due = asyncio.Event()

    @property
    def problem(self) -> str:
        """Why a name is missing, if its lookup has failed."""
        return next((each.problem for each in self._entries.values() if each.problem), "")

    def want(self, keys: Collection[_Key]) -> None:
        """Take the keys that are in use now, and have the missing names looked up."""
        now, earlier = self._clock(), self._entries
        self._entries = {key: e for key, e in earlier.items() if now - e.used_at < RETRY_PAUSE}
        for key in keys:
            self._entries[key] = entry = earlier.get(key) or _Entry(now, now)
            entry.used_at = now
        if self._next_due():
            self._is_due.set()

    def get(self, key: _Key) -> str | None:
        """Return the name of a wanted key: empty if it has none, None if it is worth a wait."""
        entry = self._entries[key]
        is_new = entry.asked_at == -math.inf and self._clock() < entry.wanted_at + NAME_TIMEOUT
        return None if is_new else entry.name

    async def keep_looking_up(self) -> NoReturn:
        while True:
            await wait_event(math.inf, self._is_due)
            self._is_due.clear()
            await self.look_up_due()

    async def look_up_due(self) -> None:
        while due := self._next_due():
            key, entry = due
            before = entry.asked_at == -math.inf, entry.problem
            try:
                name, entry.problem = await self._look_up(key), ""
            except ActionError as error:
                name, entry.problem = "", str(error)
            entry.name = name if name.isprintable() and len(name) <= _LONGEST_NAME else ""
            entry.asked_at = self._clock()
            if entry.name or before != (False, entry.problem):
                self._changed()

    def _next_due(self) -> tuple[_Key, _Entry] | None:
        """Choose the entry to look up. New ones come first."""
        latest = self._clock() - RETRY_PAUSE
        due = [(key, e) for key, e in self._entries.items() if not e.name and e.asked_at <= latest]
        return min(due, key=lambda each: each[1].asked_at, default=None)
