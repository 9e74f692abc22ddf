"""The site's own programs that fence, verify and reboot, and its file that pauses automation."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuwarden.base.errors import ActionError
from gpuwarden.base.programs import run_to_the_end
from gpuwarden.base.threads import SerialIO
from gpuwarden.model.devices import Gpu
from gpuwarden.model.fencing import QUARANTINE, Scope
from gpuwarden.repair.context import Clock
from gpuwarden.repair.fences import Applied, Fence, Rebooter
from gpuwarden.repair.settings import RepairSettings

FENCE_TIMEOUT, REBOOT_TIMEOUT = 30.0, 120.0
# The agent cannot see whether someone has removed such a fence, so it is set again this often.
REPEAT_PERIOD = 60.0
_IO_TIMEOUT = 5.0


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
    """Raises ProgramFailedError, or another ActionError if the program gave no answer."""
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


class ProgramFence(Fence):
    """Calls --fence-command with `fence` and all that needs one, or else with `lift`."""

    name = "program"

    def __init__(self, program: Path, settings: RepairSettings, clock: Clock) -> None:
        self._program, self._settings, self._clock = program, settings, clock
        # What the program was last told without an error. None is unknown, as after a start.
        self._told: Scope | None = None
        self._told_at = -math.inf

    def describe(self, scope: Scope) -> str:
        return f"run '{self._program} fence'"

    async def is_needed(self, scope: Scope) -> bool:
        return True

    async def check(self, scope: Scope) -> None:
        if not await _ask_disk(SerialIO(_IO_TIMEOUT), self._program, os.X_OK):
            raise ActionError(f"{self._program} is not an executable file; correct --fence-command")

    async def find(self) -> str | None:
        told = self._told
        is_unknown = told is None or (told.is_partial and not told.reason.startswith(QUARANTINE))
        # A guess would lift an earlier agent's quarantine, or begin one despite the pause.
        if is_unknown and self._settings.quarantine:
            raise ActionError("--fence-command cannot be asked what it has fenced")
        return (told and told.reason) or None

    async def apply(self, scope: Scope) -> Applied:
        told = self._told
        if scope == told and self._clock.now() < self._told_at + REPEAT_PERIOD:
            return Applied.STANDING
        is_whole = scope.is_whole_node or scope.is_partial  # it cannot be told to only add
        variables = gpu_variables(scope.all_gpus) | {
            "GPUWARDEN_REASON": scope.reason,
            "GPUWARDEN_WHOLE_NODE": "true" if is_whole else "false",
        }
        await self._tell("fence", scope, variables)
        was_covered = told and set(scope.all_gpus) <= set(told.all_gpus)
        return Applied.STANDING if was_covered else Applied.NEW

    async def lift(self) -> None:
        if self._told != Scope():
            await self._tell("lift", Scope(), {})

    async def _tell(self, verb: str, scope: Scope, variables: Mapping[str, str]) -> None:
        self._told = None
        environ = {**self._settings.environ, **variables}
        await run_site_program([self._program, verb], environ, FENCE_TIMEOUT)
        self._told, self._told_at = scope, self._clock.now()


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
        self._path, self._io = path, SerialIO(_IO_TIMEOUT)

    async def __call__(self) -> str | None:
        is_paused = await _ask_disk(self._io, self._path, os.F_OK)
        return f"{self._path} exists; remove it to resume" if is_paused else None


async def _ask_disk(io: SerialIO, path: Path, mode: int) -> bool:
    def has_access() -> bool:
        try:
            path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return mode == os.F_OK or (os.access(path, mode) and path.is_file())

    try:
        return await io.run(has_access)
    except OSError as error:
        raise ActionError(f"cannot look at {path}: {error.strerror}; check its disk") from error
