"""Plans the pause of the managed clients, and carries it out. `resuming` ends it."""

from collections.abc import Callable, Mapping, Sequence

from gpuwarden.base.errors import ActionError
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.repairs import Result
from gpuwarden.repair.context import RepairContext, Requester, StopError, without_repeats
from gpuwarden.repair.fence_needs import may_have_been_withdrawn
from gpuwarden.repair.fences import NoRightsError
from gpuwarden.repair.managed_clients import ManagedClients, Pause
from gpuwarden.repair.procedure import ActiveRepair, Plan
from gpuwarden.repair.target_state import holders

# As long as NVIDIA's own programs wait for these pods.
PAUSE_TIMEOUT = 300.0
_POLL_PERIOD = 1.0
# Enough for a plugin's withdrawal of a device to show in the scheduler.
WITHDRAWAL_DELAY = 60.0


async def survey(
    clients: Sequence[ManagedClients], say: Callable[[str], None] = lambda _: None
) -> list[Pause]:
    """Find what a repair would pause now. Raises ActionError."""
    found = []
    for each in (each for each in clients if each.is_on):
        try:
            found.append(await each.survey())
        except NoRightsError as error:  # a setup with hooks and an older role must go on working
            say(f"Only hooks can stop {each.title}: {error}.")
    return [each for each in found if each]


async def plan_pause(plan: Plan, requester: Requester) -> None:
    """Add to `plan` what it would pause, what follows from that, and what blocks it."""
    context = plan.targets.context
    with plan.errors_as_blockers():
        plan.pauses = await survey(context.managed_clients, requester.say)
    for each in plan.pauses:
        plan.details.append(f"Pause {each.title} on this node, and resume them afterwards.")
        plan.details += [f"  {note}" for note in each.notes]
    until = _all_offered_until(context, plan.pauses)
    verdicts = (e for e in context.monitor.verdicts() if may_have_been_withdrawn(e, until))
    unhealthy = {each.gpu for each in verdicts if each.gpu}
    plan.details += [
        f"  A new device plugin would offer GPU {index} again, so a fence stays for as long as "
        "that GPU is unhealthy."
        for index in sorted(gpu.index for gpu in unhealthy if plan.pauses)
    ]


def _all_offered_until(context: RepairContext, pauses: Sequence[Pause]) -> float | None:
    if any(each.may_withhold_devices for each in pauses):
        return None
    return context.clock.wall() - WITHDRAWAL_DELAY


def not_paused(
    clients: Mapping[str, list[int]], processes: Sequence[NamedProcess], pauses: Sequence[Pause]
) -> dict[str, list[int]]:
    """Return the PIDs of `clients` that the pauses will not end, by the name of their hook."""
    ended = {each.pid for each in processes if any(pause.ends(each) for pause in pauses)}
    left = {name: [pid for pid in pids if pid not in ended] for name, pids in clients.items()}
    return {name: pids for name, pids in left.items() if pids}


def dependent_work(context: RepairContext, pauses: Sequence[Pause]) -> list[str]:
    """Describe the work on any GPU that the pauses would break."""
    monitor = context.monitor
    return [
        f"{holder}, which needs {each.shared_client}"
        for each in pauses
        if each.shared_client
        for gpu in monitor.gpus()
        for holder in holders(monitor.devices(gpu))
    ]


async def pause(repair: ActiveRepair, pauses: Sequence[Pause]) -> None:
    """Return once the clients have gone. The runner resumes them. Raises ActionError."""
    context = repair.context
    await context.monitor.refresh_owners()
    if work := dependent_work(context, pauses):
        raise StopError(Result.BLOCKED, f"{work[0]}; end that first")
    state = context.journal.state
    if not state.has_paused_clients:  # or else the clients have forgotten already
        state.has_paused_clients = True
        state.all_offered_until = _all_offered_until(context, pauses)
    await context.journal.save()
    try:
        for each in pauses:
            repair.say(f"    pause {each.title}")
            for note in each.notes:
                repair.say(f"    {note}")
            await _until_gone(repair, each)
    finally:
        context.monitor.show_waiting(repair.entry.gpus, None)


async def pause_again(repair: ActiveRepair) -> None:
    """Pause the clients while a recovery puts a layout back, if possible. It raises nothing.

    They may have been resumed since the crash, and a device plugin reads the layout only once.
    """
    try:
        if repair.entry.setups and (pauses := await survey(repair.context.managed_clients)):
            await pause(repair, pauses)
    except ActionError as error:
        repair.say(f"    the recovery goes on without a pause: {error}")


async def _until_gone(repair: ActiveRepair, clients: Pause) -> None:
    context, say_once = repair.context, without_repeats(repair.say)
    deadline = context.clock.now() + PAUSE_TIMEOUT
    while True:
        await repair.decide_again()
        try:
            if not (obstacles := await clients.advance()):
                return
            failure = f"{obstacles[0]}; find out why, and try again"
        except StopError:
            raise
        except ActionError as error:
            if repair.is_recovered:  # a GPU's slices must not wait for the API server
                raise
            failure = str(error)
            obstacles = [failure]
        if context.clock.now() > deadline:
            raise StopError(Result.TIMEOUT, f"after {PAUSE_TIMEOUT:g} s, {failure}")
        context.monitor.show_waiting(repair.entry.gpus, obstacles[0])
        for obstacle in sorted(obstacles):
            say_once(f"    waiting: {obstacle}")
        await context.clock.sleep(_POLL_PERIOD, until=repair.requester.cancelled)
