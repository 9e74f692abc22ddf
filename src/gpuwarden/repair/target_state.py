"""Looks at the targets of a repair: how they are set up, and who is on them."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gpuwarden.base.errors import ActionError, NoAnswerError
from gpuwarden.base.threads import in_thread
from gpuwarden.host.driver_users import NamedProcess, list_processes
from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu
from gpuwarden.model.operations import GpuProcess
from gpuwarden.model.owners import KUBELET, PodName, is_allocation
from gpuwarden.model.sample import BLOCKED, HIDDEN
from gpuwarden.model.setups import Setup
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.clients import DRA_DRIVER, is_named
from gpuwarden.repair.context import RepairContext

_PROC_TIMEOUT = 20.0


class Dra(NamedTuple):
    is_here: bool
    objection: str


class TargetState:
    """For one repair. A GPU that has failed to answer once is not asked again."""

    def __init__(self, context: RepairContext, gpus: Sequence[Gpu]) -> None:
        self.gpus = gpus
        self._context = context
        self._silent: set[str] = set()

    def devices(self) -> list[Device]:
        return [each for gpu in self.gpus for each in self._context.monitor.devices(gpu)]

    def check_watched(self, gpu: Gpu) -> None:
        """Raises ActionError for a GPU that the agent does not or may not look at."""
        if not (devices := self._context.monitor.devices(gpu)):
            raise ActionError(f"--devices leaves out GPU {gpu.index} or its slices; watch them all")
        if HIDDEN in devices[0].problem:
            raise ActionError(f"GPU {gpu.index} cannot be repaired from here: {devices[0].problem}")
        if BLOCKED in devices[0].problem:
            raise ActionError(
                f"GPU {gpu.index} is out of reach, which no repair mends: {BLOCKED}; "
                "allow those devices, or restart the agent's container"
            )

    def answers(self, gpu: Gpu) -> bool:
        is_up = all(each.up for each in self._context.monitor.devices(gpu))
        return is_up and gpu.uuid not in self._silent

    async def ask(self, operation: op.Read) -> op.Answer | None:
        """None for a GPU that does not answer. Raises ActionError."""
        gpu = operation.gpu
        try:
            return await self._context.driver.do(operation) if self.answers(gpu) else None
        except NoAnswerError:
            self._silent.add(gpu.uuid)
            return None
        except ActionError as error:
            raise ActionError(f"GPU {gpu.index} cannot be read: {error}") from error

    async def setup(self, gpu: Gpu) -> Setup | None:
        """As it is now, else as it last was. Raises ActionError when neither is known."""
        saved = self._context.monitor.saved_setup(gpu)
        try:
            answer = await self.ask(op.ReadSetup(gpu))
        except ActionError:
            if saved is None:
                raise
            self._silent.add(gpu.uuid)
            return saved
        return answer.setup if answer else saved

    async def computing(self, gpus: Sequence[Gpu]) -> list[GpuProcess]:
        """Raises ActionError."""
        answers = [await self.ask(op.ReadProcesses(gpu)) for gpu in gpus]
        return [process for answer in answers if answer for process in answer.processes]

    async def processes(self) -> list[NamedProcess]:
        """Raises ActionError."""
        work = partial(list_processes, self._context.host_root, self._context.simulation)
        try:
            return await in_thread(work, _PROC_TIMEOUT)
        except TimeoutError as error:
            raise ActionError("listing the node's processes hangs; reboot the node") from error
        except OSError as error:
            raise ActionError(f"cannot list the node's processes: {error.strerror}") from error

    async def dra(self, processes: Sequence[NamedProcess]) -> Dra:
        drivers = [each for each in processes if is_named(each, DRA_DRIVER)]
        try:
            manages_mig = await self._context.schedulers.dra_manages_mig()
        except ActionError as error:
            if not any(each.settings for each in drivers):
                return Dra(True, str(error))
            manages_mig = False
        if manages_mig or any(re.search(r"DynamicMIG=(1|t)", e.settings, re.I) for e in drivers):
            return Dra(True, "a DRA driver manages MIG on this node; leave its GPUs to that driver")
        return Dra(manages_mig is not None or bool(drivers), "")


def holders(devices: Sequence[Device]) -> list[str]:
    found = []
    for device in devices:
        names = [owner.title for owner in device.owners if is_allocation(owner)]
        if names or device.allocated:
            found.append(
                f"{device.title} is held by {', '.join(dict.fromkeys(names)) or 'a newcomer'}"
            )
    return found


def holding_pods(devices: Sequence[Device]) -> dict[PodName, str]:
    """With their UIDs, where those are known."""
    labels = [dict(o.labels) for each in devices for o in each.owners if o.source == KUBELET]
    return {PodName(each["namespace"], each["pod"]): each.get("pod_uid", "") for each in labels}
