"""Reloads the counters while the agent runs. A bad file changes nothing."""

import logging
from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import replace

from gpuwarden.agent.settings import Settings, SettingsSource
from gpuwarden.base.errors import InputError
from gpuwarden.base.file_watch import FileWatch
from gpuwarden.base.threads import SerialIO

log = logging.getLogger(__name__)

_IO_TIMEOUT = 30.0


class CountersReload:
    """Reads the settings again when one of their files changes, or on `watch.ask()`."""

    def __init__(self, source: SettingsSource) -> None:
        self._source = source
        self._last = source.first
        self._io = SerialIO(_IO_TIMEOUT)
        self.watch = FileWatch(lambda: source.paths)

    async def run(self, serve: Callable[[Settings], None]) -> NoReturn:
        while True:
            started, last = self._source.first, self._last
            was_asked = await self.watch.changed()
            try:
                new = await self._io.run(self._source.read)
            except (InputError, OSError) as error:
                log.error("the counters stay as they were: %s", error)
                self.watch.retry_after(error)
                continue
            if new.warnings != last.warnings:
                for warning in new.warnings:
                    log.warning("%s", warning)
            if _fixed_part(new) not in (_fixed_part(started), _fixed_part(last)):
                log.warning("options other than the counters have changed; restart to use them")
            if new.counters != last.counters:
                serve(new)
                log.info("reloaded: the new counters are served from the next cycle on")
            elif was_asked:
                log.info("reloaded: the counters are the same")
            self._last = new


def _fixed_part(settings: Settings) -> Settings:
    return replace(settings, counters=(), strict=False, warnings=())
