"""Runs Slurm's client programs, within limits."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path
from typing import NamedTuple

from gpuwarden.slurm.settings import SlurmSettings

# scontrol takes 18 s to give up on a controller that is down.
PATIENCE = 20.0
OUTPUT_LIMIT = 32 * 2**20
# These change what is printed, or which cluster is asked.
_MEDDLING = ("SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML", "POSIXLY_")


class ProgramError(Exception):
    """The message names the cause and the remedy."""


class TooMuchOutputError(ProgramError):
    pass


class Output(NamedTuple):
    status: int
    text: str
    complaint: str


class Programs:
    def __init__(self, settings: SlurmSettings) -> None:
        # The file that the programs are told to use.
        self.slurm_conf: Path | None = None
        self._folder = settings.programs
        self._environ = {k: v for k, v in settings.environ.items() if not k.startswith(_MEDDLING)}

    async def run(self, program: str, *arguments: str) -> Output:
        """Raises ProgramError."""
        conf = {"SLURM_CONF": str(self.slurm_conf)} if self.slurm_conf else {}
        try:
            process = await asyncio.create_subprocess_exec(
                self._folder.absolute() / program if self._folder else program,
                *arguments,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env=self._environ | conf | {"LC_ALL": "C"},
                # It may be a wrapper, whose children must end with it.
                start_new_session=True,
            )
        except OSError as error:
            raise ProgramError(
                f"cannot run {program}: {error.strerror}; give --slurm-bin the folder that has it"
            ) from error
        assert process.stdout
        assert process.stderr
        complaint = asyncio.create_task(_read(process.stderr))
        try:
            async with asyncio.timeout(PATIENCE):
                text = await _read(process.stdout)
                if text is None:
                    raise TooMuchOutputError(f"{program} prints more than 32 MiB")
                return Output(await process.wait(), text, (await complaint or "").strip())
        except TimeoutError as error:
            raise ProgramError(
                f"{program} took over {PATIENCE:.0f} s; check the controller with 'scontrol ping'"
            ) from error
        finally:
            if process.returncode is None or not complaint.done():
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                await _reap(process, complaint)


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
