"""Starts worker processes, and talks to them from the agent."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Self

import msgspec

from gpuwarden.base.errors import ActionError, NoAnswerError, WorkerDiedError
from gpuwarden.base.timeouts import wait_event
from gpuwarden.driver.protocol import (
    DCGM_LIBRARIES,
    LENGTH,
    ChangeConfig,
    Command,
    Start,
    WorkerConfig,
    frame,
)
from gpuwarden.model.operations import Answer, Operation, Read
from gpuwarden.model.sample import CallTrace, Message, Outage

log = logging.getLogger(__name__)

WorkerMessage = Message | Answer | CallTrace
_decode = msgspec.msgpack.Decoder(WorkerMessage).decode
# A timeout that fires this late shows that the agent itself was stopped.
_STOPPED_AFTER = 0.5
_LIBRARY_FOLDERS = (
    *("/usr/lib", "/usr/lib64", "/usr/local/lib"),
    *("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu"),
)
# Without persistence mode, NVML takes seconds per GPU to start.
START_LIMIT = 60.0
KILL_TIMEOUT = 1.0
READ_TIMEOUT = 5.0
# A change of the MIG mode may reset the GPU.
CHANGE_TIMEOUT = 30.0


class WorkerGoneError(Exception):
    """The worker's end of the channel closed."""


