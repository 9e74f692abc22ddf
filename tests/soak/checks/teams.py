"""The teams' counters never decrease while their start time stays, even across `kill -9`."""

import math

from soak import limits
from soak.delays import CheckCounts, Delays
from soak.page import Page, Sample

PREFIX = "gpuwarden_usage_"


class Teams:
    CHECKS = (
        _FORWARDS := "a team's counter does not run backwards, or start again",
        _RATE := "a team's seconds do not outrun those of all GPUs",
    )

    def __init__(self, checks: CheckCounts, gpus: int) -> None:
        self._tally, self._gpus = checks, gpus
        self._began = math.inf
        self._previous: dict[object, Sample] = {}

    def check(self, page: Page, delays: Delays) -> None:
        self._began = min(self._began, delays.sent)
        most = self._gpus * (delays.received - self._began + limits.MAX_WINDOW)
        for name in (each for each in page.node if each.startswith(PREFIX)):
            for sample in page.node[name]:
                if name.endswith("_seconds_total"):
                    self._tally.expect(self._RATE, sample.value <= most, sample)
                if last := self._previous.get(sample.series.identity):
                    is_counter = name.endswith("_total")
                    holds = sample.value >= last.value if is_counter else sample.value == last.value
                    self._tally.expect(self._FORWARDS, holds, last, sample)
                self._previous[sample.series.identity] = sample
