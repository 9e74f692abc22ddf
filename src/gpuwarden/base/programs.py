"""Runs other programs, with limits on their time and output."""

import asyncio
import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from gpuwarden.base.threads import result_of, start_thread

OUTPUT_LIMIT = 32 * 2**20
_POLL_PERIOD = 0.01
_KILL_TIMEOUT = 1.0
_MFD_CLOEXEC = 1


def memory_file() -> IO[bytes]:
    """Open a new, nameless file in memory. Raises OSError."""
    # Through libc, since a Python built against old headers, as conda's is, lacks os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"gpuwarden", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "w+b")


def avoid_blocking_vfork(version: tuple[int, ...] = sys.version_info[:3]) -> None:
    """Make subprocess use fork before Python 3.11.5, through a private switch.

    There vfork keeps the GIL until the exec, so a program on a dead mount would stop every thread.
    """
    if version < (3, 11, 5):
        subprocess._USE_VFORK = False  # type: ignore[misc, unused-ignore]


avoid_blocking_vfork()


class TooMuchOutputError(Exception):
    """A program has printed more than OUTPUT_LIMIT."""


class ProgramOutput(NamedTuple):
    """A program's exit status, standard output and standard error."""

    status: int
    text: str
    stderr: str


async def run_program(
    command: Sequence[str | Path], environ: Mapping[str, str], timeout: float, feed: bytes = b""
) -> ProgramOutput:
    """Run a program with `feed` as its input. It is killed if this call fails or is cancelled.

    Raises TimeoutError, another OSError if it cannot start, or TooMuchOutputError.
    """
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(timeout), contextlib.AsyncExitStack() as stack:
        given = stack.enter_context(memory_file())
        given.write(feed)
        given.seek(0)
        environ, pipe = {**environ, "LC_ALL": "C"}, subprocess.PIPE
        process = await _start(command, env=environ, stdin=given, stdout=pipe, stderr=pipe)
        streams = asyncio.StreamReader(), asyncio.StreamReader()
        try:
            for stream, source in zip(streams, (process.stdout, process.stderr), strict=True):
                protocol = partial(asyncio.StreamReaderProtocol, stream)
                stack.callback((await loop.connect_read_pipe(protocol, source))[0].close)
            stderr = asyncio.create_task(_read(streams[1]))
            stack.callback(stderr.cancel)
            if (text := await _read(streams[0])) is None:
                raise TooMuchOutputError
            return ProgramOutput(await _wait(process), text, (await stderr or "").strip())
        except BaseException:
            await _kill(process)
            raise


async def run_to_the_end(
    command: Sequence[str | Path],
    environ: Mapping[str, str],
    timeout: float,
    inherited: Sequence[int] = (),
) -> tuple[int, str]:
    """Run a program that changes something. Return its status and the end of its output.

    Only the timeout kills it and its children. If the agent ends, it goes on, so that the change
    is not left half done.
    Raises TimeoutError, or another OSError if it cannot start.
    """
    with memory_file() as output:
        deadline = time.monotonic() + timeout
        async with asyncio.timeout(timeout):
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = await _start(command, env=environ, pass_fds=inherited, **streams)
        while process.poll() is None:
            if time.monotonic() > deadline:
                await _kill(process)
                raise TimeoutError
            await asyncio.sleep(_POLL_PERIOD)
        output.seek(max(0, output.seek(0, os.SEEK_END) - 400))
        return process.returncode, " ".join(output.read(400).decode(errors="replace").split())


async def _read(stream: asyncio.StreamReader) -> str | None:
    data = bytearray()
    while chunk := await stream.read(2**16):
        data += chunk
        if len(data) > OUTPUT_LIMIT:
            return None
    return data.decode(errors="replace")


async def _start(command: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
    """Start a program from a thread, since it may lie on a dead mount. A late one is killed."""
    # It gets its own session, since it may be a wrapper whose children must end with it.
    starting = start_thread(lambda: subprocess.Popen(command, start_new_session=True, **options))
    try:
        return await result_of(starting, math.inf)
    except asyncio.CancelledError:
        starting.add_done_callback(
            lambda late: None if late.exception() else _signal(late.result())
        )
        raise


async def _wait(process: subprocess.Popen[bytes]) -> int:
    while (status := process.poll()) is None:  # noqa: ASYNC110 (it has closed its output)
        await asyncio.sleep(_POLL_PERIOD)
    return status


async def _kill(process: subprocess.Popen[bytes]) -> None:
    _signal(process)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(_wait(process), _KILL_TIMEOUT)


def _signal(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
