"""Has the node rebooted when a verdict calls for it, once a day at most."""

import logging
import math
from collections.abc import Callable, Sequence

from gpuwarden.base.errors import ActionError
from gpuwarden.model.fencing import Verdict
from gpuwarden.model.health import Action
from gpuwarden.repair import causes
from gpuwarden.repair.automatic import DAY, FAILURE_PAUSE, RETRY_PAUSE
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.fence_keeper import FenceKeeper
from gpuwarden.repair.fences import Rebooter
from gpuwarden.repair.journal import BusyError
from gpuwarden.repair.procedure import FENCE_DELAY
from gpuwarden.repair.target_state import TargetState, holders

log = logging.getLogger(__name__)

# How long a verdict must have stood, since a GPU that is lost may come back.
MIN_AGE = 10.0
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
        self._requested_at = self._due = -math.inf
        self._is_cancelled = False
        self._waiting: str | None = None

    async def look(self) -> None:
        context, now = self._context, self._context.clock.now()
        if not (verdicts := self._verdicts()):
            self._needed_since, self._is_cancelled = None, False
        elif self._needed_since is None:
            self._needed_since = now
        is_ripe = self._needed_since is not None and now - self._needed_since >= MIN_AGE
        is_pending = self._is_pending
        is_wanted = is_ripe and not self._is_cancelled and (is_pending or not self._is_spent)
        self._keeper.awaits_reboot = is_wanted
        if is_ripe and not is_wanted:
            self._wait_for(None if self._is_cancelled else "a day since the last automatic reboot")
        elif not is_wanted:
            self._wait_for(None)
        if now < self._due or not context.monitor.knows_verdicts:
            return
        try:
            if is_pending and (not verdicts or self._is_cancelled or await self._is_paused()):
                await self._withdraw()
            elif is_wanted and not is_pending:
                await self._request_when_free()
        except BusyError:
            self._due = context.clock.now() + RETRY_PAUSE
        except ActionError as error:
            log.warning("the automatic reboot has failed: %s", error)
            self._wait_for(f"its next try, since {error}")
            self._due = context.clock.now() + FAILURE_PAUSE

    def cancel(self) -> bool:
        """Leave the node alone until its verdicts end. Returns whether a reboot was wanted."""
        was_wanted = self._keeper.awaits_reboot
        self._is_cancelled |= was_wanted
        self._due = -math.inf
        return was_wanted

    def _verdicts(self) -> list[Verdict]:
        """List those that a reboot may cure, which none of a GPU that is to be replaced is."""
        verdicts = self._context.monitor.verdicts()
        hopeless = {each.gpu for each in verdicts if each.issue.action is Action.REPLACE}
        return [e for e in verdicts if e.issue.action is Action.REBOOT and e.gpu not in hopeless]

    @property
    def _is_pending(self) -> bool:
        journal = self._context.journal
        return journal.state.reboot_requested_in == journal.boot_id

    @property
    def _is_spent(self) -> bool:
        clock, last = self._context.clock, self._context.journal.state.rebooted_at
        is_recent = last is not None and abs(clock.wall() - last) < DAY
        return is_recent or clock.now() - self._requested_at < DAY

    async def _is_paused(self) -> bool:
        await self._keeper.compare_if_due()
        return bool(self._keeper.admission.is_paused)

    async def _request_when_free(self) -> None:
        context, journal = self._context, self._context.journal
        rebooter = next((each for each in self._rebooters if each.is_available()), None)
        self._due = context.clock.now() + RETRY_PAUSE
        if obstacle := await self._obstacle(rebooter) if rebooter else _NO_MEANS:
            self._wait_for(obstacle)
            return
        assert rebooter
        async with journal.held():
            if journal.state.repair or self._is_spent:
                return
            if obstacle := await self._obstacle(rebooter, has_lock=True):
                self._wait_for(obstacle)
                return
            # It must be on disk first, or a node that a reboot does not cure would never stop.
            earlier = journal.state.rebooted_at
            journal.state.rebooted_at = context.clock.wall()
            journal.state.reboot_requested_in = journal.boot_id
            try:
                await journal.save()
                verdicts = [] if self._is_cancelled else self._verdicts()
            except ActionError as error:
                self._wait_for(str(error))
                verdicts = []
            if not verdicts:
                journal.state.rebooted_at, journal.state.reboot_requested_in = earlier, None
                await journal.save_if_possible()
                return
            reason = causes.of_verdicts(verdicts)[0].text
            self._requested_at = context.clock.now()
            try:
                await rebooter.request(reason)
            except ActionError:  # it may have taken effect all the same, so it counts for the day
                await rebooter.withdraw()
                journal.state.reboot_requested_in = None
                await journal.save_if_possible()
                raise
        self._announce(f"the agent has asked for a reboot of the node, since {reason}")
        self._wait_for("the reboot that it has asked for")

    async def _obstacle(self, rebooter: Rebooter, *, has_lock: bool = False) -> str | None:
        context, keeper = self._context, self._keeper
        outcome = await keeper.compare()
        if outcome.held_back or outcome.errors:
            return (
                outcome.held_back.text if outcome.held_back else next(iter(outcome.errors.values()))
            )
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
        return next(iter(found), None)

    async def _withdraw(self) -> None:
        journal = self._context.journal
        async with journal.held():
            for rebooter in (each for each in self._rebooters if each.is_available()):
                await rebooter.withdraw()
            journal.state.reboot_requested_in = None
            await journal.save_if_possible()
        log.info("the agent no longer asks for a reboot")

    def _wait_for(self, obstacle: str | None) -> None:
        if obstacle != self._waiting:
            self._waiting = obstacle
            if obstacle:
                log.info("automatic reboot: waiting: %s", obstacle)
            self._context.monitor.show_reboot_waiting(obstacle)
