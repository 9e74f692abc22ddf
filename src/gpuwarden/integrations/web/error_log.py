"""Logs the server's own faults, which any client could repeat without end."""

import logging
import math
import time

log = logging.getLogger(__name__)

_PERIOD = 60.0


class ErrorLog:
    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}

    def report(self, activity: str, error: Exception) -> None:
        """Logs the error with its traceback, at most once a minute for each activity."""
        now = time.monotonic()
        if now - self._logged_at.get(activity, -math.inf) >= _PERIOD:
            self._logged_at[activity] = now
            message = "the HTTP server failed while %s, and goes on; please report this: %r"
            log.error(message, activity, error, exc_info=error)
