"""Takes up changed files while the agent runs. A bad file changes nothing."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from gpuwarden.agent.settings import Settings, SettingsSource
from gpuwarden.base.errors import InputError
from gpuwarden.base.file_watch import FileWatch
from gpuwarden.base.threads import SerialIO
from gpuwarden.integrations.web.access_control import AccessControl
from gpuwarden.integrations.web.config import WebConfig

log = logging.getLogger(__name__)

_IO_TIMEOUT = 30.0
_Loaded = TypeVar("_Loaded")


class CountersReload:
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


class WebReload:
    """Creating it raises InputError."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._io = SerialIO(_IO_TIMEOUT)
        self._read: Callable[[], WebConfig] = WebConfig
        self.watch = FileWatch(tuple)
        if path:
            # PyYAML is loaded only for those who use it.
            from gpuwarden.integrations.web.config_file import WebFile

            file = WebFile(path)
            self._read, self.watch = file.read, FileWatch(lambda: file.paths)
        self.gate = AccessControl()
        self._load(self._read(), self.gate.begin)
        if path and not (self.gate.config.tls or self.gate.config.users):
            log.warning("%s asks for neither TLS nor passwords, so anyone may scrape", path)

    async def run(self) -> NoReturn:
        while True:
            await self.watch.changed()
            try:
                if (config := await self._io.run(self._read)) != self.gate.config:
                    prepare = partial(self._load, config, self.gate.prepare)
                    self.gate.apply(await self._io.run(prepare))
                    log.info("reloaded %s and its certificates", self._path)
            except (InputError, OSError) as error:
                log.error("the web configuration stays as it was: %s", error)
                self.watch.retry_after(error)

    def _load(self, config: WebConfig, load: Callable[[WebConfig], _Loaded]) -> _Loaded:
        try:
            return load(config)
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error
