"""Records each change before a repair makes it. Its lock allows one repair at a time."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuwarden.base import state_files
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import SerialIO
from gpuwarden.model.repairs import JournalState

log = logging.getLogger(__name__)

_VERSION = 1
# No GPU is read while a reset waits for the disk.
IO_TIMEOUT = 10.0
_Result = TypeVar("_Result")
_LOSS = "any unfinished repair is forgotten, so check the GPUs' layouts and the node's fence"


class BusyError(ActionError):
    """Another repair has the lock."""

    def __init__(self) -> None:
        super().__init__("another repair is running; wait until it ends")


class Journal:
    """repair.json and its lock. The coroutines raise ActionError, unless they say otherwise."""

    def __init__(self, path: Path, boot_id: str) -> None:
        self.boot_id = boot_id
        self.lock = state_files.RepairLock(path)
        self.state = JournalState(_VERSION, boot_id)
        self.is_loaded = False
        self.is_in_use = False
        # Why it could not be read or written at the last try, if so.
        self.problem = ""
        self.path = path
        self._io = SerialIO(IO_TIMEOUT)
        # Whether `state` is ahead of the file, and what the file was last known to hold.
        self.is_unsaved = False
        self._last_content: bytes | None = None
        self._catching_up = asyncio.Lock()

    async def load(self) -> None:
        """Read the file. If that fails, `state` stays as it is."""
        state = await self._run(self._read, "read")
        if not (self.is_loaded or self.is_in_use):
            self.state, self.is_loaded = state, True

    @property
    def is_of_this_boot(self) -> bool:
        return self.state.boot_id == self.boot_id

    @property
    def is_stalled(self) -> bool:
        return self._io.is_stalled

    async def is_locked_elsewhere(self) -> bool:
        return await self._run(self.lock.is_held_elsewhere, "read")

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Take the lock and read the file again, since another process may have written it."""
        if self.is_in_use:
            raise BusyError
        self.is_in_use, was_stalled = True, self._io.is_stalled
        try:
            if await self.is_locked_elsewhere():
                raise BusyError
            await self._run(self.lock.acquire, "write")
            self.state, self.is_loaded = await self._run(self._read, "read"), True
            yield
        finally:
            self.is_in_use = False
            if self._io.is_idle:
                self.lock.release()
            elif not was_stalled:  # a write that is still under way must keep the lock
                self._io.submit(self.lock.release)

    @contextlib.asynccontextmanager
    async def lock_for_hook(self) -> AsyncIterator[int]:
        """Yield a descriptor for a hook to inherit. After a crash, repairs wait for that hook."""
        lock = self.lock.for_hooks
        await self._run(lock.acquire, "write")
        try:
            yield lock.descriptor
        finally:
            lock.release()

    async def save(self) -> None:
        await self._run(partial(self._write, msgspec.json.encode(self.state)), "write")
        self.is_unsaved = False

    async def catch_up(self) -> None:
        """Try to write what an earlier save could not, unless another process has written since.

        Otherwise the next agent would redo a repair that has ended. It raises nothing.
        """
        async with self._catching_up:
            if self.is_unsaved:
                with contextlib.suppress(ActionError):
                    async with self.held():
                        if self.is_unsaved:
                            await self.save()

    async def save_if_possible(self) -> None:
        """Save, and only log a failure, since putting things back must go on."""
        encoded, self.is_unsaved = msgspec.json.encode(self.state), True
        if self._io.is_stalled:  # or the stalled, older write would be the last
            self._io.submit(partial(self._write, encoded))
        try:
            await self.save()
        except ActionError as error:
            log.error("%s", error)
            # Or the next one to read it would put a layout back that may have changed by then.
            if self.state.repair is None:
                with contextlib.suppress(OSError):
                    await self._io.run(partial(self._overwrite, encoded))

    async def _run(self, work: Callable[[], _Result], verb: str) -> _Result:
        try:
            return await self._io.run(work)
        except OSError as error:
            cause = state_files.explain(error)
            self.problem = f"cannot {verb} the journal {self.path}: {cause}"
            raise ActionError(self.problem) from error

    def _write(self, encoded: bytes) -> None:
        try:
            state_files.write_atomically(self.path, encoded)
        finally:
            self._note_content()

    def _overwrite(self, encoded: bytes) -> None:
        state_files.overwrite(self.path, encoded)
        self._note_content()

    def _read(self) -> JournalState:
        known = self._last_content
        self._note_content()
        if self.is_unsaved and self._last_content == known:
            return self.state
        saved = state_files.load(self.path, JournalState, _VERSION, _LOSS)
        self.is_unsaved = False
        return saved or JournalState(_VERSION, self.boot_id)

    def _note_content(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._last_content = state_files.read_bytes(self.path)
