"""Limits how many XID events reach the log or the API server."""

from msgspec.structs import replace

from gpuwarden.model.health import XidEvent

_MAX_WAITING = 64


class RateLimiter:
    """Lets `burst` events through at once, and then one every `period` seconds.

    Repeats are added up while they wait. Events that make a device unhealthy go first.
    """

    def __init__(self, burst: int, period: float) -> None:
        self._burst = burst
        self._period = period
        self._spent_until = -burst * period
        self._waiting: dict[tuple[str, int], XidEvent] = {}

    def put(self, event: XidEvent) -> None:
        key = (event.device, event.code)
        if known := self._waiting.get(key):
            self._waiting[key] = replace(event, count=known.count + event.count)
        elif len(self._waiting) < _MAX_WAITING * (2 if event.action.is_fatal else 1):
            self._waiting[key] = event

    def take(self, now: float) -> XidEvent | None:
        """Return the next waiting event, if the rate allows one now."""
        spent_until = max(self._spent_until, now - self._burst * self._period) + self._period
        if not self._waiting or spent_until > now:
            return None
        self._spent_until = spent_until
        first = min(self._waiting, key=lambda key: not self._waiting[key].action.is_fatal)
        return self._waiting.pop(first)
