"""Accepts connections, and closes those that are slow, idle or too many."""

import asyncio
import contextlib
import logging
import math
import resource
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

from gpuwarden.integrations.web.tls import small_tls_protocol

log = logging.getLogger(__name__)

# Accepted in one turn of the event loop. With fewer, busy clients would keep new ones queueing.
# With more, their handshakes would starve the cycle.
_BATCH = 32
_ROOM_POLL = 0.01
_ERROR_PAUSE = 0.1
_ERROR_LOG_PERIOD = 60.0
# A Python that was built against old headers, such as conda's, lacks the name.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
# The kernel would hold megabytes for a client that does not read, charged to the agent's cgroup.
_MAX_UNSENT_BYTES = 2**16


class Limits(NamedTuple):
    """The limits on clients. Times are in seconds."""

    connections: int = 448
    # From connecting until the first request is complete, the handshake included.
    first_request: float = 10.0
    # A client is not displaced for this long after it connected or sent a request.
    grace: float = 1.0
    # Nor for this many turns of accepting, so that the agent's own lag does not count as silence.
    grace_turns: int = 16
    # The first admitted connections never make room, so a scraper need not queue behind a flood.
    reserved: int = 8
    # Connections that have sent a large request, which takes thrice its size once it is parsed.
    large: int = 32
    reply: float = 30.0
    # Longer than the five minutes for which Prometheus keeps an idle connection.
    idle: float = 330.0


@dataclass(slots=True, eq=False)
class WebClient:
    """One accepted connection, and when it was accepted or last sent an admitted request."""

    socket: socket.socket
    since: float
    since_turn: int
    # The socket's own, beneath any TLS.
    transport: asyncio.WriteTransport | None = None
    was_admitted: bool = False

    @property
    def is_closing(self) -> bool:
        return self.transport is not None and self.transport.is_closing()


NewProtocol = Callable[[WebClient], asyncio.BaseProtocol]


