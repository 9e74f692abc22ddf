"""Decides whether the agent may fence or repair by itself: the pause, and the fleet's limit."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from gpuwarden.base.errors import ActionError
from gpuwarden.model.fencing import HeldBack, Hindrance, Scope
from gpuwarden.repair.fences import Limiter, NoRightsError, PauseSwitch
from gpuwarden.repair.settings import RepairSettings

log = logging.getLogger(__name__)


@dataclass
class Admission:
    """Asks the pause switches and the limiters. Its coroutines raise nothing."""

    settings: RepairSettings
    limiters: Sequence[Limiter] = ()
    switches: Sequence[PauseSwitch] = ()
    # As last seen. None is unknown.
    is_paused: bool | None = None
    _has_warned: bool = False

    async def pause(self) -> HeldBack | None:
        """Look at the switches. Return None only if automation may go on."""
        unknown = None
        for switch in self.switches:
            try:
                if text := await switch():
                    self.is_paused = True
                    return HeldBack(Hindrance.PAUSED, f"automation is paused: {text}")
            except ActionError as error:
                unknown = unknown or self._doubt("whether automation is paused", error)
        self.is_paused = None if unknown else False
        return unknown

    async def ask(self, scope: Scope) -> HeldBack | None:
        """Take or keep a place within the limit, or return what holds automation back."""
        if held_back := await self.pause():
            return held_back
        for limiter in self.limiters:
            try:
                if holders := await limiter.hold(self.settings.quarantine_limit, scope):
                    text = f"the fleet is at its limit ({holders}); repair those nodes, or raise "
                    return HeldBack(Hindrance.LIMIT, f"{text}--quarantine-limit")
            except ActionError as error:
                if held_back := self._doubt("how many nodes are fenced", error):
                    return held_back
        return None

    async def release(self) -> str:
        """Give the place back. Returns why that failed, or an empty text."""
        problem = ""
        for limiter in self.limiters:
            try:
                await limiter.release()
            except NoRightsError:
                continue
            except ActionError as error:
                problem = f"the node still counts towards --quarantine-limit: {error}"
        return problem

    def _doubt(self, question: str, error: ActionError) -> HeldBack | None:
        text = f"the agent cannot tell {question}: {error}"
        # --auto-reset is older than the limit and the pause, and must go on working.
        if self.settings.quarantine or not isinstance(error, NoRightsError):
            return HeldBack(Hindrance.NO_COUNT, text)
        if not self._has_warned:
            self._has_warned = True
            log.warning("automatic resets heed no limit or pause for the fleet, since %s", text)
        return None
