"""Files in the state folder that must be whole after a crash, and have one writer."""

import fcntl
import os
from pathlib import Path
from typing import BinaryIO


def write_atomically(path: Path, data: bytes) -> None:
    """Raises OSError."""
    draft = path.with_name(path.name + ".new")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Lock:
    """The right to `path`. It ends with the process, however that ends."""

    def __init__(self, path: Path) -> None:
        self._path = path.with_name(path.name + ".lock")
        self._file: BinaryIO | None = None

    def acquire(self) -> None:
        """Makes the folder too. Raises OSError, and BlockingIOError while another has it."""
        if self._file:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Whoever can open the file can hold the lock.
        file = os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            file.close()
            raise
        self._file = file

    def release(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def explain(error: OSError) -> str:
    if isinstance(error, BlockingIOError):
        return "another agent is using it; give each agent its own --state-dir"
    return f"{error.strerror or error}; give --state-dir a writable folder with free space"
