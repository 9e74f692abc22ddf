"""The two kinds of program that a reset runs: nvidia-smi, and the operator's hooks."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from gpuwarden.base.errors import ActionError, NoAnswerError
from gpuwarden.base.programs import run_to_the_end
from gpuwarden.base.threads import in_thread
from gpuwarden.host.rights import may_administer
from gpuwarden.model.devices import Gpu
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.settings import RepairSettings

HOOK_TIMEOUT = 120.0
_IO_TIMEOUT = 10.0
_Result = TypeVar("_Result")


def _hook_names(settings: RepairSettings) -> list[str]:
    """The executable files in the hooks' folder. It blocks, and raises ActionError."""
    if settings.hooks_dir is None:
        return []
    try:
        paths = sorted(settings.hooks_dir.iterdir())
    except OSError as error:
        raise ActionError(
            f"cannot list {settings.hooks_dir}: {error.strerror}; correct --hooks-dir"
        ) from error
    # Unlike Path.is_file, these two raise nothing for a link that cannot be followed.
    return [e.name for e in paths if os.access(e, os.X_OK) and os.path.isfile(e)]  # noqa: PTH113


async def list_hooks(settings: RepairSettings) -> list[str]:
    """The names of the hooks. Raises ActionError."""
    return await _in_time(partial(_hook_names, settings), f"list {settings.hooks_dir}")


async def _in_time(work: Callable[[], _Result], what: str) -> _Result:
    try:
        return await in_thread(work, _IO_TIMEOUT)
    except OSError as error:
        raise ActionError(f"cannot {what}: {error.strerror}; check its disk") from error


async def run_hook(
    settings: RepairSettings,
    name: str,
    verb: str,
    gpus: Sequence[Gpu],
    inherited: Sequence[int] = (),
) -> None:
    """Raises ActionError."""
    if settings.hooks_dir is None:
        raise ActionError(f"--hooks-dir is no longer set; {verb} {name} yourself")
    path = settings.hooks_dir.absolute() / name
    environ = settings.environ | {"GPUWARDEN_GPUS": ",".join(gpu.uuid for gpu in gpus)}
    try:
        status, said = await run_to_the_end([path, verb], environ, HOOK_TIMEOUT, inherited)
    except TimeoutError as error:
        raise ActionError(f"'{path} {verb}' took over {HOOK_TIMEOUT:g} s; check it") from error
    except OSError as error:
        raise ActionError(f"cannot run {path}: {error.strerror}; check that hook") from error
    if status:
        raise ActionError(f"'{path} {verb}' failed with status {status} ({said}); check that hook")


async def find_smi(context: RepairContext) -> None:
    """Check that nvidia-smi is there and may reset. Raises ActionError."""
    await _in_time(partial(_check_smi, context), "look for nvidia-smi")


def _smi(context: RepairContext) -> list[str]:
    """A simulated machine never gets the real one unasked."""
    if context.simulation and not context.settings.nvidia_smi:
        return [sys.executable, "-P", "-m", "gpuwarden.sim.smi"]
    return [context.settings.nvidia_smi or "nvidia-smi"]


def _check_smi(context: RepairContext) -> None:
    """Raises ActionError."""
    if not shutil.which(program := _smi(context)[0], path=context.settings.environ.get("PATH")):
        raise ActionError(f"{program} is not here; give --nvidia-smi its path")
    if not context.simulation and not (os.geteuid() == 0 and may_administer()):
        raise ActionError(
            "a reset takes root with CAP_SYS_ADMIN; grant that to the agent, or to this command"
        )


async def run_smi(context: RepairContext, gpus: Sequence[Gpu], lock: int) -> None:
    """Raises ActionError when it is refused, and NoAnswerError when nobody can tell.

    It inherits the descriptor `lock`, so that no successor of ours sets to work while it runs.
    """
    # Without -i, or with nothing after it, every GPU would be reset.
    if not gpus or not all(gpu.uuid.startswith("GPU-") for gpu in gpus):
        raise ActionError("a GPU that has never given its UUID cannot be reset; reboot the node")
    settings = context.settings
    environ = settings.environ | (
        {"GPUWARDEN_SIM": str(context.simulation)} if context.simulation else {}
    )
    command = [*_smi(context), "--gpu-reset", "-i", ",".join(gpu.uuid for gpu in gpus)]
    try:
        status, said = await run_to_the_end(command, environ, settings.smi_timeout, [lock])
    except TimeoutError as error:
        raise NoAnswerError(f"nvidia-smi took over {settings.smi_timeout:g} s") from error
    except OSError as error:
        raise ActionError(f"cannot run {command[0]}: {error.strerror}") from error
    if status < 0:
        raise NoAnswerError(f"nvidia-smi was ended by signal {-status}")
    if status:
        raise ActionError(f"nvidia-smi refused with status {status}: {said}")
