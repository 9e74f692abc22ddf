"""Reads the GPUs of a repair: how they are set up, and who uses them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpuwarden.base.errors import ActionError, NoAnswerError
from gpuwarden.base.threads import in_thread
from gpuwarden.host.driver_users import NamedProcess, list_processes
from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu
from gpuwarden.model.sample import BLOCKED, HIDDEN
from gpuwarden.model.setups import Setup
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.clients import sort_users
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.programs import list_hooks

_PROC_TIMEOUT = 20.0


@dataclass
class TargetState:
    """Reads the GPUs of one repair. Its methods raise ActionError.

    A GPU that has failed to answer once is not asked again, since each try costs a timeout.
    """

    context: RepairContext
    gpus: Sequence[Gpu]
    _silent: set[str] = field(default_factory=set)

    def devices(self) -> list[Device]:
        """Return the GPUs and their slices."""
        return [each for gpu in self.gpus for each in self.context.monitor.devices(gpu)]

    def check_watched(self, gpu: Gpu) -> None:
        """Raise for a GPU that the agent does not or may not read, whose owners it cannot know."""
        if not (devices := self.context.monitor.devices(gpu)):
            raise ActionError(f"--devices leaves out GPU {gpu.index} or its slices; watch them all")
        if HIDDEN in devices[0].problem:
            raise ActionError(f"GPU {gpu.index} cannot be repaired from here: {devices[0].problem}")
        if BLOCKED in devices[0].problem:
            raise ActionError(
                f"the agent cannot open GPU {gpu.index}, which no repair can fix: {BLOCKED}; "
                "allow those devices, or restart the agent's container"
            )

    def answers(self, gpu: Gpu) -> bool:
        is_up = all(each.up for each in self.context.monitor.devices(gpu))
        return is_up and gpu.uuid not in self._silent

    async def read(self, operation: op.Read) -> op.Answer | None:
        """Return the driver's reply, or None for a GPU that does not answer."""
        gpu = operation.gpu
        try:
            return await self.context.driver.do(operation) if self.answers(gpu) else None
        except NoAnswerError:
            self._silent.add(gpu.uuid)
            return None
        except ActionError as error:
            raise ActionError(f"GPU {gpu.index} cannot be read: {error}") from error

    async def setup_to_restore(self, gpu: Gpu) -> Setup | None:
        """Return the setup that an earlier repair left pending, else the present or last one."""
        unrestored = self.context.journal.state.unrestored.get(gpu.uuid)
        if unrestored and unrestored.setup:
            return unrestored.setup
        saved = self.context.monitor.saved_setup(gpu)
        try:
            reply = await self.read(op.ReadSetup(gpu))
        except ActionError:
            if saved is None:
                raise
            self._silent.add(gpu.uuid)
            return saved
        return reply.setup if reply else saved

    async def computing(self, gpus: Sequence[Gpu]) -> list[op.GpuProcess]:
        """Return the processes that NVML lists on `gpus`."""
        replies = [await self.read(op.ReadProcesses(gpu)) for gpu in gpus]
        return [process for reply in replies if reply for process in reply.processes]

    async def processes(self) -> list[NamedProcess]:
        return await read_processes(self.context.host_root, self.context.simulation)

    async def users(
        self, processes: Sequence[NamedProcess]
    ) -> tuple[dict[str, list[int]], list[str]]:
        """Return the PIDs that hooks have to stop, by hook, and the work that must end first."""
        hooks = await list_hooks(self.context.settings)
        computing = {each.pid for each in await self.computing(self.gpus)}
        clients, work = sort_users(processes, self.devices(), computing, hooks)
        busy = sorted(computing.difference(*clients.values()) | {each.pid for each in work})
        names = {each.pid: each.name for each in processes}
        return clients, [f"PID {e} ({names.get(e, 'unknown')}) is using the GPU" for e in busy]


async def read_processes(host_root: Path, simulation: Path | None) -> list[NamedProcess]:
    """List the node's processes, off the event loop. Raises ActionError."""
    work = partial(list_processes, host_root, simulation)
    try:
        return await in_thread(work, _PROC_TIMEOUT)
    except TimeoutError as error:
        raise ActionError("listing the node's processes hangs; reboot the node") from error
    except OSError as error:
        raise ActionError(f"cannot list the node's processes: {error.strerror}") from error


def holders(devices: Sequence[Device]) -> list[str]:
    """Describe who holds each allocated device."""
    found = []
    for device in devices:
        names = ", ".join(dict.fromkeys(e.title for e in device.owners if e.is_allocation))
        if names or device.allocated:
            found.append(f"{device.title} is held by {names or 'an owner that is not named yet'}")
    return found
