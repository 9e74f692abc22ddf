"""The verdicts of this boot, kept for the next agent."""

import logging
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuwarden.host.state_files import Lock, write_atomically
from gpuwarden.model.health import HealthState

log = logging.getLogger(__name__)

_VERSION = 1
_SIZE_LIMIT = 16 * 2**20


class _Header(Struct):
    version: int


class _Saved(_Header):
    boot_id: str
    health: HealthState


class HealthFile:
    def __init__(self, path: Path, boot_id: str) -> None:
        self.path = path
        self._boot_id = boot_id
        self._lock = Lock(path)

    def load(self) -> HealthState:
        try:
            with self.path.open("rb") as file:
                data = file.read(_SIZE_LIMIT)
            version = msgspec.json.decode(data, type=_Header).version
            if version != _VERSION:
                raise ValueError(f"it has version {version}, which this release does not know")
            saved = msgspec.json.decode(data, type=_Saved)
        except (FileNotFoundError, NotADirectoryError):
            return HealthState()
        except (OSError, ValueError, RecursionError) as error:
            self._set_aside(error)
            return HealthState()
        # After a reboot, all of the kernel log is news.
        return saved.health if saved.boot_id == self._boot_id else HealthState(-1)

    def encode(self, state: HealthState) -> bytes:
        return msgspec.json.encode(_Saved(_VERSION, self._boot_id, state))

    def save(self, encoded: bytes) -> None:
        """Raises OSError."""
        self._lock.acquire()
        write_atomically(self.path, encoded)

    def close(self) -> None:
        self._lock.release()

    def _set_aside(self, error: Exception) -> None:
        aside = self.path.with_name(f"{self.path.name}.damaged-{time.time_ns()}")
        try:
            self.path.rename(aside)
        except OSError:
            aside = self.path
        log.error(
            "%s is damaged (%s) and is kept as %s; earlier verdicts are forgotten, so look through "
            "the kernel log for XIDs",
            self.path,
            error,
            aside.name,
        )