class WorkerProcess:
    """A running worker. It is killed when its `with` block or the thread that made it ends."""

    def __init__(self, start: Start) -> None:
        self._socket, theirs = socket.socketpair()
        # -P keeps the working directory off the import path.
        command = [sys.executable, "-P", "-m", "gpuwarden.driver.worker"]
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                # Threads come and go, and glibc would keep memory for each that there has been.
                env={"MALLOC_ARENA_MAX": "1"} | dict(os.environ),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        assert self._process.stdout is not None
        self.pid, self._output = self._process.pid, self._process.stdout
        self._received, self._unsent = bytearray(), bytearray(frame(start))
        self._has_more, self._has_ended = asyncio.Event(), False
        self._socket.setblocking(False)
        os.set_blocking(self._output.fileno(), False)

    def __enter__(self) -> Self:
        asyncio.get_running_loop().add_reader(self._output, self._relay_output)
        asyncio.get_running_loop().add_reader(self._socket, self._read_channel)
        self._write_channel()
        return self

    def __exit__(self, *_: object) -> None:
        self._relay_output()
        asyncio.get_running_loop().remove_reader(self._output)
        asyncio.get_running_loop().remove_reader(self._socket)
        asyncio.get_running_loop().remove_writer(self._socket)
        self._process.kill()
        self._socket.close()
        self._output.close()

    def is_gone(self) -> bool:
        return self._process.poll() is not None

    async def wait_until_gone(self, timeout: float) -> bool:
        """Wait for the process to end. Returns False if it stays stuck in the driver."""
        deadline = asyncio.get_running_loop().time() + timeout
        while not self.is_gone():
            if asyncio.get_running_loop().time() > deadline:
                return False
            await asyncio.sleep(0.01)
        return True

    def send(self, command: Command | Operation) -> None:
        """Queue a command. If it cannot be delivered, `receive` raises WorkerGoneError."""
        self._unsent += frame(command)
        self._write_channel()

    async def receive(self, timeout: float) -> WorkerMessage:
        """Return the next message, unless the worker is silent for `timeout` seconds.

        Raises TimeoutError, after which it may be called again, or WorkerGoneError.
        """
        while (message := self._next_message()) is None:
            if self._has_ended:
                raise WorkerGoneError
            self._has_more.clear()
            deadline = time.monotonic() + timeout
            await wait_event(timeout, self._has_more)
            if time.monotonic() > deadline + _STOPPED_AFTER:
                # The agent was stopped, and a frozen cgroup or a paused VM stops the worker too.
                await wait_event(timeout, self._has_more)
            if not self._has_more.is_set():
                self._read_channel()
            if not self._has_more.is_set():
                raise TimeoutError
        return message

    def unread(self) -> Iterator[WorkerMessage]:
        """Yield the messages that have arrived and were not received."""
        while self._read_channel():
            pass
        with contextlib.suppress(WorkerGoneError):
            yield from iter(self._next_message, None)

    def _write_channel(self) -> None:
        if self._has_ended or self._socket.fileno() < 0:
            return
        loop = asyncio.get_running_loop()
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            # Reading still returns the worker's last messages, and then finds the end.
            self._unsent.clear()
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._unsent:
            loop.add_writer(self._socket, self._write_channel)
        else:
            loop.remove_writer(self._socket)

    def _read_channel(self) -> bool:
        """Read what has arrived, and return whether there was anything."""
        if self._has_ended:
            return False
        try:
            chunk = self._socket.recv(1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            chunk = b""
        self._received += chunk
        self._has_more.set()
        if not chunk:
            self._has_ended = True
            asyncio.get_running_loop().remove_reader(self._socket)
            asyncio.get_running_loop().remove_writer(self._socket)
        return bool(chunk)

    def _next_message(self) -> WorkerMessage | None:
        if len(self._received) < LENGTH.size:
            return None
        end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
        if len(self._received) < end:
            return None
        body = self._received[LENGTH.size : end]
        del self._received[:end]
        try:
            message: WorkerMessage = _decode(body)
        except msgspec.DecodeError as error:
            log.warning("worker %d is not understood (%s); restart the agent", self.pid, error)
            raise WorkerGoneError from error
        return message

    def _relay_output(self) -> None:
        """Log what the library or a crash has printed, so that the log keeps its format."""
        try:
            text = os.read(self._output.fileno(), 1 << 16)
        except BlockingIOError:
            return
        if text:
            log.warning("worker %d printed: %s", self.pid, text.decode(errors="replace").strip())
        else:
            asyncio.get_running_loop().remove_reader(self._output)


class Launcher:
    """Starts workers, on NVIDIA's libraries or on the simulated machine in a folder."""

    def __init__(self, simulation: Path | None) -> None:
        self._simulation = simulation
        # Below this are the driver's files, as a worker sees them.
        self.root = simulation or Path("/")

    def start(self, config: WorkerConfig) -> WorkerProcess:
        """Start a worker, to be used in a `with` block. Raises OSError."""
        return WorkerProcess(Start(config, str(self._simulation) if self._simulation else None))

    def finds_dcgm(self) -> bool:
        """Look for DCGM's library, which the agent's own process must not load."""
        paths = (each / name for each in self._library_folders() for name in DCGM_LIBRARIES)
        return any(os.access(each, os.R_OK) for each in paths)

    def nvml_files(self) -> list[Path]:
        """List the files of which one changes when NVML or the kernel module is replaced."""
        libraries = (each / "libnvidia-ml.so.1" for each in self._library_folders())
        # The loader's cache stands for the folders that are not listed here.
        return [self.root / "etc/ld.so.cache", self.root / "sys/module/nvidia/version", *libraries]

    def _library_folders(self) -> list[Path]:
        if self._simulation:
            return [self._simulation]
        search_path = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        return [Path(each) for each in (*search_path, *_LIBRARY_FOLDERS)]


class OccasionalWorker:
    """Runs short-lived workers, and knows whether the last one is still stuck in the driver."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._last: WorkerProcess | None = None

    @property
    def is_running(self) -> bool:
        return self._last is not None and not self._last.is_gone()

    @contextlib.asynccontextmanager
    async def _started(self, config: WorkerConfig) -> AsyncIterator[WorkerProcess]:
        """Run a worker during the block, and then wait briefly for its end. Raises OSError."""
        self._last = worker = self._launcher.start(config)
        try:
            with worker:
                yield worker
        finally:
            await worker.wait_until_gone(KILL_TIMEOUT)


class ChangeWorker:
    """Carries out the operations of a repair. Its process starts with the first one."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._worker: WorkerProcess | None = None
        self._killed: list[WorkerProcess] = []

    @property
    def is_stuck(self) -> bool:
        """Whether a worker that was killed still has the driver open."""
        self._killed = [each for each in self._killed if not each.is_gone()]
        return bool(self._killed)

    async def do(self, operation: Operation) -> Answer:
        """Carry out an operation. Raises ActionError, or NoAnswerError if the result is unknown."""
        try:
            return await self._try(operation)
        except WorkerDiedError:
            if not isinstance(operation, Read):
                raise
        return await self._try(operation)

    async def _try(self, operation: Operation) -> Answer:
        timeout = READ_TIMEOUT if isinstance(operation, Read) else CHANGE_TIMEOUT
        try:
            if self._worker is None:
                self._worker = self._launcher.start(ChangeConfig()).__enter__()
                await self._answer(self._worker, START_LIMIT)
            self._worker.send(operation)
            answer = await self._answer(self._worker, timeout)
        except (OSError, WorkerGoneError) as error:  # OSError includes TimeoutError
            await self.close()
            if isinstance(error, TimeoutError):
                raise NoAnswerError("no answer in time") from error
            raise WorkerDiedError("its worker died") from error
        if answer.error:
            raise ActionError(answer.error)
        return answer

    async def close(self) -> None:
        """Kill the worker, so that it closes the driver. The next operation starts another."""
        if worker := self._worker:
            self._worker = None
            worker.__exit__()
            self._killed.append(worker)
            await worker.wait_until_gone(KILL_TIMEOUT)

    async def _answer(self, worker: WorkerProcess, timeout: float) -> Answer:
        message = await worker.receive(timeout)
        if isinstance(message, Answer):
            return message
        await self.close()
        raise ActionError(message.reason if isinstance(message, Outage) else "a bug in gpuwarden")
