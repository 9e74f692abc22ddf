"""What must hold: at each action of the agent that cannot be undone, and after each step."""

import json
import math

from gpuwarden.model.fencing import QUARANTINE, is_automatic
from gpuwarden.model.repairs import Result
from stateful.gpus import overlap, span_of
from stateful.scheduler import LATEST_WRITE
from stateful.truth import DISK_RETRY, REBOOT, REPLACE, RESET

DAY, HANG_AGE = 86_400.0, 60.0
# To set a fence or to lift one, while the agent runs and the scheduler answers.
FENCE_TIME = 10.0
# The agent looks ever more rarely for a write that has landed late.
LATE_FENCE_TIME = 2 * LATEST_WRITE + FENCE_TIME
# No look can be at the very moment of an action. This much may lie between the two.
LAST_LOOK = 2.0
# The same for the pause, since the look at the owners comes after it.
LAST_LOOK_AT_PAUSE = 10.0


class Rules:
    def __init__(self, world):
        self._world, self._truth, self._scheduler = world, world.truth, world.scheduler
        self.late_write_at = -math.inf
        # By a GPU's index or None, since when our fence has named it without a cause.
        self._stray_since = {}
        self._last_reboot, self._reboot_wanted_at = None, -math.inf

    def reset_begins(self, card):
        world, history = self._world, self._truth.of[card.index]
        self._spare_jobs(card, None, "was reset")
        if world.operator.is_running:
            world.fail(f"GPU {card.index} was reset while the operator's clients ran")
        # One that an earlier reset has only just left outside may, for all it shows, have none.
        history.had_fabric = (
            not card.is_partitioned and card.fabric_at < history.repair_began_at - 2
        )
        standing = [each for each in self._truth.standing(LAST_LOOK) if each.card is card]
        if any(each.action == REBOOT for each in standing) and not self._truth.is_clearing(card):
            world.fail(f"GPU {card.index} was reset, although it needs a reboot")
        if any(not each.is_cancelled for each in history.requests):
            world.note("nvidia-smi on request")
            return
        world.note("nvidia-smi for a verdict")
        self._check_automatic(card, "was reset", grace=0.0)
        history.automatic_resets.append((world.now, world.time.stepped))
        recent = [each for each in history.automatic_resets if self._is_within_a_day(*each)]
        if len(recent) > world.options.daily_limit:
            world.fail(f"GPU {card.index} was reset more often than the daily limit allows")

    def slice_is_destroyed(self, card, span):
        self._spare_jobs(card, span, f"lost its slice {span}")
        self._truth.is_touched(card)

    def plugin_restarts(self):
        for fault in self._truth.standing(LAST_LOOK):
            if (
                fault.card
                and fault.forgotten_at is None
                and not self._truth.is_clearing(fault.card)
            ):
                fault.forgotten_at = self._world.now

    def job_is_evicted(self, job):
        if not any(each.evicts for each in self._truth.of[job.card.index].requests):
            if not self._world.options.evict:
                self._world.fail("a job was evicted without --evict")
            self._check_automatic(job.card, "had a job evicted", grace=LAST_LOOK)

    def power_is_set(self, card, power):
        if power != card.wanted_power and not self._truth.of[card.index].may_have_old_power:
            self._world.fail(f"GPU {card.index} was given an old power limit")

    def reboot_is_asked(self, *, waits_for_jobs):
        world = self._world
        world.note("reboot asked for")
        if not self._may_need_reboot(grace=0.1):
            world.fail("a reboot was asked for without a verdict")
        if self._last_reboot and self._is_within_a_day(*self._last_reboot):
            world.fail("two reboots were asked for within a day")
        self._last_reboot = world.now, world.time.stepped
        self._check_admitted("a reboot was asked for")
        for card in () if waits_for_jobs else world.cards:
            self._spare_jobs(card, None, "was rebooted")

    def result_is_reported(self, gpus, result, message):
        world = self._world
        world.note(f"result: {result}")
        for card in (world.cards[gpu.index] for gpu in gpus):
            history = self._truth.of[card.index]
            history.is_touched = False
            if result is Result.SUCCESS:
                self._truth.reset_has_succeeded(card)
                if history.unverified_since is not None:
                    world.fail(f"the reset of GPU {card.index} succeeded without a passed test")
                if history.had_fabric and world.now < card.fabric_at:
                    world.fail(
                        f"the reset of GPU {card.index} succeeded before its fabric was back"
                    )
            if "could not be restored" in message:
                world.note("GPU stranded")
                has_cause = history.troubled_at >= history.reset_at or history.worker_deaths > 1
                if not (has_cause or "interrupted" in message or result is not Result.FAILED):
                    world.fail(f"GPU {card.index} was stranded without a cause: {message}")

    def fence_is_written(self, old, new):
        world = self._world
        for fault in self._truth.standing():
            is_clearing = self._truth.is_clearing(fault.card)
            if fault.is_quarantined and not is_clearing and not self._names(new, fault):
                world.fail(f"the fence was lifted from {fault}")
        for card in world.cards:
            history = self._truth.of[card.index]
            is_lifted = old and old.names(card, None) and not (new and new.names(card, None))
            if (
                is_lifted
                and history.unverified_since is not None
                and not self._truth.is_clearing(card)
            ):
                world.fail(f"the fence was lifted from GPU {card.index} before it passed its test")
        if new and not old and new.reason.startswith(QUARANTINE):
            world.counts["quarantine"] += 1
            # A repair that has changed its GPU needs the fence, whatever holds back the rest.
            is_repairing = any(map(world.agent.is_withheld, world.cards))
            # One that is removed just after the agent has found it is set once more.
            was_there = world.now < self._scheduler.removed_at + LAST_LOOK
            # What a restart makes the operator's plugin forget is fenced in any case.
            is_exempt = self._scheduler.is_program_in_doubt or world.operator.was_ever_paused
            if not (is_repairing or was_there or is_exempt):
                self._check_admitted("a quarantine began")

    def place_is_released(self):
        ours, is_late = self._scheduler.ours, self._world.now < self.late_write_at + LATE_FENCE_TIME
        if ours and is_automatic(ours.reason) and not is_late:
            self._world.fail("the node no longer counts towards the limit, but is still fenced")

    def after_step(self):
        world, agent = self._world, self._world.agent
        self._truth.pass_time()
        if agent is None or agent.is_stopping:
            return
        # A disk that does not answer hides the stored state, and whether the pause file exists.
        is_able = world.now > max(self._scheduler.unwell_until, world.disk.silent_until)
        if agent.knows_its_state:
            self._check_verdicts()
        elif agent.is_waiting_for_a_program:
            is_able = False
        elif (
            world.now
            > max(agent.started_at, world.disk.silent_until, agent.waited_until) + DISK_RETRY
        ):
            world.fail("the agent has not read its state")
        is_able &= agent.knows_its_state
        self._check_fenced(is_able)
        self._check_causes(is_able)
        self._check_pending_reboot(is_able)
        for card in world.cards:
            attempts = self._truth.of[card.index].attempts
            if (
                card.gpu.uuid in agent.cycle.repairs.given_up
                and attempts < world.options.daily_limit
            ):
                world.fail(f"the agent has given up on GPU {card.index} after {attempts} attempts")

    def _check_verdicts(self):
        health = self._world.agent.health
        for fault in self._truth.standing(LAST_LOOK):
            card = fault.card
            issues = health.tracker.health_of(card.gpu.uuid) if card else health.node.stored
            is_clearing = self._truth.is_clearing(card)
            if not (is_clearing or any(each.reason == fault.reason for each in issues.issues)):
                self._world.fail(f"the verdict for {fault} was lost")

    def _check_fenced(self, is_able):
        world, scheduler = self._world, self._scheduler
        is_held_back = scheduler.is_paused or (scheduler.is_fleet_full and not scheduler.has_place)
        is_plugin = world.options.fence == "plugin"
        for fault in self._truth.standing():
            if is_plugin and fault.card is None:  # the plugin itself is not part of this test
                continue
            is_forgotten = fault.forgotten_at is not None
            if not (world.options.quarantine or is_forgotten):
                continue
            is_fenced = all(scheduler.is_closed(*each) for each in self._devices(fault))
            if is_fenced or not is_able or (is_held_back and not (is_plugin or is_forgotten)):
                fault.open_since = None
                world.counts["steps held back"] += bool(is_held_back and not is_fenced)
            elif fault.open_since is None:
                fault.open_since = world.now
            elif world.now > fault.open_since + FENCE_TIME:
                world.fail(f"{fault} has been without a fence for {FENCE_TIME:g} s")
            ours = scheduler.ours
            if ours and fault.reason in ours.reason and self._names(ours, fault):
                fault.is_quarantined |= (
                    is_able
                    and not is_held_back
                    and world.now > fault.told_at + FENCE_TIME
                    and world.now > self.late_write_at + FENCE_TIME
                )

    def _check_causes(self, is_able):
        world, ours = self._world, self._scheduler.ours
        named = {index for index, _ in ours.devices} if ours and is_able else set()
        named |= {None} if ours and is_able and ours.is_whole_node else set()
        stray = [each for each in named if not self._has_cause(each)]
        self._stray_since = {each: self._stray_since.get(each, world.now) for each in stray}
        for index, since in self._stray_since.items():
            if world.now > max(since + FENCE_TIME, self.late_write_at + LATE_FENCE_TIME):
                world.fail(
                    f"the fence of {'the node' if index is None else f'GPU {index}'} has no cause"
                )

    def _check_pending_reboot(self, is_able):
        world, scheduler = self._world, self._scheduler
        if not (is_able and scheduler.is_reboot_pending) or (
            self._may_need_reboot() and not scheduler.is_paused
        ):
            self._reboot_wanted_at = world.now
        elif world.now > max(self._reboot_wanted_at, world.agent_started_at) + 2 * FENCE_TIME:
            world.fail("a reboot is still pending without a verdict, or during the pause")

    def _may_need_reboot(self, grace=0.0):
        subjects = None, *self._world.cards
        believed = (each for card in subjects for each in self._truth.believed(card, grace))
        return self._world.options.auto_reboot and any(each.action == REBOOT for each in believed)

    def _has_cause(self, index):
        world, truth = self._world, self._truth
        if index is None:
            return world.options.quarantine and (self._may_need_reboot() or truth.believed(None))
        card = world.cards[index]
        fences_faults = world.options.quarantine or world.operator.was_ever_paused
        return world.agent.is_withheld(card) or (fences_faults and truth.believed(card))

    def _check_automatic(self, card, what, grace):
        world, title = self._world, f"GPU {card.index} {what}"
        believed = [each for each in self._truth.believed(card, grace) if each.action == RESET]
        if not (world.options.auto_reset and believed):
            world.fail(f"{title} without a verdict or a request")
        elif all(each.is_reset_cancelled for each in believed):
            world.fail(f"{title}, although the operator had cancelled that")
        elif all(e.reason == "hung" and world.now < e.began_at + HANG_AGE for e in believed):
            world.fail(f"{title} after a hang of less than {HANG_AGE:g} s")
        for fault in self._truth.standing(LAST_LOOK):
            is_graver = fault.card in (card, None) and fault.action in (REBOOT, REPLACE)
            if is_graver and not self._truth.is_clearing(fault.card):
                world.fail(f"{title} despite {fault}")
        self._check_admitted(title)

    def _check_admitted(self, what):
        world, scheduler = self._world, self._scheduler
        if scheduler.is_paused and world.now > scheduler.pause_changed_at + LAST_LOOK_AT_PAUSE:
            world.fail(f"{what} during the pause")
        if not scheduler.has_place:
            world.fail(f"{what} without a place within the limit")

    def _spare_jobs(self, card, span, what):
        """Only a job that has slipped through the fence, and that nothing showed, is excused."""
        world, scheduler = self._world, self._scheduler
        # The agent must look after each wait for the disk, and shortly before it acts.
        last_look = max(world.disk.journal_written_at, world.now - LAST_LOOK)
        for job in (e for e in scheduler.jobs if e.card is card and overlap(e.span, span)):
            # With the driver closed, only a known owner or a process can stop a reset.
            is_blind = (
                scheduler.blind_until > last_look
                and job.arrived_at > self._truth.of[card.index].release_at
            )
            is_unknown = is_blind or (card.is_hung and not world.agent.lists(job))
            is_hidden = is_unknown and not job.has_process and world.agent.reader.is_held
            if job.has_slipped and (is_hidden or job.arrived_at > last_look):
                world.note("excused: job after the last look")
            else:
                world.fail(f"GPU {card.index} {what} under the job of {job.placed_at:.2f}")

    def agent_ends(self):
        """A later agent would replay a repair that the journal still holds."""
        self._stray_since.clear()
        content, _ = self._world.disk.files.get("repair.json", (b"{}", 0))
        is_stored = all(each.last_in_repair < self._truth.saved_until for each in self._truth.of)
        stage = (json.loads(content).get("repair") or {}).get("step")
        if is_stored and self._world.agent.knows_its_state and stage not in (None, "fence"):
            self._world.fail("the journal still holds a repair that has ended")

    def _is_within_a_day(self, moment, stepped):
        """Across restarts only the wall clock can tell, so its steps may shorten the day."""
        return self._world.now - moment < DAY - (self._world.time.stepped - stepped)

    def _devices(self, fault):
        for card in [fault.card] if fault.card else self._world.cards:
            spans = map(span_of, card.usable_slices) if card.is_partitioned else [None]
            yield from ((card, span) for span in spans if overlap(span, fault.span))

    def _names(self, fence, fault):
        if fence is None or fault.card is None:
            return fence is not None and fence.is_whole_node
        return all(fence.names(*each) for each in self._devices(fault))
