"""The GPUs of this boot, saved so that a restarted agent can name one that no longer answers."""

from pathlib import Path

import msgspec
from msgspec import Struct

from gpuwarden.base import state_files
from gpuwarden.model.devices import Gpu

_VERSION = 1


class _Saved(Struct):
    version: int
    boot_id: str
    gpus: list[Gpu]


class GpuList:
    """A cache: a file that is damaged, too new or from another boot counts as empty."""

    def __init__(self, state_dir: Path, boot_id: str | None) -> None:
        self.path = state_dir / "gpus.json"
        self._boot_id = boot_id

    def load(self) -> list[Gpu]:
        """Raises OSError."""
        try:
            saved = state_files.read(self.path, _Saved, _VERSION)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return []
        # Boards may have been swapped between boots.
        return saved.gpus if saved.boot_id == self._boot_id else []

    def save(self, gpus: list[Gpu]) -> None:
        """Raises OSError."""
        if self._boot_id is None:
            return
        state_files.make_folder(self.path.parent)
        encoded = msgspec.json.encode(_Saved(_VERSION, self._boot_id, gpus))
        state_files.write_atomically(self.path, encoded)
