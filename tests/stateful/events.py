"""What can happen in a step. Each function takes the world, and one of its GPUs."""

import math

from gpuwarden.model import control
from gpuwarden.model.sample import Events, Xid
from stateful import disk
from stateful.gpus import LAYOUTS, span_of
from stateful.readings import HANG_AFTER
from stateful.rules import DAY, LAST_LOOK
from stateful.truth import Request

# By function, how often it is drawn.
WEIGHTS = {}


def event(weight):
    return lambda function: WEIGHTS.setdefault(function, weight) and function


def _end_later(world, what, callback, *args):
    """End a trouble after a moment, or after a good while."""

    def end():
        world.note(f"{what} ends")
        callback(*args)

    world.later(0.1, world.rng.choice((2, 15, 80)), end)


@event(250)
def job(world, card, *, ignores_fence=False):
    if parts := card.usable_slices if card.is_partitioned else [None]:
        world.scheduler.place(card, world.rng.choice(parts), ignores_fence=ignores_fence)


@event(12)
def job_that_ignores_the_fence(world, card):
    job(world, card, ignores_fence=True)


@event(120)
def job_ends(world, card):
    for each in world.scheduler.jobs_on(card)[:1]:
        world.scheduler.end(each)


def _xid(world, card, code):
    slices = card.usable_slices
    part = world.rng.choice(slices) if slices and world.rng.random() < 0.5 else None
    fault, number = world.truth.add(f"xid_{code}", card, span_of(part)), part and part.instance_id
    if world.options.has_kernel_log:
        where = card.gpu.pci_bus_id[4:-2] + (f" GPU-I:{number}" if part else "")
        world.kernel.write(f"NVRM: Xid (PCI:{where}): {code}, pid=1", fault)
    if (agent := world.agent) and agent.reader.is_listening:
        now = world.loop.time()
        xid = Xid(card.gpu.uuid, number, code, now, now, slice=part)

        def deliver():
            if agent is world.agent and agent.reader.is_listening:
                agent.health.take_events(Events((xid,), {}))
                agent.health.changed()
                world.truth.tell(fault)

        world.later(0, 0.1, deliver)


@event(16)
def xid_for_a_reset(world, card):
    _xid(world, card, world.rng.choice((48, 95)))


@event(2)
def xid_for_a_reboot(world, card):
    _xid(world, card, 79)


@event(2)
def xid_for_a_replacement(world, card):
    _xid(world, card, 64)


@event(6)
def hang(world, card):
    # The slices of a GPU that the agent has never seen answer cannot be put back.
    if card.is_hung or world.truth.saved_until < world.time.booted_at + 35:
        return
    card.hangs_since = since = world.now
    world.truth.add("hung", card)
    world.node_changed()
    world.loop.call_later(HANG_AFTER, world.node_changed)

    def end():
        if card.hangs_since == since:
            world.note("hang passes", card.index)
            card.hangs_since = None
            world.truth.condition_passes("hung", card)
            world.node_changed()

    world.later(1, world.rng.choice((20, 70, 150)), end)


@event(1)
def switch_error(world, _):
    if world.options.has_kernel_log:
        fault = world.truth.add("nvswitch_error", None)
        world.kernel.write("nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): 20034, Fatal, x", fault)


@event(1)
def library_mismatch(world, _):
    def end():
        world.kernel.has_library_mismatch = False
        world.truth.condition_passes("library_mismatch", None)
        world.node_changed()

    if not world.kernel.has_library_mismatch:
        world.kernel.has_library_mismatch = True
        world.truth.add("library_mismatch", None)
        world.node_changed()
        _end_later(world, "mismatch", end)


def _is_reachable(world):
    return world.agent and world.agent.is_serving


@event(22)
def clear(world, card):
    def end(reply):
        world.note("clear ends", f"{name}: {reply and reply.unsaved}")
        world.truth.clear_ends(card, began_at, has_worked=reply is not None)

    if _is_reachable(world):
        name, began_at = str(card.index) if card else "node", world.truth.clear_begins(card)
        world.note("clear", name)
        world.agent.ask(control.ClearHealth((name,)), end)


@event(8)
def clear_the_node(world, _):
    clear(world, None)


@event(5)
def reset_by_hand(world, card):
    if _is_reachable(world):
        request, requests = Request(world.rng.random() < 0.3), world.truth.of[card.index].requests
        requests.append(request)
        world.note("request", f"GPU {card.index}")
        command = control.ResetRequest((str(card.index),), evict=request.evicts)
        world.agent.ask(command, lambda _: requests.remove(request))


@event(4)
def cancel(world, card):
    def end(reply):
        for each in world.cards:
            if reply and f"GPU {each.index} is cancelled" in reply.message:
                world.note("cancelled", f"GPU {each.index}")
                world.truth.is_cancelled(each, LAST_LOOK)

    if _is_reachable(world):
        world.agent.ask(control.CancelRepair(world.rng.choice(((), (str(card.index),)))), end)


@event(4)
def change_the_layout(world, card):
    """The operator does so by hand, but leaves alone a GPU that a living agent repairs."""
    is_free = not any(each.card is card for each in world.scheduler.jobs)
    if card.is_partitioned and is_free and _may_be_changed(world, card):
        card.partition(layout := world.rng.choice(LAYOUTS))
        world.note("layout by hand", layout)
        world.truth.fence_is_disturbed()
        world.node_changed()


