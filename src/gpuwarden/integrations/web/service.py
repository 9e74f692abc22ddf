"""The web server as the agent uses it: listeners, access control and reloading."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, Self

from gpuwarden import __version__
from gpuwarden.base.errors import InputError
from gpuwarden.base.file_watch import FileWatch
from gpuwarden.base.threads import SerialIO
from gpuwarden.integrations.web.access_control import AccessControl, Prepared
from gpuwarden.integrations.web.config import WebConfig
from gpuwarden.integrations.web.listener import inherited_listeners, listen, url_of
from gpuwarden.integrations.web.routes import Routes
from gpuwarden.integrations.web.settings import WebSettings
from gpuwarden.model.page import Page
from gpuwarden.model.status import NodeStatus

log = logging.getLogger(__name__)

_IO_TIMEOUT = 30.0


class WebService:
    """Serves the metrics, the node page and the probes.

    Enter it before the event loop runs: that reads the web configuration, binds the sockets and
    raises InputError. Clients wait in the sockets' queues until `run` starts.
    """

    def __init__(
        self, settings: WebSettings, page: Callable[[], Page], status: Callable[[], NodeStatus]
    ) -> None:
        self.access = AccessControl()
        self._settings = settings
        self._routes = Routes(page, status)
        self._listeners: list[socket.socket] = []
        self._file = _ConfigFile(settings.config_file)
        self._watch = FileWatch(self._file.paths)
        self._io = SerialIO(_IO_TIMEOUT)

    def __enter__(self) -> Self:
        # Only a process that serves loads the server's library.
        from gpuwarden.integrations.web.server import serving

        self._serving = serving
        self.access.apply(self._file.load(self._file.read(), self.access.load))
        config, path = self.access.config, self._settings.config_file
        if path and not (config.tls or config.users):
            log.warning("%s asks for neither TLS nor passwords, so anyone may scrape", path)
        if self._settings.systemd_socket:
            self._listeners = inherited_listeners(os.environ)
        else:
            self._listeners = [listen(*self._settings.listen)]
        for listener in self._listeners:
            url = url_of(listener, has_tls=config.tls is not None)
            log.info("gpuwarden %s serves %s/metrics", __version__, url)
        return self

    def __exit__(self, *_: object) -> None:
        for listener in self._listeners:
            listener.close()

    async def run(self) -> None:
        """Serves until it is cancelled."""
        async with self._serving(self._listeners, self._routes, self.access):
            await asyncio.Event().wait()

    def reload(self) -> None:
        """Makes `keep_reloading` read the files now, as SIGHUP asks."""
        self._watch.ask()

    async def keep_reloading(self) -> NoReturn:
        """Applies each change of the web configuration or its certificates, unless it is bad."""
        while True:
            await self._watch.changed()
            try:
                if prepared := await self._io.run(self._load_change):
                    self.access.apply(prepared)
                    log.info("reloaded %s and its certificates", self._settings.config_file)
            except (InputError, OSError) as error:
                log.error("the web configuration stays as it was: %s", error)
                self._watch.retry_after(error)

    def _load_change(self) -> Prepared | None:
        config = self._file.read()
        return (
            None if config == self.access.config else self._file.load(config, self.access.prepare)
        )


def validate(path: Path) -> list[str]:
    """Loads a web configuration as a start would, and returns its warnings. Raises InputError."""
    file = _ConfigFile(path)
    config = file.load(file.read(), AccessControl().load).config
    warnings = [f"{path}: {each}" for each in config.warnings]
    if not (config.tls or config.users):
        warnings.append(f"{path} asks for neither TLS nor passwords")
    return warnings


class _ConfigFile:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.read: Callable[[], WebConfig] = WebConfig
        self.paths: Callable[[], list[Path]] = list
        if path:
            # PyYAML is loaded only for those who use it.
            from gpuwarden.integrations.web.config_file import WebFile

            file = WebFile(path)
            self.read, self.paths = file.read, lambda: file.paths

    def load(self, config: WebConfig, load: Callable[[WebConfig], Prepared]) -> Prepared:
        try:
            return load(config)
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error
