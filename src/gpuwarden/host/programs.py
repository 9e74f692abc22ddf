"""Runs other programs, within limits."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

OUTPUT_LIMIT = 32 * 2**20


class TooMuchOutputError(Exception):
    pass


class Output(NamedTuple):
    status: int
    text: str
    complaint: str


async def run_program(
    command: Sequence[str | Path], environ: Mapping[str, str], patience: float, feed: bytes = b""
) -> Output:
    """Raises TimeoutError, another OSError if it cannot start, or TooMuchOutputError."""
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env={**environ, "LC_ALL": "C"},
        # It may be a wrapper, whose children must end with it.
        start_new_session=True,
    )
    assert process.stdin
    assert process.stdout
    assert process.stderr
    complaint = asyncio.create_task(_read(process.stderr))
    try:
        process.stdin.write(feed)
        process.stdin.close()
        async with asyncio.timeout(patience):
            text = await _read(process.stdout)
            if text is None:
                raise TooMuchOutputError
            return Output(await process.wait(), text, (await complaint or "").strip())
    finally:
        if process.returncode is None or not complaint.done():
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            await _reap(process, complaint)


async def run_to_the_end(
    command: Sequence[str | Path],
    environ: Mapping[str, str],
    patience: float,
    inherited: Sequence[int] = (),
) -> tuple[int, str]:
    """For a program that changes something. Returns its status, and the end of its output.

    It outlives us rather than stop half-way, and what it starts is left running unless it
    times out.
    Raises TimeoutError, or another OSError if it cannot start.
    """
    with open(os.memfd_create("output"), "w+b") as output:  # noqa: ASYNC230, PTH123 (in memory)
        process = subprocess.Popen(  # noqa: ASYNC220 (asyncio's would be killed with the loop)
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environ,
            pass_fds=inherited,
            start_new_session=True,
        )
        deadline = asyncio.get_running_loop().time() + patience
        while process.poll() is None:
            if asyncio.get_running_loop().time() > deadline:
                with contextlib.suppress(OSError):  # a wrapper's child must not act later
                    os.killpg(process.pid, signal.SIGKILL)
                await asyncio.sleep(0.1)
                process.poll()
                raise TimeoutError
            await asyncio.sleep(0.01)
        output.seek(max(0, output.seek(0, os.SEEK_END) - 400))
        return process.returncode, " ".join(output.read(400).decode(errors="replace").split())


async def _read(stream: asyncio.StreamReader) -> str | None:
    data = bytearray()
    while chunk := await stream.read(2**16):
        data += chunk
        if len(data) > OUTPUT_LIMIT:
            return None
    return data.decode(errors="replace")


async def _reap(process: asyncio.subprocess.Process, reader: asyncio.Task[str | None]) -> None:
    """Its pipes are closed only once they have been read to the end."""
    reader.cancel()
    await asyncio.wait([reader])
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.communicate(), 1)
