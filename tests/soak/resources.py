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

    def __str__(self) -> str:
        return (
            f"{self.processes} processes, {self.threads} threads, {self.files} open files, "
            f"{self.memory / 2**20:.2f} MiB"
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
    rollups = "".join((each / "smaps_rollup").read_text() for each in folders if _lives(each))
    return Usage(
        len(folders),
        sum(len(list((each / "task").iterdir())) for each in folders),
        sum(len(list((each / "fd").iterdir())) for each in folders),
        1024 * sum(map(int, _PRIVATE.findall(rollups))),
    )


def _lives(folder: Path) -> bool:
    """Whether a process still has memory to read. A zombie has none."""
    return (folder / "stat").read_text().rpartition(")")[2].split()[0] != "Z"
