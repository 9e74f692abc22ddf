"""Notices that files have changed, through symbolic links too."""

import asyncio
import math
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuwarden.base.errors import is_shortage
from gpuwarden.base.text_files import Stamp, stamp_of
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.timeouts import wait_event

# Polling also sees a swapped link, a bind mount and a network folder, which inotify may not.
_PERIOD = 2.0
_SETTLE = 0.25
_IO_TIMEOUT = 30.0

_Stamps = dict[Path, Stamp | None]


class FileWatch:
    """Polls the files that `paths` lists, which may differ from one poll to the next."""

    def __init__(self, paths: Callable[[], Sequence[Path]]) -> None:
        self._paths = paths
        # Empty at first, so that a change between loading the files and the first poll counts.
        self._seen: _Stamps = {}
        self._io = SerialIO(_IO_TIMEOUT)
        self._asked = asyncio.Event()

    def ask(self) -> None:
        """Make `changed` return even if no file has changed."""
        self._asked.set()

    def retry_after(self, error: Exception) -> None:
        """Report the same change again, if the files could not be read for a temporary reason."""
        if isinstance(error, OSError) or is_shortage(error):
            self._seen = {}

    async def changed(self) -> bool:
        """Wait for a settled change or for `ask`. Return whether it was `ask`. Raises OSError."""
        while True:
            await wait_event(_PERIOD if self._paths() else math.inf, self._asked)
            was_asked = self._asked.is_set()
            self._asked.clear()
            stamps = await self._io.run(self._stamps)
            if stamps is not None and (was_asked or stamps != self._seen):
                await asyncio.sleep(_SETTLE)
                if await self._io.run(self._stamps) == stamps:
                    self._seen = stamps
                    return was_asked
                if was_asked:
                    self.ask()

    def _stamps(self) -> _Stamps | None:
        stamps = {path: stamp_of(path) for path in self._paths()}
        # A pipe can be read only once.
        has_pipe = any(each and stat.S_ISFIFO(each.mode) for each in stamps.values())
        return None if has_pipe else stamps
