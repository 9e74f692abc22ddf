"""What the agent must know, what it may still believe, and what it has been asked to do.

It follows only what goes in and out of the agent, and shares no logic with the product.
"""

import math
from dataclasses import dataclass, field

from gpuwarden.model.devices import Status
from stateful.gpus import Card

RESET, REBOOT, REPLACE = "reset", "reboot", "replace"
ACTIONS = {
    **dict.fromkeys(("xid_48", "xid_95", "hung", "unverified"), RESET),
    **dict.fromkeys(("xid_79", "nvswitch_error", "library_mismatch"), REBOOT),
    **dict.fromkeys(("xid_64", "verify_failed"), REPLACE),
}
# These end by themselves, and a reading shows whether they have.
CONDITIONS = ("hung", "library_mismatch")
# The time that the agent gets to store what it knows, and to notice that its disk works again.
SAVE_TIME, DISK_RETRY = 1.0, 11.0
RAREST_LOOK = 301.0


@dataclass(eq=False)
class Fault:
    reason: str
    # None for the node's.
    card: Card | None
    span: tuple[int, int] | None
    began_at: float
    # When the agent was told. None again if it may have forgotten.
    told_at: float | None = None
    # Whether it is really over, and when the agent was shown that. Only then must the verdict go.
    is_over: bool = False
    ended_at: float | None = None
    # Since when it should be fenced and is not, and whether a quarantine of ours names it.
    open_since: float | None = None
    is_quarantined: bool = False
    is_reset_cancelled: bool = False
    # When the operator's device plugin has lost it by a restart.
    forgotten_at: float | None = None

    @property
    def action(self):
        return ACTIONS[self.reason]

    def __str__(self):
        subject = f"GPU {self.card.index} {self.span or ''}" if self.card else "the node"
        return f"{self.reason} of {subject} at {self.began_at:.2f}"


@dataclass(eq=False)
class Request:
    evicts: bool
    is_cancelled: bool = False


@dataclass
class History:
    """What has happened to one GPU."""

    requests: list[Request] = field(default_factory=list)
    # When an automatic nvidia-smi began, with the sum of the wall clock's steps by then.
    automatic_resets: list[tuple[float, float]] = field(default_factory=list)
    # The automatic repairs that have touched it, or may have by what a crash left on the disk.
    attempts: int = 0
    # Of its last repair.
    reset_at: float = -math.inf
    reset_heard_at: float = -math.inf
    repair_began_at: float = -math.inf
    # When its stage 4 was written to the journal.
    release_at: float = -math.inf
    had_fabric: bool = False
    worker_deaths: int = 0
    troubled_at: float = -math.inf
    # Since when the agent knows of a reset after which --verify-command has not passed.
    unverified_since: float | None = None
    last_in_repair: float = -math.inf
    # When the agent first read the present power limit.
    power_read_at: float = -math.inf
    # Whether a crash or a hang may have left the agent with only an older one.
    may_have_old_power: bool = False
    is_touched: bool = False
    was_cancelled: bool = False


