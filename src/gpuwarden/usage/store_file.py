"""The SQLite file of usage records. Every call blocks, and opens the file anew."""

import contextlib
import errno
import logging
import os
import sqlite3
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuwarden.base import state_files
from gpuwarden.base.text import brief
from gpuwarden.model.usage import TeamCounter, UsageRecord
from gpuwarden.usage.store_types import Changes, RecordPage, Selection, Stored, parent_job_id

log = logging.getLogger(__name__)

VERSION = 1
# `age_clock` is in seconds, and goes on across restarts without following the wall clock's jumps.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE last_save (saved_at REAL NOT NULL, age_clock REAL NOT NULL, notes TEXT NOT NULL);
CREATE TABLE counters (key TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE running (key TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE finished (
    position INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, age_clock REAL NOT NULL,
    ended_at REAL NOT NULL, uid INTEGER, user TEXT, job_id TEXT, parent_job_id TEXT, pod TEXT,
    json TEXT NOT NULL
);
CREATE INDEX by_end ON finished (ended_at);
CREATE INDEX by_job ON finished (job_id) WHERE job_id IS NOT NULL;
CREATE INDEX by_parent_job ON finished (parent_job_id) WHERE parent_job_id IS NOT NULL;
CREATE INDEX by_pod ON finished (pod) WHERE pod IS NOT NULL;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_JOURNAL_BYTES = 256 * 1024
_LOCK_TIMEOUT = 3.0
_PRUNE_BATCH, _PRUNE_SECONDS = 50, 1.0
# A page has up to so many records, from up to so many positions.
_PAGE_RECORDS, _PAGE_POSITIONS = 200, 10_000
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_Value = TypeVar("_Value")


class UnusableFileError(OSError):
    """The file is damaged, or has another version."""


class StoreFile:
    """The agent's file. Its methods raise OSError. `load` and `save` set an unusable file aside."""

    def __init__(
        self, path: Path, max_age: float, max_bytes: int, clock: Callable[[], float]
    ) -> None:
        self._path, self._max_age, self._max_bytes, self._clock = path, max_age, max_bytes, clock
        # The age clock less `clock`, from the first save on.
        self._age_offset: float | None = None

    def load(self) -> Stored:
        return self._write(_load)

    def save(self, changes: Changes) -> OSError | None:
        """Save the changes. If only the finished records found no room, return why."""
        refusal = None
        try:
            self._write(lambda database: self._save(database, changes))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EIO) or not changes.finished:
                raise
            # The rest mostly fits where it was before.
            refusal = error
            self._write(lambda database: self._save(database, changes._replace(finished={})))
        return refusal

    def page(self, selection: Selection, after: int) -> RecordPage:
        return read_page(self._path, selection, after)

    def _write(self, work: Callable[[sqlite3.Connection], _Value]) -> _Value:
        try:
            with _connected(self._path, create=True) as database:
                return work(database)
        except UnusableFileError as error:
            self._set_aside(error)
        with _connected(self._path, create=True) as database:
            return work(database)

    def _set_aside(self, error: UnusableFileError) -> None:
        aside = self._path.with_name(f"{self._path.name}.damaged-{time.time_ns()}")
        with contextlib.suppress(FileNotFoundError):
            Path(f"{self._path}-journal").rename(f"{aside}-journal")
        self._path.rename(aside)
        log.error(
            "%s cannot be used (%s) and is kept as %s; the usage records begin again",
            *(self._path, error, aside.name),
        )

    def _save(self, database: sqlite3.Connection, changes: Changes) -> None:
        database.execute("BEGIN IMMEDIATE")
        age_clock = self._age_clock(database, changes.now)
        database.execute("DELETE FROM last_save")
        database.execute(
            "INSERT INTO last_save VALUES (?, ?, ?)", (changes.now, age_clock, changes.notes)
        )
        _replace(database, "counters", {k.decode(): v for k, v in changes.counters.items()})
        begun = _replace(database, "running", changes.running)
        database.executemany("DELETE FROM finished WHERE id = ?", zip(begun))
        database.executemany(
            "INSERT OR REPLACE INTO finished VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            _finished_rows(changes.finished.values(), age_clock),
        )
        database.execute("COMMIT")
        try:
            self._prune(database)
        except (OSError, sqlite3.OperationalError) as error:  # the next save prunes again
            log.debug("old usage records are not deleted yet: %s", error)

    def _age_clock(self, database: sqlite3.Connection, now: float) -> float:
        saved_at, age_clock, _ = _last_save(database)
        if self._age_offset is None:
            # Only the wall clock knows how long no agent ran, and it may have jumped.
            pause = min(max(now - (saved_at or now), 0), self._max_age / 10)
            self._age_offset = age_clock + pause - self._clock()
        return self._clock() + self._age_offset

    def _prune(self, database: sqlite3.Connection) -> None:
        """Delete the oldest finished records, in steps that keep the journal small."""
        oldest = f"SELECT position FROM finished ORDER BY position LIMIT {_PRUNE_BATCH}"
        delete = f"DELETE FROM finished WHERE position IN ({oldest}) AND (? OR age_clock < ?)"
        too_old = self._clock() + (self._age_offset or 0) - self._max_age
        deadline = time.monotonic() + _PRUNE_SECONDS
        while time.monotonic() < deadline:
            is_too_large = self._path.stat().st_size + _JOURNAL_BYTES > self._max_bytes
            if not database.execute(delete, (is_too_large, too_old)).rowcount:
                return


def read_running(path: Path) -> RecordPage:
    """Return the records that were running at the last save. Raises OSError."""
    with _connected(path, create=False) as database:
        rows = database.execute("SELECT json FROM running").fetchall()
    records = _decoded(rows, UsageRecord)
    return RecordPage(records, None, len(rows) - len(records))


def read_page(path: Path, selection: Selection, after: int) -> RecordPage:
    """Return selected finished records after a position. Raises OSError.

    The work is limited, since the agent cannot save meanwhile. So a page may be empty.
    """
    conditions = {
        "(job_id = :job OR parent_job_id = :job)": selection.job,
        "pod = :pod": selection.pod,
        "user = :user": selection.user,
        "uid = :uid": selection.uid,
        "+ended_at >= :since": selection.since,
    }
    where = "".join(f" AND {text}" for text, value in conditions.items() if value is not None)
    with _connected(path, create=False) as database:
        first, last = database.execute(
            "SELECT (SELECT min(position) FROM finished), (SELECT max(position) FROM finished)"
        ).fetchone()
        if selection.since is not None and not after:  # an agent's start need not read all
            (first,) = database.execute(
                "SELECT min(+position) FROM finished WHERE ended_at >= ?", (selection.since,)
            ).fetchone()
        if first is None:
            return RecordPage([], None)
        is_indexed = selection.job is not None or selection.pod is not None
        after = max(after, first - 1)
        until = last if is_indexed else after + _PAGE_POSITIONS
        # A plus keeps SQLite from searching by that column.
        position = "+position" if is_indexed else "position"
        rows = database.execute(
            f"SELECT json, position FROM finished WHERE {position} > :after "
            f"AND {position} <= :until{where} ORDER BY {position} LIMIT {_PAGE_RECORDS}",
            msgspec.structs.asdict(selection) | {"after": after, "until": until},
        ).fetchall()
    if len(rows) == _PAGE_RECORDS:
        until = rows[-1][1]
    records = _decoded(rows, UsageRecord)
    selected = list(filter(selection.matches, records))
    return RecordPage(selected, until if until < last else None, len(rows) - len(records))


@contextlib.contextmanager
def _connected(path: Path, *, create: bool) -> Iterator[sqlite3.Connection]:
    """Open the file and check its version. Turns SQLite's errors into OSError."""
    if create:
        _make_private(path)
    if not stat.S_ISREG(path.stat().st_mode):
        raise UnusableFileError("it is not a regular file")
    try:
        # Even a reader opens it for writing if it may, to undo a write that a crash cut short.
        uri = f"{path.absolute().as_uri()}?mode=rw"
        opened = sqlite3.connect(uri, _LOCK_TIMEOUT, isolation_level=None, uri=True)
        with contextlib.closing(opened) as database:
            database.text_factory = bytes
            database.execute("PRAGMA cache_size = -128")  # KiB
            database.execute("PRAGMA temp_store = MEMORY")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            is_new = not version and not database.execute("SELECT 1 FROM sqlite_master").fetchall()
            if is_new and not create:
                raise FileNotFoundError(errno.ENOENT, "it is empty")
            if version != VERSION and not is_new:
                raise UnusableFileError(
                    f"it has version {version}, which this release does not know"
                )
            if is_new:
                database.executescript(_SCHEMA)
            if create:
                # A journal that stays needs no new space on a full disk.
                database.execute("PRAGMA journal_mode = PERSIST")
                database.execute(f"PRAGMA journal_size_limit = {_JOURNAL_BYTES}")
            yield database
    except sqlite3.Error as error:
        raise _as_os_error(error) from error


def _make_private(path: Path) -> None:
    """Create the file if it is missing, for this user alone. SQLite gives its journal that mode."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        state_files.make_folder(path.parent)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    else:
        if stat.S_ISREG(mode) and mode & 0o077:
            path.chmod(0o600)
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}-journal").chmod(0o600)


def _as_os_error(error: sqlite3.Error) -> OSError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in _DAMAGE:
        return UnusableFileError(f"it is damaged: {brief(error)}")
    if code == sqlite3.SQLITE_FULL:
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if code == sqlite3.SQLITE_BUSY:
        return OSError(errno.EBUSY, "another program keeps it locked")
    return OSError(errno.EIO, brief(error))


def _last_save(database: sqlite3.Connection) -> tuple[float | None, float, bytes]:
    last = database.execute("SELECT saved_at, age_clock, notes FROM last_save").fetchone()
    try:
        return msgspec.convert(last or (None, 0.0, b""), tuple[float | None, float, bytes])
    except msgspec.ValidationError as error:
        raise UnusableFileError(f"it is damaged: {brief(error)}") from error


def _load(database: sqlite3.Connection) -> Stored:
    saved_at, _, notes = _last_save(database)
    running = database.execute("SELECT json FROM running").fetchall()
    counters = database.execute("SELECT json FROM counters").fetchall()
    stored = Stored(
        saved_at,
        _decoded(running, UsageRecord),
        _decoded(counters, TeamCounter),
        notes.decode(errors="replace"),
    )
    if lost := len(running) + len(counters) - len(stored.running) - len(stored.counters):
        log.error("%d running usage records or counters are damaged, and begin again", lost)
    return stored


def _decoded(rows: Iterable[tuple[bytes, ...]], kind: type[_Value]) -> list[_Value]:
    """Decode the first column, leaving out what is damaged."""
    values = []
    for row in rows:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            values.append(msgspec.json.decode(row[0], type=kind))
    return values


def _replace(database: sqlite3.Connection, table: str, rows: Mapping[str, bytes]) -> list[str]:
    """Make a table hold `rows`, writing only those that have changed. Return the new keys."""
    stored = dict(database.execute(f"SELECT key, rowid FROM {table}"))
    kept, added = [], {}
    for key, encoded in rows.items():
        if (row := stored.pop(key.encode(errors="replace"), None)) is None:
            added[key] = encoded.decode()
        else:
            kept.append((encoded.decode(), row))
    database.executemany(f"DELETE FROM {table} WHERE rowid = ?", zip(stored.values()))
    database.executemany(f"UPDATE {table} SET json = ?1 WHERE rowid = ?2 AND json != ?1", kept)
    database.executemany(f"INSERT INTO {table} VALUES (?, ?)", added.items())
    return list(added)


def _finished_rows(records: Iterable[bytes], age_clock: float) -> Iterator[tuple[object, ...]]:
    for encoded in records:
        for record in _decoded([(encoded,)], UsageRecord):
            owner = record.owner
            names = owner.get("user"), owner.get("job_id"), parent_job_id(record), owner.get("pod")
            yield record.id, age_clock, record.end, record.uid, *names, encoded.decode()
