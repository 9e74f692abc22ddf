"""Keeps a storm of XIDs from flooding whoever is told of them."""

from msgspec.structs import replace

from gpuwarden.model.health import XidEvent

_MAX_WAITING = 64


class RateLimiter:
    """Lets `burst` pieces of news through at once, and then one every `period` seconds.

    Repeats are added up while they wait, and what condemns a device goes first.
    """

    def __init__(self, burst: int, period: float) -> None:
        self._burst = burst
        self._period = period
        self._spent_until = -burst * period
        self._waiting: dict[tuple[str, int], XidEvent] = {}

    def put(self, news: XidEvent) -> None:
        key = (news.device, news.code)
        if known := self._waiting.get(key):
            self._waiting[key] = replace(news, count=known.count + news.count)
        elif len(self._waiting) < _MAX_WAITING * (2 if news.action.is_fatal else 1):
            self._waiting[key] = news

    def take(self, now: float) -> XidEvent | None:
        spent_until = max(self._spent_until, now - self._burst * self._period) + self._period
        if not self._waiting or spent_until > now:
            return None
        self._spent_until = spent_until
        first = min(self._waiting, key=lambda key: not self._waiting[key].action.is_fatal)
        return self._waiting.pop(first)
