"""Serves the routes with aiohttp."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Sequence

from aiohttp import web

from gpuwarden.web.clients import Clients, Limits
from gpuwarden.web.gate import Gate
from gpuwarden.web.routes import Routes

_SHUTDOWN_PATIENCE = 1.0
_LIMITS = Limits()


@contextlib.asynccontextmanager
async def serving(
    listeners: Sequence[socket.socket], routes: Routes, gate: Gate, limits: Limits = _LIMITS
) -> AsyncIterator[None]:
    async def handle(request: web.BaseRequest) -> web.Response:
        given = request.headers
        reply = await gate.refusal(given.get("Authorization", ""), request.get_extra_info)
        if not reply:
            clients.note_request(request.protocol)
            reply = routes.answer(request.method, request.path, given.get("Accept-Encoding", ""))
        status, headers, body = reply
        return web.Response(status=status, headers=headers | gate.config.headers, body=body)

    # aiohttp logs a traceback for each malformed request, which any port scan can send.
    quiet = logging.getLogger(__name__)
    quiet.addFilter(lambda _: quiet.isEnabledFor(logging.DEBUG))
    server = web.Server(handle, access_log=None, logger=quiet, keepalive_timeout=limits.idle)
    runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_PATIENCE)
    await runner.setup()
    async with asyncio.TaskGroup() as tasks:
        clients = Clients(server, gate, tasks, limits)
        gate.trust_changed = clients.end_all
        loops = [tasks.create_task(clients.accept(each)) for each in listeners]
        loops.append(tasks.create_task(clients.end_the_overdue()))
        try:
            yield
        finally:
            for task in loops:
                task.cancel()
            await runner.cleanup()
            clients.end_all()
