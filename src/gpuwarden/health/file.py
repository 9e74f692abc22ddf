"""Reads and writes health.json."""

import contextlib
from pathlib import Path
from typing import NamedTuple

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


class Loaded(NamedTuple):
    """The state of this boot, and that of an earlier one if the file held that."""

    state: HealthState
    earlier_boot: HealthState | None = None


def is_same_machine(boot_id: str, other: str) -> bool:
    """Whether two boot ids are of one machine. That of a simulated one ends in its folder."""
    return boot_id.partition(" ")[2] == other.partition(" ")[2]


class HealthFile:
    """The file health.json. Its methods block, apart from `encode`."""

    def __init__(self, path: Path, boot_id: str) -> None:
        self.path = path
        self._boot_id = boot_id
        # Held by the file's one writer.
        self.lock = Lock(path)

    def load(self) -> Loaded:
        """Read the stored state, which is empty without a file. Raises OSError."""
        saved = load(self.path, _Saved, _VERSION, _LOSS)
        if saved is None:
            return Loaded(HealthState())
        if saved.boot_id == self._boot_id:
            return Loaded(saved.health)
        earlier = saved.health if is_same_machine(saved.boot_id, self._boot_id) else None
        # After a reboot, all of the kernel log is new.
        return Loaded(HealthState(-1), earlier)

    def check(self) -> None:
        """Raise OSError or ValueError unless `load` would accept the file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            read(self.path, _Saved, _VERSION)

    def load_with_time(self) -> tuple[HealthState, float]:
        """Read this boot's state, and when it was written. Raises OSError."""
        stored = self.load().state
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
