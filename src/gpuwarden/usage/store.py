"""Keeps the usage records and team counters on disk, without ever making a cycle wait."""

import asyncio
import errno
import logging
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from gpuwarden.base import state_files
from gpuwarden.base.threads import SerialIO
from gpuwarden.model.usage import TeamCounter, UsageRecord
from gpuwarden.usage.settings import UsageSettings
from gpuwarden.usage.store_types import Changes, RecordPage, Selection, Stored, encode

if TYPE_CHECKING:
    from gpuwarden.usage.store_file import StoreFile

log = logging.getLogger(__name__)

_IO_TIMEOUT = 5.0
# Of the finished records that wait for the disk.
_MAX_BACKLOG_BYTES = 2**20
_REMEDIES = {
    errno.ENOSYS: "use another Python, or give --no-usage",
    errno.EBUSY: "end that program, and read the records with 'gpuwarden usage'",
    # The store's own error for a damaged file.
    None: "move it away, and the agent begins a new one",
}
_Result = TypeVar("_Result")


def store_path(state_dir: Path, *, is_simulated: bool) -> Path:
    return state_dir / f"usage{'.simulated' if is_simulated else ''}.sqlite"


class UsageStore:
    """The agent's access to the file. Call `load` until it succeeds, and then `save` regularly."""

    def __init__(
        self, path: Path, settings: UsageSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.path = path
        # Why records are not being saved, or nothing.
        self.problem = ""
        self.is_loaded = False
        self._settings, self._clock = settings, clock
        self._lock, self._io = state_files.Lock(path), SerialIO(_IO_TIMEOUT)
        # Readers have their own thread, so that no save waits in their queue.
        self._reader, self._reading = SerialIO(_IO_TIMEOUT), asyncio.Lock()
        self._file: StoreFile | None = None
        # Encoded, by id, oldest first.
        self._backlog: dict[str, bytes] = {}
        self._backlog_bytes = self._dropped = 0

    async def load(self) -> Stored:
        """Lock the file, and return what the last `save` left. Raises OSError."""
        stored = await self._run(self._load)
        self.is_loaded = True
        return stored

    def finish(self, record: UsageRecord) -> None:
        """Log a finished record now, and keep it for the next `save`."""
        encoded = encode(record)
        log.info("usage record", extra={"data": {"record": msgspec.json.decode(encoded)}})
        self._forget(record.id)
        self._backlog[record.id] = encoded
        self._backlog_bytes += len(encoded)
        while self._backlog_bytes > _MAX_BACKLOG_BYTES:
            self._forget(next(iter(self._backlog)))
            if not self._dropped:
                log.warning("too many usage records wait for the disk; the oldest are dropped")
            self._dropped += 1

    @property
    def unsaved(self) -> int:
        """The number of finished records that wait for a `save`."""
        return len(self._backlog)

    async def save(
        self,
        running: Iterable[UsageRecord],
        counters: Iterable[TeamCounter],
        now: float,
        notes: str = "",
    ) -> None:
        """Replace what `load` returns, and add the finished records, in one transaction.

        Raises OSError, and after a timeout may still take effect. On a full disk it may save all
        but the finished records, which then wait, and `problem` says so.
        """
        assert self.is_loaded, "saving would erase the running records and counters on disk"
        encoded = {record.id: encode(record) for record in running}
        for resumed in encoded.keys() & self._backlog.keys():
            self._forget(resumed)
        finished = dict(self._backlog)
        teams = {encode(each.labels): encode(each) for each in counters}
        changes = Changes(now, encoded, finished, teams, notes)
        if refusal := await self._run(lambda: self._opened().save(changes)):
            self._complain(refusal)
            return
        for record_id, saved in finished.items():
            if self._backlog.get(record_id) is saved:
                self._forget(record_id)
        if self._dropped:
            log.warning("%d usage records were not saved, and are only in the log", self._dropped)
            self._dropped = 0

    async def ended_since(self, moment: float) -> list[UsageRecord]:
        """Return the finished records that ended at or after a Unix time. Raises OSError."""
        selection = Selection(since=moment)
        waiting = self.waiting(selection)
        found, after = dict[str, UsageRecord](), 0
        while True:
            page = await self.page(selection, after)
            found |= {record.id: record for record in page.records}
            if page.next is None:
                return list((found | {record.id: record for record in waiting}).values())
            after = page.next

    def waiting(self, selection: Selection) -> list[UsageRecord]:
        """Return the selected finished records that are not on disk yet."""
        records = (msgspec.json.decode(each, type=UsageRecord) for each in self._backlog.values())
        return list(filter(selection.matches, records))

    async def page(self, selection: Selection, after: int = 0) -> RecordPage:
        """Read some of the selected finished records from the disk. Raises OSError."""

        def read() -> RecordPage:
            return (
                self._opened().page(selection, after)
                if self.path.exists()
                else RecordPage([], None)
            )

        async with self._reading:
            return await self._reader.run(read)

    def close(self) -> None:
        if self._io.is_idle:  # or a late write could meet another agent's
            self._lock.release()

    def _forget(self, record_id: str) -> None:
        self._backlog_bytes -= len(self._backlog.pop(record_id, b""))

    async def _run(self, work: Callable[[], _Result]) -> _Result:
        try:
            result = await self._io.run(work)
        except OSError as error:
            self._complain(error)
            raise
        self.problem = ""
        return result

    def _complain(self, error: OSError) -> None:
        self.problem = (
            f"usage records are not saved, since {self.path} cannot be used: {explain(error)}"
        )

    def _load(self) -> Stored:
        self._lock.acquire()
        return self._opened().load() if os.path.lexists(self.path) else Stored()

    def _opened(self) -> "StoreFile":
        if self._file is None:
            # SQLite is loaded only on a node that has something to store.
            try:
                from gpuwarden.usage.store_file import StoreFile
            except ModuleNotFoundError as error:
                raise OSError(errno.ENOSYS, "this Python was built without SQLite") from error

            limits = self._settings.usage_max_age, self._settings.usage_max_mib * 2**20
            self._file = StoreFile(self.path, *limits, self._clock)
        return self._file


def explain(error: OSError) -> str:
    """Return the cause and the remedy of one of the store's errors."""
    remedy = _REMEDIES.get(error.errno)
    return f"{error.strerror or error}; {remedy}" if remedy else state_files.explain(error)