class Clients:
    """The open connections. asyncio's own server cannot make new clients wait for room."""

    def __init__(self, context: ssl.SSLContext | None, limits: Limits) -> None:
        self.context = context
        self._limits = limits
        self._bugs_logged_at: dict[str, float] = {}
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # The other half is for the worker, the state files and the schedulers.
        self._max_clients = min(limits.connections, files // 2 if files > 0 else math.inf)
        self._max_reserved = min(limits.reserved, self._max_clients // 2)
        self._clients: set[WebClient] = set()
        self._reserved: set[WebClient] = set()
        self._large: set[WebClient] = set()
        self._listeners_with_queue: set[socket.socket] = set()
        self._turn = 0

    async def run(self, listeners: Sequence[socket.socket], new_protocol: NewProtocol) -> None:
        """Accepts clients until it is cancelled, and then closes every connection."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for listener in listeners:
                    listener.setblocking(False)
                    accept = partial(self._accept_batch, listener, tasks, new_protocol)
                    tasks.create_task(self._repeat("accepting a connection", accept))
                await self._repeat("closing slow connections", self._close_overdue)
        finally:
            self.close_all()

    def log_bug(self, activity: str, error: Exception) -> None:
        """Logs a traceback, once a minute for each activity, as a client could repeat it."""
        now = time.monotonic()
        if now - self._bugs_logged_at.get(activity, -math.inf) >= _ERROR_LOG_PERIOD:
            self._bugs_logged_at[activity] = now
            message = "the HTTP server failed while %s, and keeps running; please report this: %r"
            log.error(message, activity, error, exc_info=error)

    def must_leave(self, client: WebClient) -> bool:
        """Whether the client's next reply should be its last, because others wait for room."""
        return bool(self._listeners_with_queue) and client not in self._reserved

    def note_admitted(self, client: WebClient) -> None:
        """Notes a request that passed the access control."""
        client.since, client.since_turn, client.was_admitted = time.monotonic(), self._turn, True
        if len(self._reserved) < self._max_reserved and client in self._clients:
            self._reserved.add(client)

    def note_large_request(self, client: WebClient) -> None:
        """Notes a large request. If too many clients have sent one, closes the quietest other."""
        self._forget_closed()
        others = self._large - self._reserved - {client}
        if len(others) >= self._limits.large:
            self._close(min(others, key=_displacement_order))
        self._large.add(client)

    async def _repeat(self, activity: str, action: Callable[[], Awaitable[float]]) -> NoReturn:
        """Runs `action` for ever, with the pause that it returns."""
        while True:
            try:
                pause = await action()
            except Exception as error:
                self.log_bug(activity, error)
                pause = _ERROR_PAUSE
            await asyncio.sleep(pause)

    async def _accept_batch(
        self, listener: socket.socket, tasks: asyncio.TaskGroup, new_protocol: NewProtocol
    ) -> float:
        self._turn += 1
        for _ in range(_BATCH):
            try:
                accepted = await self._accept(listener)
            except OSError:  # out of descriptors, or the client has given up
                return _ERROR_PAUSE
            try:
                while not self._make_room():
                    self._listeners_with_queue.add(listener)
                    await asyncio.sleep(_ROOM_POLL)
                    self._turn += 1
            except BaseException:
                accepted.close()
                raise
            self._clients.add(client := WebClient(accepted, time.monotonic(), self._turn))
            tasks.create_task(self._connect(client, new_protocol))
        return 0

    async def _accept(self, listener: socket.socket) -> socket.socket:
        with contextlib.suppress(BlockingIOError):
            return listener.accept()[0]
        self._listeners_with_queue.discard(listener)
        return (await asyncio.get_running_loop().sock_accept(listener))[0]

    async def _connect(self, client: WebClient, new_protocol: NewProtocol) -> None:
        try:
            with contextlib.suppress(OSError):  # a Unix socket lacks the option
                client.socket.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
            # OpenSSL takes about 80 KiB, which a silent client does not need.
            if self.context and not await _peek(client.socket):
                return
            protocol = new_protocol(client)
            if self.context:
                protocol = small_tls_protocol(protocol, self.context)
            loop = asyncio.get_running_loop()
            client.transport, _ = await loop.connect_accepted_socket(
                lambda: protocol, client.socket
            )
        except OSError:
            pass  # the client has left
        except Exception as error:
            self.log_bug("setting up a connection", error)
        finally:
            if not client.transport:
                client.socket.close()

    async def _close_overdue(self) -> float:
        # Whatever begins during a pause this long is not overdue before its end.
        longest = min(self._limits.first_request, self._limits.reply, self._limits.idle)
        self._forget_closed()
        now, pause = time.monotonic(), longest
        for client in list(self._clients):
            if (left := client.since + self._timeout_of(client) - now) > 0:
                pause = min(pause, left)
            else:
                self._close(client)
        return max(pause, longest / 10)

    def _timeout_of(self, client: WebClient) -> float:
        if not client.was_admitted:
            return self._limits.first_request
        is_sending = client.is_closing or (
            client.transport and client.transport.get_write_buffer_size()
        )
        return self._limits.reply if is_sending else self._limits.idle

    def _make_room(self) -> bool:
        """Displaces a quiet client if there is no room. Returns whether there is room then."""
        self._forget_closed()
        if len(self._clients) < self._max_clients:
            return True
        quiet_since = time.monotonic() - self._limits.grace
        quiet_turn = self._turn - self._limits.grace_turns
        quiet = [
            each
            for each in self._clients - self._reserved
            if each.since <= quiet_since and each.since_turn <= quiet_turn
        ]
        if quiet:
            self._close(min(quiet, key=_displacement_order))
        return bool(quiet)

    def _forget_closed(self) -> None:
        self._clients = {each for each in self._clients if each.socket.fileno() >= 0}
        self._reserved &= self._clients
        self._large &= self._clients

    def close_all(self) -> None:
        for client in list(self._clients):
            self._close(client)

    def _close(self, client: WebClient) -> None:
        self._clients.discard(client)
        self._reserved.discard(client)
        with contextlib.suppress(OSError):
            client.socket.shutdown(socket.SHUT_RDWR)  # it may have no transport yet
        if client.transport and client.socket.fileno() >= 0:
            client.transport.abort()


def _displacement_order(client: WebClient) -> tuple[bool, float]:
    return client.was_admitted, client.since


async def _peek(connection: socket.socket) -> bytes:
    """Waits for a byte and leaves it unread. It is empty once either side ends the connection."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
