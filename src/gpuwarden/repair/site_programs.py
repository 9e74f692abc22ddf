"""Runs the site's own programs, and looks for its file that pauses automation."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuwarden.base.errors import ActionError
from gpuwarden.base.programs import run_to_the_end
from gpuwarden.base.threads import SerialIO
from gpuwarden.model.devices import Gpu
from gpuwarden.repair.fences import Rebooter
from gpuwarden.repair.settings import RepairSettings

REBOOT_TIMEOUT = 120.0
IO_TIMEOUT = 5.0


class ProgramFailedError(ActionError):
    """A site's program has run, and said no."""

    def __init__(self, command: str, status: int, output: str) -> None:
        super().__init__(f"'{command}' failed with status {status} ({output}); check it")
        self.output = output or f"status {status}"


async def run_site_program(
    command: Sequence[str | Path],
    environ: Mapping[str, str],
    timeout: float,
    inherited: Sequence[int] = (),
) -> None:
    """Run a program. Raises ProgramFailedError, or another ActionError if it gave no answer."""
    shown = " ".join(map(str, command))
    try:
        status, output = await run_to_the_end(command, environ, timeout, inherited)
    except TimeoutError as error:
        raise ActionError(f"'{shown}' took over {timeout:g} s; check it") from error
    except OSError as error:
        raise ActionError(f"cannot run {command[0]}: {error.strerror}; check it") from error
    # With 126 and 127 a script says that it could not run its own program.
    if status < 0 or status in (126, 127):
        how = f"was ended by signal {-status}" if status < 0 else f"could not run ({output})"
        raise ActionError(f"'{shown}' {how}; check it")
    if status:
        raise ProgramFailedError(shown, status, output)


def gpu_variables(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Name GPUs for a site's program. One that NVML does not list may lack a UUID and an index."""
    return {
        "GPUWARDEN_GPUS": ",".join(gpu.uuid for gpu in gpus if gpu.uuid),
        "GPUWARDEN_GPU_INDEXES": ",".join(str(gpu.index) for gpu in gpus if gpu.index >= 0),
        "GPUWARDEN_GPU_BUS_IDS": ",".join(gpu.pci_bus_id for gpu in gpus if gpu.pci_bus_id),
    }


class ProgramRebooter(Rebooter):
    """Calls --reboot-command."""

    def __init__(self, program: Path, settings: RepairSettings) -> None:
        self._program, self._settings = program, settings

    def is_available(self) -> bool:
        return True

    async def request(self, reason: str) -> None:
        environ = self._settings.environ | {"GPUWARDEN_REASON": reason}
        await run_site_program([self._program], environ, REBOOT_TIMEOUT)


class PauseFile:
    """A switch that pauses automation while a file exists."""

    def __init__(self, path: Path) -> None:
        self._path, self._io = path, SerialIO(IO_TIMEOUT)

    async def __call__(self) -> str | None:
        is_paused = await has_access(self._io, self._path, os.F_OK)
        return f"{self._path} exists; remove it to resume" if is_paused else None


async def has_access(io: SerialIO, path: Path, mode: int) -> bool:
    def look() -> bool:
        try:
            path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return mode == os.F_OK or (os.access(path, mode) and path.is_file())

    try:
        return await io.run(look)
    except OSError as error:
        raise ActionError(f"cannot look at {path}: {error.strerror}; check its disk") from error
