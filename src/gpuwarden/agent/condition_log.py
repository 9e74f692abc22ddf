"""Logs each condition once, however long it lasts and however often it flaps."""

import logging
from collections.abc import Iterable

from gpuwarden.model.notices import Notice

log = logging.getLogger(__name__)


class ConditionLog:
    """Logs a condition when it begins and when it ends."""

    def __init__(self) -> None:
        self._standing: dict[tuple[object, ...], Notice] = {}
        self._quiet_until: dict[tuple[object, ...], float] = {}

    def announce(self, notices: Iterable[Notice], now: float, *, partial: bool = False) -> None:
        """Take the present conditions. With `partial`, a missing one is unknown, not over."""
        current = {notice.key: notice for notice in notices}
        self._quiet_until = {key: end for key, end in self._quiet_until.items() if end > now}
        over = [] if partial else [key for key in self._standing if key not in current]
        for resolved_text in dict.fromkeys(self._standing.pop(key).resolved_text for key in over):
            # An outage that only changed its cause is not over.
            if resolved_text and all(
                notice.resolved_text != resolved_text for notice in current.values()
            ):
                log.info(resolved_text)
        for key, notice in current.items():
            if notice.text and key not in self._standing and key not in self._quiet_until:
                log.log(notice.level, notice.text)
                self._standing[key] = notice
                self._quiet_until[key] = now + notice.quiet_seconds
