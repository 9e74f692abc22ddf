"""How far one scrape may lag behind the truth, given the troubles that the node is in."""

import math
from collections import Counter

from soak import promises
from soak.fair_time import FairTime
from soak.page import BrokenPromiseError
from soak.truth import Gpu, Spell, Trouble, Truth

WORKER = (Trouble.HANDOVER, Trouble.FREEZE, Trouble.NO_WORKER)
KUBELET = (Trouble.SLOW_KUBELET, Trouble.KUBELET_RESTART)
# How much longer each lets old values stand. With a slow kubelet, the page before waits too.
_HOLDS = {
    Trouble.HANG: promises.READ_DEADLINE,
    Trouble.HANDOVER: promises.HANDOVER,
    Trouble.FREEZE: promises.WORKER_SILENCE,
    Trouble.SLOW_KUBELET: promises.KUBELET_WAIT,
}
_LONG_OVER = 120.0


class Tally(Counter[str]):
    def expect(self, check: str, holds: object, *evidence: object) -> None:
        """`check` says what must hold. Raises BrokenPromiseError."""
        self[check] += 1
        if not holds:
            raise BrokenPromiseError(f"not so: {check}", *evidence)


class Allowance:
    def __init__(self, truth: Truth, time: FairTime, sent: float, received: float) -> None:
        self.sent, self.received = sent, received
        self._time = time
        self._spells = [each for each in truth.spells if each.ended > sent - _LONG_OVER]
        self._moments: dict[float, float] = {}

    def ago(self, delay: float) -> float:
        if delay not in self._moments:
            self._moments[delay] = self._time.before(self.sent, delay)
        return self._moments[delay]

    def spells(self, delay: float, *troubles: Trouble, gpu: Gpu | None = None) -> list[Spell]:
        """Those that reach, with their aftermath, into the last `delay` seconds."""
        return [
            each
            for each in self._spells
            if each.trouble in troubles
            and each.gpu in (None, gpu)
            and each.ended >= self.ago(delay + each.aftermath)
        ]

    def is_readable(self, gpu: Gpu, delay: float) -> bool:
        """Whether nothing has kept the agent from the GPU for that long."""
        slowed = delay + promises.KUBELET_WAIT * bool(self.spells(delay, Trouble.SLOW_KUBELET))
        return not self.spells(slowed, Trouble.HANG, Trouble.LOSS, *WORKER, gpu=gpu)

    def value_delay(self, gpu: Gpu | None = None) -> float:
        troubles = {each.trouble for each in self.spells(promises.VALUE, *_HOLDS, gpu=gpu)}
        # A worker that dies or freezes never reports the hang that it was timing.
        hung = self.spells(promises.PAGE_LIFETIME, Trouble.HANG, gpu=gpu)
        is_held = troubles - {Trouble.SLOW_KUBELET}
        if is_held and hung and self.spells(promises.PAGE_LIFETIME, *WORKER):
            return promises.PAGE_LIFETIME
        return min(promises.VALUE + sum(map(_HOLDS.__getitem__, troubles)), promises.PAGE_LIFETIME)

    def oldest_list(self, *troubles: Trouble) -> float:
        """When the list of pods was made, at the earliest. The last one outlasts those troubles."""
        oldest = self.ago(promises.NEW_OWNER)
        for spell in reversed(self.spells(math.inf, *troubles)):
            if spell.ended >= self._time.before(oldest, spell.aftermath):
                oldest = min(oldest, self._time.before(spell.began, promises.NEW_OWNER))
        return max(oldest, self.ago(promises.OUTAGE_MEMORY))
