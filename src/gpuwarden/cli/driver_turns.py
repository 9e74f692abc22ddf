"""Keeps `gpuwarden top` and a repair from having the driver open at once, where no agent runs.

They lock the folder of the device files, which is the one thing that all users share.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

_LONGEST_WAIT = 15.0
_PAUSE = 0.05


@contextlib.contextmanager
def turn_to_read(simulation: Path | None) -> Iterator[bool]:
    """Make a repair wait until the block ends. Yields False if one is under way."""
    with _opened(simulation) as folder:
        yield _lock(folder, fcntl.LOCK_SH)


@contextlib.contextmanager
def turn_to_repair(simulation: Path | None) -> Iterator[None]:
    """Wait for the readings that are under way, and let none begin during the block."""
    with _opened(simulation) as folder:
        give_up = time.monotonic() + _LONGEST_WAIT
        while not _lock(folder, fcntl.LOCK_EX) and time.monotonic() < give_up:
            if not _lock(folder, fcntl.LOCK_SH):  # another repair, which has a lock of its own
                break
            _lock(folder, fcntl.LOCK_UN)
            time.sleep(_PAUSE)
        yield


@contextlib.contextmanager
def _opened(simulation: Path | None) -> Iterator[int | None]:
    with contextlib.ExitStack() as stack:
        folder = None
        with contextlib.suppress(OSError):
            folder = os.open((simulation or Path("/")) / "dev", os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            stack.callback(_lock, folder, fcntl.LOCK_UN)  # a child may still have it open
        yield folder


def _lock(folder: int | None, how: int) -> bool:
    """Return False if someone else has the lock. Where there are no locks, nobody has."""
    try:
        if folder is not None:
            fcntl.flock(folder, how | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
