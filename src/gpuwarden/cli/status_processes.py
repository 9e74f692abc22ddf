"""The list of processes that `status --processes` and `top` show."""

import contextlib
import pwd
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from rich.text import Text

from gpuwarden.base.threads import start_thread
from gpuwarden.cli.terminal import column_widths, format_memory, format_percent, row, text
from gpuwarden.host.process_details import command_of
from gpuwarden.host.processes import has_root_of_host
from gpuwarden.model.processes import ProcessList, ProcessStatus
from gpuwarden.model.status_words import UNKNOWN

_OWN_PROC = Path("/proc")
_READ_TIMEOUT = 1.0
_READ_AGAIN_AFTER = 10.0
_OLD_AGENT = ProcessList(notes=("The agent's release lists no processes; restart it",))

_Details = tuple[str | None, str | None]


class CommandLines:
    """Adds the command lines and user names that this user can read."""

    def __init__(self) -> None:
        # By PID and start: when the reading began, and its result.
        self._readings: dict[tuple[int, float], tuple[float, futures.Future[_Details]]] = {}

    def add_to(self, listed: ProcessList | None) -> ProcessList:
        """Complete the list. Each process gets a thread, since reading a stuck one blocks."""
        if listed is None or listed.processes is None:
            return listed or _OLD_AGENT
        now, earlier, begun = time.monotonic(), self._readings, []
        uids = {each.pid: each.uid for each in listed.processes}
        self._readings = {}
        for key in listed.started.items():
            known = earlier.get(key)
            if not known or (known[1].done() and now > known[0] + _READ_AGAIN_AFTER):
                known = now, start_thread(partial(_read, Path(listed.proc), *key, uids[key[0]]))
                begun.append(known[1])
            self._readings[key] = known
        futures.wait(begun, _READ_TIMEOUT)
        found = {
            pid: reading.result()
            for (pid, _), (_, reading) in self._readings.items()
            if reading.done() and not reading.exception()
        }

        def completed(process: ProcessStatus) -> ProcessStatus:
            command, user = found.get(process.pid, (None, None))
            return replace(process, command=command, user=process.user or user)

        return replace(listed, processes=tuple(map(completed, listed.processes)))


def _read(agents_proc: Path, pid: int, started: float, uid: int | None) -> _Details:
    command, user = command_of(_OWN_PROC, pid, started), "root" if uid == 0 else None
    # A container's names for the users are not the host's.
    if command and uid and has_root_of_host(_OWN_PROC):
        with contextlib.suppress(KeyError):
            user = pwd.getpwuid(uid).pw_name
    return command or command_of(agents_proc, pid, started), user


def device_of(process: ProcessStatus) -> str:
    part = "" if process.instance_id is None else f".{process.instance_id}"
    return f"{process.gpu}{part}"


def user_of(process: ProcessStatus) -> str:
    return process.user or (UNKNOWN if process.uid is None else str(process.uid))


def place_of(process: ProcessStatus) -> str:
    """Name the job, the pod or else the container. A dash is a process of the host itself."""
    container = process.container and f"container {process.container}"
    return process.owner or container or (UNKNOWN if process.uid is None else "-")


class Column(NamedTuple):
    """A column of the table of processes."""

    heading: str
    cell: Callable[[ProcessStatus], str]
    # Its value for sorting, or None for a process that comes last.
    value: Callable[[ProcessStatus], float | str | None]
    is_number: bool = False
    # Whether the largest values come first.
    descends: bool = False


COLUMNS = (
    Column("GPU", device_of, lambda e: e.gpu * 2**32 + (e.instance_id or 0)),
    Column("PID", lambda e: str(e.pid), lambda e: e.pid, True),
    Column("USER", user_of, lambda e: None if e.uid is None else user_of(e).casefold()),
    Column("MEMORY", lambda e: format_memory(e.memory_bytes), lambda e: e.memory_bytes, True, True),
    Column(
        "UTIL",
        lambda e: format_percent(e.utilization_ratio),
        lambda e: e.utilization_ratio,
        True,
        True,
    ),
    Column("CONTAINER OR JOB", place_of, lambda e: e.owner or e.container),
    Column("COMMAND", lambda e: e.command or UNKNOWN, lambda e: e.command),
)
# The columns that give way where the terminal is too narrow: the user, the job and the command.
_FLEXIBLE = (2, 5, 6)
_RIGHT = tuple(number for number, each in enumerate(COLUMNS) if each.is_number)
_HEADINGS = tuple(each.heading for each in COLUMNS)


def in_order(
    processes: Iterable[ProcessStatus], column: Column = COLUMNS[0], *, reverse: bool = False
) -> list[ProcessStatus]:
    by_place = sorted(processes, key=lambda e: (e.gpu, e.instance_id or 0, e.pid))
    known = [each for each in by_place if column.value(each) is not None]
    known.sort(key=column.value, reverse=column.descends != reverse)  # type: ignore[arg-type]
    return known + [each for each in by_place if column.value(each) is None]


def matches(process: ProcessStatus, words: str) -> bool:
    """Whether each word is in one of the process's cells, in upper or lower case."""
    cells = " ".join([*(each.cell(process) for each in COLUMNS), process.container or ""])
    return all(word in cells.casefold() for word in words.casefold().split())


class ProcessTable:
    """Lays processes out in columns that together are at most `width` wide."""

    def __init__(
        self, processes: Sequence[ProcessStatus], width: int, headings: Sequence[str] = _HEADINGS
    ) -> None:
        self._headings = [text(each) for each in headings]
        self._cells = [[text(column.cell(each)) for column in COLUMNS] for each in processes]
        self._widths = column_widths([self._headings, *self._cells], width, _FLEXIBLE)

    def heading(self) -> Text:
        return row(self._headings, self._widths, _RIGHT)

    def line(self, number: int) -> Text:
        return row(self._cells[number], self._widths, _RIGHT)
