"""Refuses a repair after an upgrade in place, since its workers would be the new release."""

import hashlib
import os

import gpuwarden
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.repair.context import Clock
from gpuwarden.repair.journal import IO_TIMEOUT

_RETRY = 5.0
# In place of the digest of files that were replaced before they could be read.
_REPLACED = b"replaced"


class CodeCheck:
    """Compares the installed files with those that this process was started from."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # None while it is unknown.
        self._digest: bytes | None = None

    async def note_installed(self) -> None:
        """Take the digest to compare with, as soon as the files can be read."""
        while not self._digest:
            try:
                self._digest = await in_thread(_first_digest)
            except OSError:
                await self._clock.sleep(_RETRY)

    async def __call__(self) -> None:
        """Raise ActionError if the files have changed, or cannot be read."""
        try:
            if await in_thread(self._has_changed, IO_TIMEOUT):
                raise ActionError("gpuwarden was upgraded while this agent ran; restart the agent")
        except OSError as error:
            raise ActionError(
                f"cannot read gpuwarden's own files: {error.strerror}; check their disk"
            ) from error

    def _has_changed(self) -> bool:
        return self._digest != digest_of_code() if self._digest else _was_installed_again()


def _first_digest() -> bytes:
    digest = digest_of_code()
    return _REPLACED if _was_installed_again() else digest


def _was_installed_again() -> bool:
    return gpuwarden.installed_at() != gpuwarden.INSTALLED_AT


def digest_of_code() -> bytes:
    """Return a digest of the installed source files. It blocks, and raises OSError."""
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(gpuwarden.__path__[0]):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(each for each in names if each.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (Path is slow)
                digest.update(file.readall())
    return digest.digest()
