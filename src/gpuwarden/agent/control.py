"""The control socket, through which commands change what the running agent does."""

import asyncio
import contextlib
import json
import logging
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from gpuwarden.base import sockets, state_files
from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.base.text import brief
from gpuwarden.base.threads import SerialIO
from gpuwarden.model import control
from gpuwarden.model.control import Progress, Refusal, Reply, Request
from gpuwarden.usage.store_types import SOCKET_NAME as USAGE_SOCKET_NAME

log = logging.getLogger(__name__)

_RETRY_PAUSE = 2.0
_CHECK_PERIOD = 10.0
_REQUEST_TIMEOUT = 5.0
_HEARTBEAT = 5.0
_MAX_PUBLIC_CLIENTS = 32
_IO_TIMEOUT = 5.0
_UCRED = struct.Struct("iII")
UNKNOWN_REQUEST = "the agent does not know this request; use its own release"

_Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


def peer_credentials(connection: socket.socket) -> tuple[int, int, int]:
    """Return the PID, the user and the group of the process at the other end."""
    return _UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))


class ControlConnection:
    """Sends lines to one client. Nothing here waits for it, so a repair goes on without it."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.has_left = asyncio.Event()
        self.socket = writer.get_extra_info("socket")
        self._writer = writer

    def say(self, text: str) -> None:
        self.send(Progress(text))

    def send(self, message: Progress | Reply) -> None:
        try:
            line = msgspec.json.encode(message)
        except UnicodeEncodeError:  # a name from the command line can hold any bytes
            text = json.dumps(msgspec.to_builtins(message), ensure_ascii=False)
            line = text.encode(errors="replace")
        self._write(line)

    async def listen(self, reader: asyncio.StreamReader) -> NoReturn:
        """Notice when the client leaves, and send it blank lines to show that work goes on."""
        while True:
            try:
                async with asyncio.timeout(_HEARTBEAT):
                    with contextlib.suppress(ConnectionError):
                        await reader.read(1)
                    self.has_left.set()
                    await asyncio.Event().wait()
            except TimeoutError:
                self._write(b"")

    def _write(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(line + b"\n")


class ControlSocket:
    """Listens, and passes each request to `answer`, which may raise InputError or ActionError."""

    def __init__(
        self,
        state_dir: Path,
        answer: Callable[[Request, ControlConnection], Awaitable[Reply]],
        *,
        is_status_public: bool,
        answer_usage: _Handler | None = None,
    ) -> None:
        self._path = state_dir / control.SOCKET_NAME
        self._answer = answer
        # The sockets that every user may open. Those without a handler must not exist.
        self._public = {
            control.PUBLIC_SOCKET_NAME: self._handle_public if is_status_public else None,
            USAGE_SOCKET_NAME: answer_usage,
        }
        # Set once it listens, or has failed to.
        self.has_tried = asyncio.Event()
        # Whether another agent has the state folder.
        self.is_taken = False
        self._io = SerialIO(_IO_TIMEOUT)
        self._public_clients = asyncio.Semaphore(_MAX_PUBLIC_CLIENTS)

    async def run(self) -> NoReturn:
        lock, last_problem = state_files.Lock(self._path), ""
        while True:
            try:
                await self._io.run(lock.acquire)
                self.is_taken = False
                await self._serve()
            except OSError as error:
                self.is_taken |= isinstance(error, BlockingIOError)
                problem = state_files.explain(error)
                if problem != last_problem:
                    log.warning("commands cannot reach this agent at %s: %s", self._path, problem)
                last_problem = problem
                self.has_tried.set()
            finally:
                if self._io.is_idle:
                    lock.release()
            await asyncio.sleep(_RETRY_PAUSE)

    async def _serve(self) -> None:
        """Listen until someone removes the socket."""
        async with contextlib.AsyncExitStack() as stack:
            ours = await stack.enter_async_context(self._listening(self._path, 0o600, self._handle))
            for name, handle in self._public.items():
                public = self._path.with_name(name)
                if handle:
                    await stack.enter_async_context(self._listening(public, 0o666, handle))
                else:
                    await self._io.run(partial(public.unlink, missing_ok=True))
            self.has_tried.set()
            while True:
                await asyncio.sleep(_CHECK_PERIOD)
                with contextlib.suppress(OSError):  # the socket works without its disk
                    if await self._io.run(partial(sockets.identity, self._path)) != ours:
                        return

    @contextlib.asynccontextmanager
    async def _listening(self, path: Path, mode: int, handle: _Handler) -> AsyncIterator[object]:
        """Listen during the block, and yield the socket's identity. Raises OSError."""
        listener, ours = await self._io.run(
            lambda: (sockets.listen(path, mode), sockets.identity(path))
        )

        def remove() -> None:
            if sockets.identity(path) == ours:
                path.unlink()

        server = await asyncio.start_unix_server(handle, sock=listener)
        try:
            yield ours
        finally:
            server.close()
            with contextlib.suppress(OSError):
                await self._io.run(remove)

    async def _handle_public(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if self._public_clients.locked():
            writer.close()
            return
        async with self._public_clients:
            await self._handle(reader, writer, control.ShowStatus)

    async def _handle(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, allowed: object = Request
    ) -> None:
        client = ControlConnection(writer)
        try:
            # The client has left or is too slow, or the agent is stopping.
            with contextlib.suppress(OSError, asyncio.CancelledError):
                client.send(await self._reply(reader, client, allowed))
                writer.transport.set_write_buffer_limits(0)
                await asyncio.wait_for(writer.drain(), _REQUEST_TIMEOUT)
        finally:
            writer.transport.abort()  # close() would wait for a client that never reads

    async def _reply(
        self, reader: asyncio.StreamReader, client: ControlConnection, allowed: object
    ) -> Reply:
        """Read one request and answer it. Raises OSError if none arrives."""
        try:
            line = await asyncio.wait_for(reader.readuntil(), _REQUEST_TIMEOUT)
            request: Request = msgspec.json.decode(line, type=allowed)
        except asyncio.LimitOverrunError:
            return Refusal("the request is larger than 64 KiB; give fewer GPUs or entries")
        except (ValueError, RecursionError, EOFError):
            return Refusal(UNKNOWN_REQUEST)
        listening = asyncio.create_task(client.listen(reader))
        try:
            return await self._answer(request, client)
        except (InputError, ActionError) as error:
            return Refusal(str(error))
        except Exception as error:
            log.exception("a command has failed")
            cause = brief(error if isinstance(error, OSError) else repr(error), 300)
            return Refusal(f"the command has failed in the agent ({cause}); see its log")
        finally:
            listening.cancel()
