"""One client for the requests that come every few seconds, so that few need a TLS handshake."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from gpuwarden.base.errors import ActionError
from gpuwarden.base.tasks import Tasks
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings

# The next client reads the credentials again.
_LIFETIME = 120.0


class Connection:
    """Lends its client to one caller at a time."""

    def __init__(self, settings: KubernetesSettings, tasks: Tasks) -> None:
        self._settings, self._tasks = settings, tasks
        self._client: api.Client | None = None
        self._exits = contextlib.AsyncExitStack()
        self._lock = asyncio.Lock()
        self._will_close = False

    @contextlib.asynccontextmanager
    async def session(self, goal: str, rights: str) -> AsyncGenerator[api.Client]:
        """Like `api.session`. After a failure that may be the client's, the next is a new one."""
        api.require(self._settings, goal)
        async with self._lock:
            with api.explaining(rights):
                try:
                    client = self._client or await self._open()
                    async with asyncio.timeout(api.CALL_TIMEOUT):
                        yield client
                except Exception as error:
                    if not (
                        isinstance(error, ActionError) or api.status_code(error) == api.FORBIDDEN
                    ):
                        await self._close()
                    raise

    async def _open(self) -> api.Client:
        self._client = await self._exits.enter_async_context(api.connect(self._settings.kubeconfig))
        if not self._will_close:
            self._will_close = True
            self._tasks.supervise("fence", self._close_later)
        return self._client

    async def _close_later(self) -> None:
        try:
            await asyncio.sleep(_LIFETIME)
            async with self._lock:
                self._will_close = False
                await self._close()
        except asyncio.CancelledError:
            await self._close()
            raise

    async def _close(self) -> None:
        self._client = None
        await self._exits.aclose()
