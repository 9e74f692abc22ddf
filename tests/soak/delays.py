"""How far a scrape may lag behind the truth, given the faults that the node has had."""

import math
from collections import Counter

from soak import limits
from soak.page import CheckError
from soak.run_clock import RunClock
from soak.truth import Fault, FaultPeriod, Gpu, Truth

WORKER = (Fault.WORKER_SWITCH, Fault.FREEZE, Fault.NO_WORKER)
KUBELET = (Fault.SLOW_KUBELET, Fault.KUBELET_RESTART)
# How much older each fault lets a value be. A slow kubelet also delays the previous cycle.
_EXTRA_DELAYS = {
    Fault.HANG: limits.READ_DEADLINE,
    Fault.STALL: limits.READ_DEADLINE,
    Fault.WORKER_SWITCH: limits.WORKER_SWITCH,
    Fault.FREEZE: limits.WORKER_SILENCE,
    Fault.SLOW_KUBELET: limits.KUBELET_WAIT,
}
UNREADABLE = (Fault.HANG, Fault.LOSS, Fault.STALL, Fault.AGENT_FREEZE, *WORKER)
_FORGET_AFTER = 300.0


class CheckCounts(Counter[str]):
    """How often each check has applied."""

    def expect(self, check: str, holds: object, *evidence: object) -> None:
        """Count a check, and raise CheckError with the evidence unless it holds."""
        self[check] += 1
        if not holds:
            raise CheckError(f"not so: {check}", *evidence)


class Delays:
    """The delays that are allowed for one scrape."""

    def __init__(self, truth: Truth, time: RunClock, sent: float, received: float) -> None:
        self.sent, self.received = sent, received
        self._time = time
        self._periods = [each for each in truth.periods if each.ended > sent - _FORGET_AFTER]
        self._moments: dict[float, float] = {}

    def ago(self, delay: float) -> float:
        """Return the moment that lies `delay` seconds of running time before the request."""
        if delay not in self._moments:
            self._moments[delay] = self._time.before(self.sent, delay)
        return self._moments[delay]

    def uncounted(self, delay: float) -> float:
        """Return for how long the clock has stood still within the delay."""
        return self.received - self.ago(delay) - delay

    def periods(self, delay: float, *faults: Fault, gpu: Gpu | None = None) -> list[FaultPeriod]:
        """Return the periods of these faults that reach, with their recovery, into `delay`."""
        return [
            each
            for each in self._periods
            if each.fault in faults
            and each.gpu in (None, gpu)
            and each.ended >= self.ago(delay + each.recovery)
        ]

    def is_readable(self, gpu: Gpu, delay: float) -> bool:
        """Whether nothing has kept the agent from the GPU for that long."""
        slowed = delay + (limits.KUBELET_WAIT if self.periods(delay, Fault.SLOW_KUBELET) else 0)
        return not self.periods(slowed, *UNREADABLE, gpu=gpu)

    def value_delay(self, gpu: Gpu | None = None) -> float:
        """Return how old a value on this scrape may be."""
        faults = {each.fault for each in self.periods(limits.VALUE, *_EXTRA_DELAYS, gpu=gpu)}
        # A worker that dies or freezes never reports the hang that it was timing.
        hung = self.periods(limits.PAGE_LIFETIME, Fault.HANG, Fault.STALL, gpu=gpu)
        is_held = faults - {Fault.SLOW_KUBELET}
        for each in self.periods(limits.PAGE_LIFETIME, *WORKER) if is_held and hung else ():
            if self._time.after(each.ended, each.recovery) >= hung[0].began:
                return limits.PAGE_LIFETIME
        return min(limits.VALUE + sum(map(_EXTRA_DELAYS.__getitem__, faults)), limits.PAGE_LIFETIME)

    def oldest_list(self, *faults: Fault) -> float:
        """Return the earliest time of the agent's pod list. It keeps one through these faults."""
        oldest = self.ago(limits.NEW_OWNER)
        for period in reversed(self.periods(math.inf, *faults)):
            if period.ended >= self._time.before(oldest, period.recovery):
                oldest = min(oldest, self._time.before(period.began, limits.NEW_OWNER))
        return max(oldest, self.ago(limits.OUTAGE_MEMORY))
