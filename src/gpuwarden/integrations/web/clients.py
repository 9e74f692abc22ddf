"""Accepts connections, and ends those that are slow, idle or surplus."""

import asyncio
import contextlib
import math
import resource
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from gpuwarden.integrations.web.access_control import AccessControl
from gpuwarden.integrations.web.buffers import ServerTls
from gpuwarden.integrations.web.error_log import ErrorLog

# Accepted in one turn of the event loop. With fewer, busy clients would keep newcomers queueing.
# With more, their handshakes would starve the cycle.
_BATCH = 32
_ROOM_POLL = 0.01
_ERROR_PAUSE = 0.1
_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,
    # The kernel would hold megabytes for a client that does not read, at our cgroup's expense.
    # A Python that was built against old headers, such as conda's, lacks the name.
    getattr(socket, "TCP_NOTSENT_LOWAT", 25): 2**16,
}


class Limits(NamedTuple):
    connections: int = 512
    # From connecting until the first request is whole, the handshake included.
    first_request: float = 10.0
    # For so long after it connected or asked, a client is not displaced.
    grace: float = 1.0
    # Nor for so many turns of accepting, lest our own slow turns pass for its silence.
    grace_turns: int = 16
    # So many admitted connections, the first to come, never have to make room. A scraper that
    # keeps its connection then need not queue behind a flood.
    reserved: int = 8
    reply: float = 30.0
    # Longer than the five minutes for which Prometheus keeps an idle connection.
    idle: float = 330.0


@dataclass(slots=True)
class _Client:
    connection: socket.socket
    since: float
    since_turn: int
    # The socket's own, beneath any TLS.
    transport: asyncio.WriteTransport | None = None
    was_admitted: bool = False


class Clients:
    def __init__(
        self,
        new_protocol: Callable[[], asyncio.BaseProtocol],
        gate: AccessControl,
        tasks: asyncio.TaskGroup,
        limits: Limits,
        errors: ErrorLog,
    ) -> None:
        self._new_protocol = new_protocol
        self._gate = gate
        self._tasks = tasks
        self._limits = limits
        self._errors = errors
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # The other half is for the worker, the state files and the schedulers.
        self._most = min(limits.connections, files // 2 if files > 0 else math.inf)
        self._clients: dict[asyncio.BaseProtocol, _Client] = {}
        self._queueing: set[socket.socket] = set()
        self._turn = 0
        self._reserved: set[asyncio.BaseProtocol] = set()
        self._most_reserved = min(limits.reserved, self._most // 2)

    def must_leave(self, protocol: asyncio.BaseProtocol) -> bool:
        """Whether this connection's next reply should be its last, because newcomers wait."""
        return bool(self._queueing) and protocol not in self._reserved

    def note_request(self, protocol: asyncio.BaseProtocol) -> None:
        """Notes a request that passed the gate."""
        if client := self._clients.get(protocol):
            client.since, client.since_turn = time.monotonic(), self._turn
            client.was_admitted = True
            if len(self._reserved) < self._most_reserved:
                self._reserved.add(protocol)

    async def accept(self, listener: socket.socket) -> NoReturn:
        listener.setblocking(False)
        await self._repeat("accepting a connection", lambda: self._accept_batch(listener))

    async def end_the_overdue(self) -> NoReturn:
        await self._repeat("ending slow connections", self._end_the_overdue_once)

    def end_all(self) -> None:
        for protocol in list(self._clients):
            self._end(protocol)

    async def _repeat(self, activity: str, step: Callable[[], Awaitable[float]]) -> NoReturn:
        """Runs `step` for ever, with the pause that it returns."""
        while True:
            try:
                pause = await step()
            except Exception as error:
                self._errors.report(activity, error)
                pause = _ERROR_PAUSE
            await asyncio.sleep(pause)

    async def _accept_batch(self, listener: socket.socket) -> float:
        self._turn += 1
        for _ in range(_BATCH):
            try:
                connection = await self._next_connection(listener)
            except OSError:  # out of descriptors, or the client has given up
                return _ERROR_PAUSE
            try:
                while not self._make_room():
                    self._queueing.add(listener)
                    await asyncio.sleep(_ROOM_POLL)
                    self._turn += 1
                protocol = self._new_protocol()
            except BaseException:
                connection.close()
                raise
            self._clients[protocol] = client = _Client(connection, time.monotonic(), self._turn)
            self._tasks.create_task(self._connect(protocol, client))
        return 0

    async def _next_connection(self, listener: socket.socket) -> socket.socket:
        with contextlib.suppress(BlockingIOError):
            return listener.accept()[0]
        self._queueing.discard(listener)
        return (await asyncio.get_running_loop().sock_accept(listener))[0]

    async def _connect(self, protocol: asyncio.BaseProtocol, client: _Client) -> None:
        try:
            with contextlib.suppress(OSError):  # a Unix socket has none of these
                for option, value in _TCP_OPTIONS.items():
                    client.connection.setsockopt(socket.IPPROTO_TCP, option, value)
            # OpenSSL takes about 80 KiB, which a silent client does not need.
            if self._gate.context and not await _first_byte(client.connection):
                client.connection.close()
                return
            context = self._gate.context
            client.transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: ServerTls(protocol, context) if context else protocol, client.connection
            )
        except Exception as error:
            client.connection.close()
            if not isinstance(error, OSError):  # else the client has left
                self._errors.report("setting up a connection", error)

    async def _end_the_overdue_once(self) -> float:
        # Whatever begins during a pause this long is not overdue before its end.
        longest = min(self._limits.first_request, self._limits.reply, self._limits.idle)
        self._forget_the_closed()
        now, pause = time.monotonic(), longest
        for protocol, client in list(self._clients.items()):
            if (left := client.since + self._timeout_of(client) - now) > 0:
                pause = min(pause, left)
            else:
                self._end(protocol)
        return max(pause, longest / 10)

    def _timeout_of(self, client: _Client) -> float:
        if not client.was_admitted:
            return self._limits.first_request
        transport = client.transport
        is_sending = transport and (transport.is_closing() or transport.get_write_buffer_size())
        return self._limits.reply if is_sending else self._limits.idle

    def _make_room(self) -> bool:
        """Displaces a quiet client if there is no room. Returns whether there is room then."""
        self._forget_the_closed()
        if len(self._clients) < self._most:
            return True
        quiet_since = time.monotonic() - self._limits.grace
        quiet_turn = self._turn - self._limits.grace_turns
        ranks = {
            key: (each.was_admitted, each.since)
            for key, each in self._clients.items()
            if each.since <= quiet_since
            and each.since_turn <= quiet_turn
            and key not in self._reserved
        }
        if ranks:
            self._end(min(ranks, key=ranks.__getitem__))
        return bool(ranks)

    def _forget_the_closed(self) -> None:
        for key in [key for key, each in self._clients.items() if each.connection.fileno() < 0]:
            del self._clients[key]
            self._reserved.discard(key)

    def _end(self, protocol: asyncio.BaseProtocol) -> None:
        client = self._clients.pop(protocol)
        self._reserved.discard(protocol)
        with contextlib.suppress(OSError):
            client.connection.shutdown(socket.SHUT_RDWR)  # it may have no transport yet
        if client.transport and client.connection.fileno() >= 0:
            client.transport.abort()


async def _first_byte(connection: socket.socket) -> bytes:
    """Waits for a byte and leaves it unread. It is empty once either side ends the connection."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
