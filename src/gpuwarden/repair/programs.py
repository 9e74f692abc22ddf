"""Runs nvidia-smi and the operator's hooks. Every function raises ActionError."""

import os
import shutil
import sys
from collections.abc import Sequence

from gpuwarden.base.errors import ActionError, NoAnswerError
from gpuwarden.base.programs import run_to_the_end
from gpuwarden.base.threads import in_thread
from gpuwarden.host.procfs import may_administer
from gpuwarden.model.devices import Gpu
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.settings import RepairSettings
from gpuwarden.repair.site_programs import gpu_variables, run_site_program

HOOK_TIMEOUT = 120.0
_IO_TIMEOUT = 10.0


async def list_hooks(settings: RepairSettings) -> list[str]:
    """Return the names of the executable files in --hooks-dir."""
    if (folder := settings.hooks_dir) is None:
        return []

    def names() -> list[str]:
        paths = sorted(folder.iterdir())
        # Unlike Path.is_file, these two raise nothing for a link that cannot be followed.
        return [e.name for e in paths if os.access(e, os.X_OK) and os.path.isfile(e)]  # noqa: PTH113

    try:
        return await in_thread(names, _IO_TIMEOUT)
    except OSError as error:
        remedy = "check its disk" if isinstance(error, TimeoutError) else "correct --hooks-dir"
        raise ActionError(f"cannot list {folder}: {error.strerror}; {remedy}") from error


async def run_hook(
    settings: RepairSettings,
    name: str,
    verb: str,
    gpus: Sequence[Gpu],
    inherited: Sequence[int] = (),
) -> None:
    """Run a hook with `verb`, which is stop or start. It gets the descriptors `inherited`."""
    if settings.hooks_dir is None:
        raise ActionError(f"--hooks-dir is no longer set; {verb} {name} yourself")
    path = settings.hooks_dir.absolute() / name
    environ = settings.environ | gpu_variables(gpus)
    await run_site_program([path, verb], environ, HOOK_TIMEOUT, inherited)


async def check_smi(context: RepairContext) -> None:
    """Check that nvidia-smi is installed, and that this process may reset a GPU."""
    program, path = _smi(context)[0], context.settings.environ.get("PATH")
    try:
        found = await in_thread(lambda: shutil.which(program, path=path), _IO_TIMEOUT)
    except OSError as error:
        raise ActionError(f"cannot find nvidia-smi: {error.strerror}; check its disk") from error
    if not found:
        raise ActionError(f"{program} was not found; give its path with --nvidia-smi")
    if not context.simulation and not (os.geteuid() == 0 and may_administer()):
        raise ActionError(
            "a reset needs root with CAP_SYS_ADMIN; grant that to the agent, or to this command"
        )


def _smi(context: RepairContext) -> list[str]:
    """Return the command. A simulated machine gets the real one only by --nvidia-smi."""
    if context.simulation and not context.settings.nvidia_smi:
        return [sys.executable, "-P", "-m", "gpuwarden.sim.smi"]
    return [context.settings.nvidia_smi or "nvidia-smi"]


async def run_smi(context: RepairContext, gpus: Sequence[Gpu]) -> None:
    """Reset `gpus`. Raises ActionError if it refuses, and NoAnswerError if the outcome is unknown.

    It inherits the journal's lock, so that after a crash the next agent waits until it has ended.
    """
    # Without -i, or with nothing after it, every GPU would be reset.
    if not gpus or not all(gpu.uuid.startswith("GPU-") for gpu in gpus):
        raise ActionError("a GPU that has never reported its UUID cannot be reset; reboot the node")
    settings, lock = context.settings, context.journal.lock.descriptor
    environ = dict(settings.environ)
    if context.simulation:
        environ["GPUWARDEN_SIM"] = str(context.simulation)
    command = [*_smi(context), "--gpu-reset", "-i", ",".join(gpu.uuid for gpu in gpus)]
    try:
        status, output = await run_to_the_end(command, environ, settings.reset_timeout, [lock])
    except TimeoutError as error:
        raise NoAnswerError(f"nvidia-smi took over {settings.reset_timeout:g} s") from error
    except OSError as error:
        raise ActionError(f"cannot run {command[0]}: {error.strerror}") from error
    if status < 0:
        raise NoAnswerError(f"nvidia-smi was ended by signal {-status}")
    if status:
        raise ActionError(f"nvidia-smi refused with status {status}: {output}")
