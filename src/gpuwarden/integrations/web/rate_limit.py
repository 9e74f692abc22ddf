"""The web configuration's limit on requests, as a token bucket."""

import time
from collections.abc import Callable

from gpuwarden.integrations.web.config import RateLimit


class TokenBucket:
    def __init__(self, limit: RateLimit, clock: Callable[[], float] = time.monotonic) -> None:
        self._limit = limit
        self._clock = clock
        self._tokens, self._counted_at = float(limit.burst), clock()

    def take(self) -> bool:
        """Whether a request may pass. One that may not costs nothing."""
        now = self._clock()
        earned = (now - self._counted_at) / self._limit.interval
        self._tokens, self._counted_at = min(self._tokens + earned, self._limit.burst), now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
