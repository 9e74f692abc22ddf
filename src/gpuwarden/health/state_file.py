"""Stores the health state of this boot for the next agent."""

import contextlib
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuwarden.base.state_files import Lock, load, read, write_atomically
from gpuwarden.model.health import HealthState

_VERSION = 1
_LOSS = "the stored health issues are lost, so look through the kernel log for XIDs"


class _Saved(Struct):
    version: int
    boot_id: str
    health: HealthState


class HealthFile:
    """The file health.json. Its methods block, apart from `encode`."""

    def __init__(self, path: Path, boot_id: str) -> None:
        self.path = path
        self._boot_id = boot_id
        # Held by the file's one writer.
        self.lock = Lock(path)

    def load(self) -> HealthState:
        """Read the state, which is empty after a reboot. Raises OSError."""
        saved = load(self.path, _Saved, _VERSION, _LOSS)
        if saved is None:
            return HealthState()
        # After a reboot, all of the kernel log is new.
        return saved.health if saved.boot_id == self._boot_id else HealthState(-1)

    def check(self) -> None:
        """Raise OSError or ValueError unless `load` would accept the file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            read(self.path, _Saved, _VERSION)

    def load_with_time(self) -> tuple[HealthState, float]:
        """Read the state, and when it was written. Raises OSError."""
        stored = self.load()
        try:
            return stored, self.path.stat().st_mtime
        except FileNotFoundError:
            return stored, 0.0

    def encode(self, state: HealthState) -> bytes:
        return msgspec.json.encode(_Saved(_VERSION, self._boot_id, state))

    def save(self, encoded: bytes) -> None:
        """Take the lock and write the file. Raises OSError."""
        self.lock.acquire()
        write_atomically(self.path, encoded)
