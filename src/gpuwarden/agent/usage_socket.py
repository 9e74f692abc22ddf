"""Answers `gpuwarden usage`. Every user may ask, and the kernel says who does."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from gpuwarden.agent.control import UNKNOWN_REQUEST, peer_credentials
from gpuwarden.model.usage import UsageRecord
from gpuwarden.usage.store import UsageStore, explain
from gpuwarden.usage.store_types import Question, RecordsAnswer, encode

_TIMEOUT = 5.0
# Of ordinary users, in all and for each.
_MAX_CLIENTS, _MAX_CLIENTS_OF_USER = 16, 4
# After an answer to an ordinary user, the next waits for so many times as long as it took.
_REST, _LONGEST_REST = 3, 0.2


class UsageAnswers:
    """Gives each connection one page of records, so that no question costs much."""

    def __init__(self, store: UsageStore, running: Callable[[], Iterable[UsageRecord]]) -> None:
        self._store, self._running = store, running
        self._clients = Counter[int]()
        self._turn = asyncio.Lock()

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            # The client has left or is too slow, or the agent is stopping.
            with contextlib.suppress(OSError, asyncio.CancelledError):
                uid = _peer_uid(writer)
                if uid in (0, os.geteuid()):
                    await self._serve(reader, writer, None)
                elif self._has_room(uid):
                    self._clients[uid] += 1
                    try:
                        await self._serve(reader, writer, uid)
                    finally:
                        self._clients -= Counter((uid,))
        finally:
            writer.transport.abort()  # close() would wait for a client that never reads

    def _has_room(self, uid: int) -> bool:
        return self._clients.total() < _MAX_CLIENTS and self._clients[uid] < _MAX_CLIENTS_OF_USER

    async def _serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, only_uid: int | None
    ) -> None:
        try:
            line = await asyncio.wait_for(reader.readuntil(), _TIMEOUT)
            question = msgspec.json.decode(line, type=Question)
        except (ValueError, RecursionError, EOFError, asyncio.LimitOverrunError):
            answer = RecordsAnswer(refusal=UNKNOWN_REQUEST)
        else:
            answer = await (
                self._answer(question) if only_uid is None else self._paced(question, only_uid)
            )
        writer.write(encode(answer) + b"\n")
        writer.transport.set_write_buffer_limits(0)
        await asyncio.wait_for(writer.drain(), _TIMEOUT)

    async def _paced(self, question: Question, uid: int) -> RecordsAnswer:
        own = replace(question, selection=replace(question.selection, uid=uid))
        async with self._turn:
            began = time.monotonic()
            answer = await self._answer(own)
            await asyncio.sleep(min(_REST * (time.monotonic() - began), _LONGEST_REST))
        return replace(answer, has_only_own=True)

    async def _answer(self, question: Question) -> RecordsAnswer:
        selection, store = question.selection, self._store
        if question.after is None:
            running = filter(selection.matches, self._running())
            return RecordsAnswer(
                [*store.waiting(selection), *running], next=0, problem=store.problem
            )
        try:
            page = await store.page(selection, question.after)
        except OSError as error:
            problem = f"the saved records are missing, since {store.path} cannot be read: "
            return RecordsAnswer(problem=problem + explain(error))
        return RecordsAnswer(page.records, page.next, page.damaged)


def _peer_uid(writer: asyncio.StreamWriter) -> int:
    return peer_credentials(writer.get_extra_info("socket"))[1]
