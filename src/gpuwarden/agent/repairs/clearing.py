"""Carries out `gpuwarden health clear`."""

import logging
from collections.abc import Sequence

from gpuwarden.agent.repairs.monitor import RepairMonitor
from gpuwarden.health.history_service import HistoryService
from gpuwarden.health.service import HealthService
from gpuwarden.model import control
from gpuwarden.model.addresses import find_gpu
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import NODE, Issue
from gpuwarden.model.snapshot import NO_INDEX
from gpuwarden.repair.runner import RepairRunner

log = logging.getLogger(__name__)


async def clear_health(
    health: HealthService,
    history: HistoryService,
    monitor: RepairMonitor,
    runner: RepairRunner,
    request: control.ClearHealth,
) -> control.Cleared:
    """Clear issues and fences. Raises ActionError, or InputError before any change."""
    known = [each.gpu for each in health.tracker.gpus.values()]
    known += [each.gpu for each in health.node.missing_gpus()]
    named = [None if e.strip().lower() == NODE else find_gpu(e, known) for e in request.gpus]
    results, unsaved = [], ""
    for gpu in dict.fromkeys(named):
        before, was_fenced = _issues(health, gpu), False
        if gpu is None or gpu.index == NO_INDEX:
            title = f"GPU {gpu.pci_bus_id}" if gpu else NODE
            unsaved = await health.clear_node(gpu)
        else:
            title, was_fenced = gpu.title, await runner.give_up_on(gpu)
            await monitor.call_again(gpu)
            unsaved = await health.clear(gpu.uuid)
        remaining = tuple(_issues(health, gpu))
        staying = {each.reason for each in remaining}
        cleared = tuple(each for each in before if each.reason not in staying)
        if cleared:
            reasons = ", ".join(each.reason for each in cleared)
            log.info("the operator has cleared %s on %s", reasons, title)
            if gpu:
                history.take_clearing(gpu, [each.reason for each in cleared])
        results.append(control.ClearedGpu(title, cleared, remaining, was_fenced))
    return control.Cleared(tuple(results), unsaved)


def _issues(health: HealthService, gpu: Gpu | None) -> Sequence[Issue]:
    """List the issues of a GPU, or else of the node."""
    if gpu is None:
        return health.node.issues()
    if gpu.index != NO_INDEX:
        return health.tracker.issues_of_gpu(gpu.uuid)
    missing = (e for e in health.node.missing_gpus() if e.gpu.pci_bus_id == gpu.pci_bus_id)
    return next((each.issues for each in missing), ())
