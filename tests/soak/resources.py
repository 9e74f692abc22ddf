"""Measures what the agent's processes hold. They are all others in the PID namespace."""

import asyncio
import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from soak.run_clock import process_ids

_PRIVATE = re.compile(r"^(?:Anonymous|Swap): +([0-9]+) kB", re.MULTILINE)


class Usage(NamedTuple):
    processes: int
    threads: int
    files: int
    # Anonymous memory. Unlike PSS, it does not change when others map the same libraries.
    memory: int
    # The agent's own part of it.
    agent_memory: int

    def __str__(self) -> str:
        return (
            f"{self.processes} processes, {self.threads} threads, {self.files} open files, "
            f"{self.memory / 2**20:.2f} MiB, of which the agent has {self.agent_memory / 2**20:.2f}"
        )


async def least_usage(seconds: float) -> Usage:
    """Return the minimum of each resource over that time, since saves and requests come and go."""
    seen: list[Usage] = []
    end = time.monotonic() + seconds
    while time.monotonic() < end or not seen:
        with contextlib.suppress(OSError):  # a process has just ended
            seen.append(_usage())
        await asyncio.sleep(0.05)
    return Usage(*map(min, zip(*seen, strict=True)))


def _usage() -> Usage:
    folders = [Path(f"/proc/{pid}") for pid in process_ids() if pid != os.getpid()]
    folders = [each for each in folders if not _is_ended_orphan(each)]
    rollups = [(each / "smaps_rollup").read_text() for each in folders if _lives(each)]
    memory = [1024 * sum(map(int, _PRIVATE.findall(each))) for each in rollups]
    return Usage(
        len(folders),
        sum(len(list((each / "task").iterdir())) for each in folders),
        sum(len(list((each / "fd").iterdir())) for each in folders),
        sum(memory),
        memory[0],
    )


def _lives(folder: Path) -> bool:
    """Whether a process still has memory to read. A zombie has none."""
    return _stat(folder)[0] != "Z"


def _is_ended_orphan(folder: Path) -> bool:
    """A killed agent's children pass to the test, which is process 1 and reaps none."""
    return _stat(folder)[:2] == ["Z", "1"]


def _stat(folder: Path) -> list[str]:
    return (folder / "stat").read_text().rpartition(")")[2].split()
