"""A file whose presence says that the stored team counters are at least the served ones."""

import contextlib
from pathlib import Path

from gpuwarden.base import state_files
from gpuwarden.base.threads import SerialIO

_TIMEOUT = 5.0


class SavedMark:
    """Lets the counters go on while they cannot be stored, since even a full disk can delete it.

    An agent that finds no mark starts the counters from 0, and not from older values.
    """

    def __init__(self, store: Path) -> None:
        self._path = store.with_name(f"{store.name}.saved")
        self._io = SerialIO(_TIMEOUT)
        # None is unknown.
        self._is_set: bool | None = None

    async def is_set(self) -> bool:
        """Raises OSError."""
        self._is_set = await self._io.run(self._path.exists)
        return self._is_set

    async def set(self) -> None:
        if not self._is_set:
            self._is_set = None
            with contextlib.suppress(OSError):
                await self._io.run(lambda: state_files.write_atomically(self._path, b""))
                self._is_set = True

    async def remove(self) -> bool:
        """Return whether the mark is surely gone."""
        if self._is_set is not False:
            self._is_set = None
            with contextlib.suppress(OSError):
                await self._io.run(self._remove)
                self._is_set = False
        return self._is_set is False

    def _remove(self) -> None:
        try:
            self._path.lstat()  # a read-only disk refuses to delete even what is not there
        except (FileNotFoundError, NotADirectoryError):
            return
        self._path.unlink()
        state_files.sync_folder(self._path.parent)