class Truth:
    def __init__(self, world):
        self._world = world
        self.faults = []
        self.of = [History() for _ in world.cards]
        # What the agent knew before this moment must be on its disk.
        self.saved_until = -math.inf
        # The GPU of each `health clear` that is under way, or None for the node.
        self._clearing = []

    def standing(self, grace=0.0):
        """The faults for which the agent must have a verdict, and has had `grace` to act."""
        latest = self._world.now - grace
        faults = self.faults
        return [
            e for e in faults if not e.is_over and e.told_at is not None and e.told_at <= latest
        ]

    def believed(self, card, grace=0.0):
        """The faults of a GPU, or else of the node, for which the agent may have a verdict."""
        earliest = self._world.now - grace
        own = (each for each in self.faults if each.card is card)
        return [each for each in own if each.ended_at is None or each.ended_at > earliest]

    def add(self, reason, card, span=None):
        self._world.note(f"fault: {reason}" + (" of a slice" if span else ""), card and card.index)
        self.faults.append(fault := Fault(reason, card, span, self._world.now))
        if card:
            self.of[card.index].troubled_at = self._world.now
        return fault

    def tell(self, fault):
        if fault.told_at is None:
            fault.told_at = self._world.now

    def end(self, faults):
        for fault in faults:
            fault.is_over = True
            if fault.ended_at is None:
                fault.ended_at = self._world.now

    def pass_time(self):
        world, now = self._world, self._world.now
        if now > max(world.agent_started_at + SAVE_TIME, world.disk.faulty_until + DISK_RETRY):
            self.saved_until = now - SAVE_TIME
        # Until its end is stored, a crash can bring a verdict back.
        gone = min(self.saved_until, now - 30)
        self.faults = [e for e in self.faults if e.ended_at is None or e.ended_at > gone]
        if world.agent and not (self.faults or any(map(world.agent.stage_of, world.cards))):
            world.scheduler.was_opened = False
        for card, history in zip(world.cards, self.of, strict=True):
            if world.agent and world.agent.stage_of(card):
                history.last_in_repair = now
            else:
                history.repair_began_at = now

    def is_read(self, node):
        for state, history in zip(node.gpus, self.of, strict=True):
            if state.status is Status.UP:
                history.power_read_at = min(history.power_read_at, self._world.now)
            else:
                history.may_have_old_power |= history.power_read_at == math.inf
        for fault in (each for each in self.faults if each.reason in CONDITIONS):
            if fault.card:
                status = node.gpus[fault.card.index].status
                is_there, is_gone = status is Status.HUNG, status is Status.UP
            else:
                is_there, is_gone = node.has_library_mismatch, not node.has_library_mismatch
            if is_gone:
                self.end([fault])
            elif is_there:
                self.tell(fault)

    def condition_passes(self, reason, card):
        for fault in self.faults:
            fault.is_over |= (fault.reason, fault.card) == (reason, card)
        if card:
            self.of[card.index].troubled_at = self._world.now

    def clear_begins(self, card):
        self._clearing.append(card)
        return self._world.now

    def is_clearing(self, card):
        return card in self._clearing

    def clear_ends(self, card, began_at, *, has_worked):
        """A fault that came while the command ran may or may not have been cleared."""
        self._clearing.remove(card)
        if card and has_worked:
            self.of[card.index].unverified_since = None
        for fault in (each for each in self.faults if each.card is card):
            if fault.reason in CONDITIONS:  # it stays, or comes back with the next reading
                fault.told_at, fault.is_quarantined, fault.forgotten_at = None, False, None
            elif has_worked and fault.began_at < began_at:
                self.end([fault])
            elif has_worked:
                fault.is_over = True

    def journal_is_written(self, repair):
        if repair.get("step") == "release" and not repair.get("stopped_hooks"):
            self.of[repair["gpus"][0]["index"]].release_at = self._world.now

    def driver_is_released(self):
        for card in self._world.cards:
            self.is_touched(card)

    def is_touched(self, card):
        history = self.of[card.index]
        if self._world.agent.stage_of(card) == "release" and not history.is_touched:
            history.attempts, history.is_touched = history.attempts + 1, True

    def was_reset(self, card):
        history = self.of[card.index]
        history.reset_at, history.worker_deaths = self._world.now, 0
        for fault in self.faults:
            fault.is_over |= fault.card is card and fault.action == RESET

    def reset_is_heard(self, card):
        """Until nvidia-smi has exited, nobody can tell whether an XID came before the reset."""
        self.of[card.index].reset_heard_at = self._world.now
        for fault in self.faults:
            fault.is_over |= fault.card is card and fault.reason in ("xid_48", "xid_95")
        if self._world.options.verifies:
            self.of[card.index].unverified_since = self._world.now

    def reset_has_succeeded(self, card):
        """A later XID stays, even if a `health clear` that ran meanwhile may have ended it."""
        heard_at = self.of[card.index].reset_heard_at
        own = (each for each in self.faults if each.card is card and each.action == RESET)
        self.end([each for each in own if each.is_over and each.began_at <= heard_at])

    def verified(self, card, mood):
        if mood == "passes":
            self.of[card.index].unverified_since = None
            for fault in self.faults:
                fault.is_over |= fault.card is card and fault.reason in (
                    "verify_failed",
                    "unverified",
                )
        else:
            self.tell(self.add("verify_failed" if mood == "fails" else "unverified", card))

    def is_cancelled(self, card, grace):
        history = self.of[card.index]
        history.was_cancelled = True
        # Of several requests, one that had not got the lock yet may still run.
        if len(history.requests) == 1 and self._world.agent.stage_of(card):
            history.requests[0].is_cancelled = True
        for fault in () if history.requests else self.standing(grace):
            fault.is_reset_cancelled |= fault.card is card

    def fence_is_disturbed(self):
        for fault in self.faults:
            fault.is_quarantined, fault.open_since = False, None

    def agent_ends(self):
        """What the agent has not had time to store, it may forget. The kernel log tells again."""
        self.pass_time()
        scheduler, now = self._world.scheduler, self._world.now
        # A record of a lift that has failed is written again only with the next look for fences.
        is_late = self._world.disk.faulty_until > max(scheduler.program_ran_at, now - RAREST_LOOK)
        is_late &= scheduler.ours is None and self._world.options.fence == "program"
        if scheduler.program_ran_at > self.saved_until or is_late:
            scheduler.is_program_in_doubt = True
            self.fence_is_disturbed()
        for fault in self.faults:
            fault.open_since, fault.is_reset_cancelled = None, False
            if fault.told_at is not None and fault.told_at > self.saved_until:
                fault.told_at, fault.is_quarantined = None, False
            if fault.told_at is None or (fault.forgotten_at or 0) > self.saved_until:
                fault.forgotten_at = None
            if fault.ended_at is not None and fault.ended_at > self.saved_until:
                fault.ended_at = None
        for card in list(self._clearing):  # it may or may not have got to the disk
            self.clear_ends(card, -math.inf, has_worked=True)
        for history in self.of:
            is_unsaved = history.last_in_repair > self.saved_until
            history.attempts += is_unsaved
            history.may_have_old_power |= history.power_read_at > self.saved_until
            if (history.unverified_since or 0) > self.saved_until:
                history.unverified_since = None
            history.requests, history.is_touched, history.was_cancelled = [], False, False

    def reboot(self):
        """Only a verdict that calls for a new GPU outlives a reboot, and the slices do not."""
        self.end([each for each in self.faults if each.action != REPLACE])
        self.faults = [each for each in self.faults if each.action == REPLACE]
        for fault in self.faults:
            fault.span, fault.is_quarantined = None, fault.is_quarantined and not fault.span
        for history in self.of:
            history.unverified_since = None
