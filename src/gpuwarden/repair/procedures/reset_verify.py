"""Decides whether a GPU that was reset may go back to work."""

import contextlib
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuwarden.base.errors import ActionError
from gpuwarden.base.text import brief
from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Action, Fault
from gpuwarden.model.xids import action_for_recovery
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.procedure import ActiveRepair
from gpuwarden.repair.site_programs import ProgramFailedError, gpu_variables, run_site_program

VERIFY_FAILED = Fault(
    "verify_failed",
    Action.REPLACE,
    "The GPU failed its test after a reset",
    "have the GPU replaced, or run 'gpuwarden reset {index}' to test it again",
)
UNVERIFIED = Fault(
    "unverified",
    Action.RESET,
    "The GPU could not be tested after a reset",
    "correct --verify-command, and run 'gpuwarden reset {index}'",
)
FAULTS = (VERIFY_FAILED, UNVERIFIED)
FABRIC_TIMEOUT, LINKS_TIMEOUT = 300.0, 120.0
_FABRIC_POLL_PERIOD = 2.0
_MAX_OUTPUT = 300


async def verify(repair: ActiveRepair, gpus: Sequence[Gpu], reset_at: float) -> None:
    """Clear each GPU that passes, and keep the others fenced. It raises nothing."""
    context, has_command = repair.context, repair.context.settings.verify_command is not None
    if has_command and gpus:  # it may need one of them, as dcgmi does nv-hostengine
        await repair.start_clients(set(repair.entry.stopped_hooks) - set(repair.entry.late_hooks))
    for gpu in gpus:
        fault = await _remaining_fault(context, gpu, reset_at) or await _fabric_fault(repair, gpu)
        if not fault:
            await _wait_for_links(repair, gpu)
        fault = fault or await _test(repair, gpu)
        # The test itself may have brought a fault out.
        if fault := fault or _new_xids(context, gpu, reset_at):
            repair.keep_fenced(gpu, fault)
            continue
        repair.say(f"7/7 Clear the faults of GPU {gpu.index} and lift the fence")
        cured = (VERIFY_FAILED.reason,) if has_command else ()
        lasting = _excused(context, gpu)
        await context.monitor.clear_health(gpu, reset_at, *cured)
        # As an issue it ends by itself, as it does if a reset of the link's far end helps.
        for each in lasting:
            await repair.add_issue(gpu, each.as_issue(gpu.index, context.clock.wall()))
        context.journal.state.unrestored.pop(gpu.uuid, None)
        for issue in context.monitor.issues(gpu):
            if issue.action.is_fatal:
                repair.say(f"    {issue.reason} stays: {issue.message}")


@contextlib.contextmanager
def _waiting_for(context: RepairContext, gpu: Gpu, obstacle: str) -> Iterator[None]:
    context.monitor.show_waiting([gpu], obstacle)
    try:
        yield
    finally:
        context.monitor.show_waiting([gpu], None)


async def _remaining_fault(context: RepairContext, gpu: Gpu, reset_at: float) -> str | None:
    try:
        code = (await context.driver.do(op.ReadSetup(gpu))).recovery_action
    except ActionError as error:
        return str(error)
    # As in health, the recovery of the node's IMEX domain says nothing against a GPU.
    if code and action_for_recovery(code).is_fatal:
        return f"the driver still asks for recovery action {code}"
    return _new_xids(context, gpu, reset_at)


def _new_xids(context: RepairContext, gpu: Gpu, reset_at: float) -> str | None:
    faults = context.monitor.faults_since(gpu, reset_at)
    return f"it has had {', '.join(faults)} since the reset" if faults else None


async def _fabric_fault(repair: ActiveRepair, gpu: Gpu) -> str | None:
    """Wait until the GPU is back in its fabric, without which CUDA fails to start."""
    monitor, clock = repair.context.monitor, repair.context.clock
    deadline = clock.now() + FABRIC_TIMEOUT

    def is_awaited() -> bool:
        is_up = all(each.up for each in monitor.devices(gpu))
        return monitor.has_joined_fabric(gpu) is False or not is_up

    if gpu.uuid not in repair.entry.had_fabric or not is_awaited():
        return None
    repair.say(f"    waiting: GPU {gpu.index} has not joined the NVLink fabric yet")
    with _waiting_for(repair.context, gpu, "the NVLink fabric"):
        while is_awaited():
            if clock.now() > deadline:
                return f"it has not joined the NVLink fabric in {FABRIC_TIMEOUT:g} s"
            await clock.sleep(_FABRIC_POLL_PERIOD)
            await monitor.read_now([gpu])
    return None


def _excused(context: RepairContext, gpu: Gpu) -> list[Fault]:
    """List the faults that health would overlook for a while, because the GPU was just reset."""
    figures = (each.figures for each in context.monitor.devices(gpu) if not each.slice)
    return [fault for each in figures if each for fault in each.excused]


async def _wait_for_links(repair: ActiveRepair, gpu: Gpu) -> None:
    context, clock, monitor = repair.context, repair.context.clock, repair.context.monitor
    # A link is only expected once its far end has been read, which a new worker may do later.
    if unread := [g for g in monitor.gpus() if any(e.is_stalled for e in monitor.devices(g))]:
        await monitor.read_now(unread)
    deadline = clock.now() + LINKS_TIMEOUT
    if not _excused(context, gpu):
        return
    repair.say(f"    waiting: some NVLinks of GPU {gpu.index} are not up yet")
    with _waiting_for(context, gpu, "its NVLinks"):
        while _excused(context, gpu) and clock.now() < deadline:
            await clock.sleep(_FABRIC_POLL_PERIOD)
            await monitor.read_now([gpu])


async def _test(repair: ActiveRepair, gpu: Gpu) -> str | None:
    """Run --verify-command. Unless it passes, give the GPU an issue and return why."""
    context, settings = repair.context, repair.context.settings
    if settings.verify_command is None:
        return None
    repair.say(f"    verify GPU {gpu.index} with {settings.verify_command}")
    environ = settings.environ | gpu_variables([gpu])
    try:
        with _waiting_for(context, gpu, "--verify-command"):
            await run_site_program([settings.verify_command], environ, settings.verify_timeout)
    except ProgramFailedError as error:
        fault, detail = VERIFY_FAILED, error.output
    except ActionError as error:
        fault, detail = UNVERIFIED, str(error)
    else:
        return None
    fault = replace(fault, meaning=f"{fault.meaning}: {brief(detail[-_MAX_OUTPUT:], _MAX_OUTPUT)}")
    await context.monitor.add_issue(gpu, fault.as_issue(gpu.index, context.clock.wall()))
    return fault.meaning[0].lower() + fault.meaning[1:]