@event(4)
def change_the_power_limit(world, card):
    if world.agent and world.agent.knows_its_state and _may_be_changed(world, card):
        card.power = card.wanted_power = world.rng.randrange(300, 700) * 1000
        world.note("power limit by hand", f"GPU {card.index} to {card.power}")
        world.truth.of[card.index].power_read_at = math.inf
        world.node_changed()


def _may_be_changed(world, card):
    return not (
        card.is_hung or world.disk.inherited or (world.agent and world.agent.is_withheld(card))
    )


@event(3)
def drain(world, _):
    scheduler = world.scheduler

    def end():
        scheduler.is_drained = False
        scheduler.was_opened |= world.options.fence == "node" and scheduler.ours is None

    if not scheduler.is_drained:
        world.note("drain")
        scheduler.is_drained = True
        if world.options.fence == "node":  # its reason takes the place of ours
            scheduler.remove_our_fence()
        _end_later(world, "drain", end)


@event(6)
def remove_our_fence(world, _):
    # The agent cannot see a program's fence, and only sets it again each minute.
    if world.scheduler.ours and world.options.fence != "program":
        world.note("fence removed by hand")
        world.scheduler.remove_our_fence()


def set_pause(world, is_paused):
    world.scheduler.is_paused, world.scheduler.pause_changed_at = is_paused, world.now
    world.disk.files.pop("paused", None)
    if is_paused and world.options.has_pause_file:
        world.disk.files["paused"] = b"", 0.0


@event(3)
def pause(world, _):
    if not world.scheduler.is_paused:
        world.note("pause")
        set_pause(world, True)
        _end_later(world, "pause", set_pause, world, False)


@event(4)
def fleet_fills_up(world, _):
    if not world.scheduler.is_fleet_full:
        world.note("full fleet")
        world.scheduler.is_fleet_full = True
        _end_later(world, "full fleet", setattr, world.scheduler, "is_fleet_full", False)


@event(5)
def scheduler_fault(world, _):
    if not world.scheduler.fault:
        world.scheduler.set_fault(world.rng.choice(("fails", "times out", "loses writes")))
        world.note(f"scheduler {world.scheduler.fault}")
        _end_later(world, "scheduler's fault", world.scheduler.set_fault, None)


@event(3)
def owners_are_unknown(world, _):
    if not (scheduler := world.scheduler).is_blind:
        scheduler.blind_until = world.now + world.rng.uniform(0.1, 20)
        world.node_changed()
        world.loop.call_at(scheduler.blind_until, world.node_changed)
        world.note("owners unknown", f"until {scheduler.blind_until:.2f}")


@event(5)
def disk_fault(world, _):
    if not world.disk.fault:
        world.disk.set_fault(world.rng.choice(disk.FAULTS))
        world.note(f"disk {world.disk.fault}")
        _end_later(world, "disk's fault", world.disk.set_fault, None)


@event(4)
def clock_step(world, _):
    step = world.rng.choice((-1, 1)) * world.rng.uniform(1, world.rng.choice((120, 3600)))
    world.note("clock step", f"{step:+.0f} s")
    world.time.wall_offset += step
    world.time.stepped += abs(step)


@event(5)
def worker_will_die(world, _):
    if world.agent:
        world.agent.worker_deaths = world.rng.choice((1, 1, 1, 5))


@event(3)
def verify_will_not_pass(world, _):
    world.programs.verify_mood = world.rng.choice(("fails", "cannot run", "times out"))


@event(2)
def smi_will_fail(world, _):
    world.programs.smi_mood = world.rng.choice(("refuses", "times out"))


@event(5)
def crash(world, _):
    if agent := world.agent:
        stage = next(filter(None, map(agent.stage_of, world.cards)), None)
        world.note(f"crash in the stage {stage}" if stage else "crash outside a repair")
        world.kill_agent()


@event(2)
def restart(world, _):
    if _is_reachable(world) and not world.agent.is_stopping:
        world.note("restart")
        world.agent.stop()


@event(1)
def reboot(world, _):
    world.reboot()


@event(0.3)
def hours_without_an_agent(world, card):
    crash(world, card)
    world.note("hours pass")
    world.loop.now += world.rng.uniform(0.3, 1.2) * DAY


# The rest join events that are harmful only together, and would seldom meet by chance.


@event(4)
def job_and_a_request(world, card):
    reset_by_hand(world, card)
    world.later(0.1, 0.7, job, world, card)


@event(2)
def crash_and_new_work(world, _):
    card = world.cards[0]
    crash(world, card)
    change_the_layout(world, card)
    job(world, card, ignores_fence=world.rng.random() < 0.5)


@event(2)
def hang_and_a_clock_step(world, card):
    hang(world, card)
    world.later(5, 15, clock_step, world, card)


@event(2)
def request_while_writes_are_lost(world, card):
    if not world.scheduler.fault:
        world.note("scheduler loses writes")
        world.scheduler.set_fault("loses writes")
        world.later(1, 5, world.scheduler.set_fault, None)
    reset_by_hand(world, card)


@event(2)
def request_on_a_slow_disk(world, card):
    if not world.disk.fault:
        world.note("disk slow")
        world.disk.set_fault("slow")
        world.later(10, 15, world.disk.set_fault, None)
    reset_by_hand(world, card)
    world.later(3, 8, job_that_ignores_the_fence, world, card)


@event(3)
def clear_everything(world, _):
    for subject in (None, *world.cards):
        clear(world, subject)
