"""Serves the routes to those who pass the gate."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Coroutine, Sequence

from gpuwarden.integrations.web.access_control import AccessControl
from gpuwarden.integrations.web.clients import Clients, Limits
from gpuwarden.integrations.web.connection import Connection, Request
from gpuwarden.integrations.web.error_log import ErrorLog
from gpuwarden.integrations.web.routes import CLOSE, Reply, Routes, note

_LIMITS = Limits()
_FAILED = note(500, "the agent failed to answer; see its log")


@contextlib.asynccontextmanager
async def serving(
    listeners: Sequence[socket.socket],
    routes: Routes,
    gate: AccessControl,
    limits: Limits = _LIMITS,
) -> AsyncIterator[None]:
    """Serves while it is entered. A fault costs one request or connection, and is logged."""
    errors = ErrorLog()

    def finished(connection: Connection, request: Request, refusal: Reply | None) -> Reply:
        if not refusal:
            clients.note_request(connection)
        try:
            status, headers, body = refusal or routes.answer(
                request.method, request.path, request.accept_encoding
            )
        except Exception as error:
            errors.report("answering a request", error)
            status, headers, body = _FAILED
        last = CLOSE if clients.must_leave(connection) else {}
        return status, headers | gate.config.headers | last, body

    async def guarded(connection: Connection, request: Request) -> Reply:
        try:
            refusal = await gate.refusal(request.authorization, connection.about_peer)
        except Exception as error:
            errors.report("checking a client", error)
            refusal = _FAILED
        return finished(connection, request, refusal)

    def answer(connection: Connection, request: Request) -> Reply | Coroutine[None, None, Reply]:
        return finished(connection, request, None) if gate.is_open else guarded(connection, request)

    async with asyncio.TaskGroup() as tasks:
        clients = Clients(lambda: Connection(answer), gate, tasks, limits, errors)
        gate.trust_changed = clients.end_all
        loops = [tasks.create_task(clients.accept(each)) for each in listeners]
        loops.append(tasks.create_task(clients.end_the_overdue()))
        try:
            yield
        finally:
            for task in loops:
                task.cancel()
            clients.end_all()
