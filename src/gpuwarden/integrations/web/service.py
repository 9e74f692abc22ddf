"""The web server as an output of the agent: its listeners, and the reloading of its files."""

import asyncio
import logging
import os
from collections.abc import Sequence
from typing import NoReturn

from gpuwarden import __version__
from gpuwarden.base.errors import InputError
from gpuwarden.base.file_watch import FileWatch
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.timeouts import wait_event
from gpuwarden.integrations import Context
from gpuwarden.integrations.web.access_control import ConfigFile
from gpuwarden.integrations.web.clients import Limits
from gpuwarden.integrations.web.listener import inherited_listeners, listen, url_of
from gpuwarden.integrations.web.routes import Routes
from gpuwarden.integrations.web.server import Server
from gpuwarden.integrations.web.settings import WebSettings
from gpuwarden.model.families import Family
from gpuwarden.model.output import Output
from gpuwarden.model.snapshot import Snapshot

log = logging.getLogger(__name__)

_IO_TIMEOUT = 30.0
# Early scrapes wait this long in the socket's queue, so that the first one has values.
_FIRST_CYCLE_TIMEOUT = 1.0


class WebService(Output):
    """Serves the routes. Creating it binds the sockets, and raises InputError."""

    name = "web"

    def __init__(self, settings: WebSettings, context: Context) -> None:
        self.restricts_access = bool(settings.config_file or settings.systemd_socket)
        self._tasks = context.tasks
        self._has_values = asyncio.Event()
        self._file = ConfigFile(settings.config_file)
        self._watch = FileWatch(lambda: self._file.paths)
        self._io = SerialIO(_IO_TIMEOUT)
        access = self._file.load()
        self._server = Server(Routes(context.page, context.status), access, Limits())
        self._log_warnings()
        self._listeners = (
            inherited_listeners(os.environ)
            if settings.systemd_socket
            else [listen(*settings.listen)]
        )
        for listener in map(context.resources.enter_context, self._listeners):
            url = url_of(listener, has_tls=access.context is not None)
            log.info("gpuwarden %s serves %s/metrics", __version__, url)

    def start(self) -> None:
        self._tasks.supervise(self.name, self._serve)
        self._tasks.supervise("reload", self._keep_reloading)

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        self._has_values.set()

    def reload(self) -> None:
        self._watch.ask()

    async def _serve(self) -> None:
        await wait_event(_FIRST_CYCLE_TIMEOUT, self._has_values)
        await self._server.run(self._listeners)

    async def _keep_reloading(self) -> NoReturn:
        while True:
            await self._watch.changed()
            try:
                access = await self._io.run(lambda: self._file.load(self._server.access))
            except (InputError, OSError) as error:
                log.error("the web configuration was not reloaded: %s", error)
                self._watch.retry_after(error)
                continue
            if access.config != self._server.access.config:
                self._server.replace_access(access)
                self._log_warnings()
                log.info("reloaded %s and its certificates", self._file.path)

    def _log_warnings(self) -> None:
        for warning in self._file.warnings(self._server.access):
            log.warning("%s", warning)
