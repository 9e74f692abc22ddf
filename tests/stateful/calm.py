"""Ends an episode without new trouble. The agent must then finish its work, and leave nothing."""

from stateful import events
from stateful.truth import RESET

# The troubles under way end within 150 s, and a reset that has failed rests for 300 s.
_REPAIR_TIME = 900
_TIDY_TIME = 120


def calm_down(world):
    world.note("calm")
    world.programs.verify_mood = world.programs.smi_mood = None
    if world.agent:
        world.agent.worker_deaths = 0
    _run_until(world, _REPAIR_TIME, _unfinished)
    _run_until(world, _TIDY_TIME, _uncleared)
    _run_until(world, _TIDY_TIME, _left_behind)


def _run_until(world, seconds, find_problem):
    end = world.now + seconds
    while (problem := find_problem(world)) and not world.failure:
        if world.now > end:
            world.fail(f"after {seconds} s of calm there is still {problem}")
        world.loop.run(2)
        world.rules.after_step()


def _unfinished(world):
    scheduler, agent, truth = world.scheduler, world.agent, world.truth
    troubles = (scheduler.fault, scheduler.is_paused, scheduler.is_fleet_full, world.disk.fault)
    conditions = (world.kernel.has_library_mismatch, *(each.is_hung for each in world.cards))
    if any(troubles) or any(conditions) or scheduler.is_reboot_pending:
        return "a trouble"
    if (
        not (agent and agent.knows_its_state)
        or agent.is_stopping
        or truth.saved_until < world.now - 2
    ):
        return "no agent"
    for card, history in zip(world.cards, truth.of, strict=True):
        if agent.stage_of(card) or history.requests:
            return f"a repair of GPU {card.index}"
        believed = truth.believed(card) + truth.believed(None)
        is_curable = all(e.action == RESET for e in believed) and not history.was_cancelled
        is_allowed = world.options.auto_reset and history.attempts < world.options.daily_limit
        for fault in truth.standing() if is_curable and is_allowed else ():
            if fault.card is card:
                return f"no reset for {fault}"
    return None


def _uncleared(world):
    """The operator clears what is left, and tries again if a repair is in the way."""
    for subject in (None, *world.cards):
        is_withheld = subject and world.agent and world.agent.is_withheld(subject)
        if world.truth.is_clearing(subject):
            return "a clear under way"
        if is_withheld or world.truth.believed(subject):
            events.clear(world, subject)
            return "something to clear"
    return None


def _left_behind(world):
    scheduler, agent = world.scheduler, world.agent
    if not agent or any(map(agent.is_withheld, world.cards)):
        return "a repair"
    if scheduler.ours or scheduler.has_place:
        return "our fence, or our place within the limit"
    if scheduler.is_reboot_pending:
        return "our request for a reboot"
    if world.options.client and not world.programs.is_client_running:
        return "a client that we have stopped"
    if world.operator.is_paused:
        return "our pause of the operator's clients"
    return None
