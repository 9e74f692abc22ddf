"""Finds out whether a new process could start NVML, which a running worker cannot tell.

A package upgrade replaces the library while the old kernel module stays loaded. Only a new process
gives the true answer, and that is costly. So one starts only after the files have changed.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import NoReturn

from gpuwarden.base.text_files import Stamp, stamp_of
from gpuwarden.base.threads import SerialIO
from gpuwarden.driver.process import START_LIMIT, Launcher, OccasionalWorker, WorkerGoneError
from gpuwarden.driver.protocol import LibraryCheckConfig
from gpuwarden.model.sample import Outage

PERIOD = 10.0
# While there is a mismatch, in case it was mended in a way that the files do not show.
_RECHECK_PERIOD = 60.0
_IO_TIMEOUT = 1.0


class LibraryWatch(OccasionalWorker):
    """Knows whether the library on disk matches the kernel module."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher)
        # None until a process has tried to start NVML.
        self.is_mismatched: bool | None = None
        self._io = SerialIO(_IO_TIMEOUT)
        # The files as they were before the last try, and when that was.
        self._stamps: Sequence[Stamp | None] | None = None
        self._tried_at = time.monotonic()

    async def run(self) -> NoReturn:
        """Keep the answer true beside a worker that has just started. Cancel it for a reset."""
        has_answer = True
        while True:
            await asyncio.sleep(PERIOD)
            if not self.is_running and (not has_answer or await self.is_due()):
                await self.note_try()
                has_answer = await self._ask_new_process()

    async def is_due(self) -> bool:
        """Whether a new process might get another answer than the last."""
        if self.is_mismatched and time.monotonic() >= self._tried_at + _RECHECK_PERIOD:
            return True
        return await self._read_stamps() not in (None, self._stamps)

    async def note_try(self) -> None:
        """Remember the files as they are while a process starts NVML."""
        self._tried_at = time.monotonic()
        self._stamps = await self._read_stamps()

    async def _read_stamps(self) -> Sequence[Stamp | None] | None:
        with contextlib.suppress(OSError):
            return await self._io.run(lambda: [stamp_of(e) for e in self._launcher.nvml_files()])
        return None

    async def _ask_new_process(self) -> bool:
        try:
            async with self._started(LibraryCheckConfig()) as worker:
                message = await worker.receive(START_LIMIT)
        except (OSError, WorkerGoneError):  # OSError includes TimeoutError
            return False
        self.is_mismatched = isinstance(message, Outage) and message.is_mismatch
        return True
