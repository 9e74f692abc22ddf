"""The web server as one of the agent's outputs."""

import asyncio
from collections.abc import Sequence

from gpuwarden.base.timeouts import wait_event
from gpuwarden.integrations import Context
from gpuwarden.integrations.web.service import WebService
from gpuwarden.integrations.web.settings import WebSettings
from gpuwarden.model.families import Family
from gpuwarden.model.output import Output
from gpuwarden.model.snapshot import Snapshot

# Early scrapes wait this long in the socket's queue, so that the first one has values.
_FIRST_CYCLE_TIMEOUT = 1.0


class WebOutput(Output):
    """Creating it binds the sockets, and raises InputError."""

    name = "web"

    def __init__(self, settings: WebSettings, context: Context) -> None:
        self.restricts_access = bool(settings.config_file or settings.systemd_socket)
        self._tasks = context.tasks
        self._has_values = asyncio.Event()
        service = WebService(settings, context.page, context.status)
        self._service = context.resources.enter_context(service)

    def start(self) -> None:
        self._tasks.supervise(self.name, self._serve)
        self._tasks.supervise("reload", self._service.keep_reloading)

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        self._has_values.set()

    def reload(self) -> None:
        self._service.reload()

    async def _serve(self) -> None:
        await wait_event(_FIRST_CYCLE_TIMEOUT, self._has_values)
        await self._service.run()
