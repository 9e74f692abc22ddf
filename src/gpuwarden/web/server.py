"""Serves the routes with aiohttp."""

import contextlib
import logging
import socket
from collections.abc import AsyncIterator

from aiohttp import web

from gpuwarden.web.routes import Routes

_SHUTDOWN_PATIENCE = 1.0


@contextlib.asynccontextmanager
async def serving(listener: socket.socket, routes: Routes) -> AsyncIterator[None]:
    async def handle(request: web.BaseRequest) -> web.Response:
        status, headers, body = routes.answer(
            request.method, request.path, request.headers.get("Accept-Encoding", "")
        )
        return web.Response(status=status, headers=headers, body=body)

    # aiohttp logs a traceback for each malformed request, which any port scan can send.
    quiet = logging.getLogger(__name__)
    quiet.addFilter(lambda _: quiet.isEnabledFor(logging.DEBUG))
    server = web.Server(handle, access_log=None, logger=quiet)
    runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_PATIENCE)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=512).start()
        yield
    finally:
        await runner.cleanup()
