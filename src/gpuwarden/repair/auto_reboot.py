"""Has the node rebooted when a verdict calls for it, once a day at most."""

import logging
import math
from collections.abc import Callable, Sequence

from gpuwarden.base.durations import DAY
from gpuwarden.base.errors import ActionError
from gpuwarden.model.fencing import Verdict
from gpuwarden.model.health import Action
from gpuwarden.repair import causes
from gpuwarden.repair.automatic import FAILURE_PAUSE, RETRY_PAUSE
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.fence_keeper import FenceKeeper
from gpuwarden.repair.fences import Rebooter, RebootRefusedError
from gpuwarden.repair.journal import BusyError
from gpuwarden.repair.procedure import FENCE_DELAY
from gpuwarden.repair.target_state import TargetState, holders

log = logging.getLogger(__name__)

# How long a verdict must have stood, since a GPU that is lost may come back.
MIN_AGE = 10.0
# For how long a request that has timed out may still take effect.
_LATEST_EFFECT = 60.0
_NO_MEANS = "the agent has no means to reboot the node; give --reboot-command"


class AutoReboot:
    """Decides on --auto-reboot. `announce` is told of each request."""

    def __init__(
        self,
        context: RepairContext,
        keeper: FenceKeeper,
        rebooters: Sequence[Rebooter],
        announce: Callable[[str], None],
    ) -> None:
        self._context, self._keeper = context, keeper
        self._rebooters, self._announce = rebooters, announce
        # On the monotonic clock.
        self._needed_since: float | None = None
        self._requested_at = self._due = self._next_withdrawal = -math.inf
        self._is_cancelled = self._has_failed = False
        self._waiting: str | None = None

    def review(self) -> bool:
        """Tell whether a reboot is wanted, and have the whole node fenced if so."""
        monitor, keeper, now = self._context.monitor, self._keeper, self._context.clock.now()
        if not self._verdicts():
            self._needed_since, self._is_cancelled = None, False
        elif self._needed_since is None:
            self._needed_since = now
        is_due = self._needed_since is not None and now - self._needed_since >= MIN_AGE
        is_due &= not self._is_cancelled
        is_awaited = self._may_be_pending and not self._has_failed
        keeper.needs.awaits_reboot = is_wanted = is_due and (is_awaited or not self._is_spent)
        if monitor.withdraws_devices:
            is_admitted = keeper.comparison.scope.is_whole_node and not keeper.comparison.held_back
            monitor.withhold_all(is_on=is_wanted and (is_admitted or is_awaited))
        if not is_wanted and now >= self._due:
            self._wait_for("a day since the last automatic reboot" if is_due else None)
        return is_wanted

    async def look(self) -> None:
        """Ask for the reboot, or take that back."""
        context, is_wanted = self._context, self.review()
        if not context.monitor.knows_verdicts:
            return
        try:
            if self._may_be_pending and not await self._is_still_wanted():
                await self._withdraw()
            elif is_wanted and not self._is_spent and context.clock.now() >= self._due:
                await self._request_when_free()
        except BusyError:
            self._due = context.clock.now() + RETRY_PAUSE
        except ActionError as error:
            log.warning("the automatic reboot has failed: %s", error)
            self._wait_for(f"its next try, since {error}")
            self._due = context.clock.now() + FAILURE_PAUSE

    def cancel(self) -> bool:
        """Leave the node alone until its verdicts end. Returns whether a reboot was wanted."""
        was_wanted = self._keeper.needs.awaits_reboot
        self._is_cancelled |= was_wanted
        self._due = -math.inf
        return was_wanted

    def _verdicts(self) -> list[Verdict]:
        """List the verdicts that call for a reboot, except those of a GPU to be replaced."""
        verdicts = self._context.monitor.verdicts()
        to_replace = {each.gpu for each in verdicts if each.issue.action is Action.REPLACE}
        return [e for e in verdicts if e.issue.action is Action.REBOOT and e.gpu not in to_replace]

    @property
    def _may_be_pending(self) -> bool:
        journal = self._context.journal
        return journal.state.reboot_requested_in == journal.boot_id

    @property
    def _is_spent(self) -> bool:
        """Whether the day's one reboot has been asked for."""
        clock, last = self._context.clock, self._context.journal.state.rebooted_at
        is_recent = last is not None and abs(clock.wall() - last) < DAY
        return is_recent or clock.now() - self._requested_at < DAY

    async def _is_still_wanted(self) -> bool:
        await self._keeper.compare_if_due()
        is_stopped = self._is_cancelled or self._keeper.admission.is_paused
        return bool(self._verdicts()) and not is_stopped

    async def _request_when_free(self) -> None:
        context, journal = self._context, self._context.journal
        self._due = context.clock.now() + RETRY_PAUSE
        rebooter = next((each for each in self._rebooters if each.is_available()), None)
        if rebooter is None:
            self._wait_for(_NO_MEANS)
            return
        if obstacle := await self._obstacle(rebooter):
            self._wait_for(obstacle)
            return
        async with journal.held():
            state = journal.state
            earlier = state.rebooted_at, state.reboot_requested_in, self._requested_at
            if state.repair or self._is_spent or not await self._prepare(rebooter):
                return
            reason = causes.of_verdicts(self._verdicts())[0].text
            # One that fails may take effect all the same. So it counts, and is later withdrawn.
            self._requested_at, self._has_failed = context.clock.now(), False
            try:
                await rebooter.request(reason)
            except RebootRefusedError:
                state.rebooted_at, state.reboot_requested_in, self._requested_at = earlier
                await journal.save_if_possible()
                raise
            except ActionError:
                self._has_failed = True
                raise
        self._announce(f"the agent has asked for a reboot of the node, since {reason}")
        self._wait_for("the reboot that it has asked for")

    async def _prepare(self, rebooter: Rebooter) -> bool:
        """Journal the request, and decide again. Returns whether to go ahead."""
        journal, state = self._context.journal, self._context.journal.state
        if obstacle := await self._obstacle(rebooter, has_lock=True):
            self._wait_for(obstacle)
            return False
        # It must be on disk first, or a node that a reboot does not cure would never stop.
        earlier, is_clear = (state.rebooted_at, state.reboot_requested_in), False
        state.rebooted_at, state.reboot_requested_in = self._context.clock.wall(), journal.boot_id
        try:
            await journal.save()
            self._wait_for(obstacle := await self._obstacle(rebooter, has_lock=True))
            is_clear = not obstacle and self.review()
        except ActionError as error:
            self._wait_for(str(error))
        if not is_clear:
            state.rebooted_at, state.reboot_requested_in = earlier
            await journal.save_if_possible()
        return is_clear

    async def _obstacle(self, rebooter: Rebooter, *, has_lock: bool = False) -> str | None:
        """Say what keeps the reboot from being asked for now, if anything."""
        context, keeper = self._context, self._keeper
        comparison = await keeper.compare()
        if comparison.held_back:
            return comparison.held_back.text
        if comparison.errors:
            return next(iter(comparison.errors.values()))
        if not (self.review() and comparison.scope.is_whole_node):  # its verdict may be a new one
            return "the fence of the whole node"
        if not rebooter.needs_free_gpus:
            return None
        await context.clock.sleep(
            max(0.0, keeper.last_new_fence + FENCE_DELAY - context.clock.now())
        )
        await context.monitor.refresh_owners()
        if not context.monitor.watches_all:
            return "--devices leaves out devices, whose owners are therefore unknown"
        targets = TargetState(context, context.monitor.gpus())
        devices = targets.devices()
        found = holders(devices) or list(await context.monitor.doubts(devices))
        if not found and has_lock:  # which the driver's worker needs
            try:
                _, found = await targets.users(await targets.processes())
            finally:
                await context.driver.close()
            await context.monitor.refresh_owners()  # a GPU that hangs makes that take a while
            found += holders(targets.devices())
        return next(iter(found), None)

    async def _withdraw(self) -> None:
        """Take the request back. That must not wait for a repair's lock, or for the disk."""
        journal, now = self._context.journal, self._context.clock.now()
        if now < self._next_withdrawal:
            return
        self._next_withdrawal = now + RETRY_PAUSE
        for rebooter in (each for each in self._rebooters if each.is_available()):
            await rebooter.withdraw()
        if self._has_failed and now < self._requested_at + _LATEST_EFFECT:
            return
        async with journal.held():
            journal.state.reboot_requested_in = None
            await journal.save_if_possible()
        log.info("the agent no longer asks for a reboot")

    def _wait_for(self, obstacle: str | None) -> None:
        if obstacle != self._waiting:
            self._waiting = obstacle
            if obstacle:
                log.info("automatic reboot: waiting: %s", obstacle)
            self._context.monitor.show_reboot_waiting(obstacle)
