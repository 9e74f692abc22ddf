"""Lets the health checks read the node's proc and sys, off the event loop."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NoReturn

from gpuwarden.base.text import brief
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.timeouts import wait_event

log = logging.getLogger(__name__)

PERIOD = 15.0
_TIMEOUT = 5.0


class HostReader:
    """Calls each reader in a thread of its own, since the driver's files can block for good."""

    def __init__(self, root: Path | None, readers: Mapping[str, Callable[[Path], None]]) -> None:
        """`readers` are by name. Without a `root` none is called."""
        self._root = root
        self._readers = {name: (read, SerialIO(_TIMEOUT)) for name, read in readers.items()}
        self._asked = asyncio.Event()
        self.has_tried = root is None
        # By reader, why its last call failed.
        self.problems: dict[str, str] = {}

    @property
    def is_asked(self) -> bool:
        return self._asked.is_set()

    def ask(self) -> None:
        """Have the host read again now."""
        self._asked.set()

    async def read(self) -> None:
        self._asked.clear()
        if self._root:
            await asyncio.gather(*(self._read(name, self._root) for name in self._readers))
        self.has_tried = True

    async def keep_reading(self, changed: Callable[[], None]) -> NoReturn:
        while True:
            is_awaited = self.is_asked or not self.has_tried
            await self.read()
            if is_awaited:  # else the next cycle is soon enough
                changed()
            await wait_event(PERIOD, self._asked)

    async def _read(self, name: str, root: Path) -> None:
        read, io = self._readers[name]
        try:
            await io.run(partial(read, root))
        except OSError as error:
            what = error.filename or f"proc or sys in {root}"
            self.problems[name] = f"{name} cannot read {what} ({error.strerror}); check --host-root"
        except Exception as error:
            if name not in self.problems:
                log.error("the health check %s has failed", name, exc_info=error)
            self.problems[name] = (
                f"{name} has failed ({brief(repr(error))}); see the log, and report the bug"
            )
        else:
            self.problems.pop(name, None)
