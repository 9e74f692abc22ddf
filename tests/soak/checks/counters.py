"""A counter runs backwards only when its device is a new one, and time runs no faster than ours."""

from typing import NamedTuple

from soak import limits
from soak.checks import teams
from soak.checks.health import XIDS
from soak.checks.view import View
from soak.delays import CheckCounts, Delays
from soak.page import Page, Sample


class _Seen(NamedTuple):
    sample: Sample
    # The earliest that it can be from.
    oldest: float


class Counters:
    CHECKS = (
        _FORWARDS := "a counter does not run backwards",
        _RATE := "counted seconds grow no faster than time",
    )

    def __init__(self, checks: CheckCounts) -> None:
        self._tally = checks
        self._previous: dict[object, _Seen] = {}
        # The throttled time grows in steps, so it is compared with its first sample.
        self._first: dict[object, _Seen] = {}
        # A GPU that is down keeps the slices of its last reading.
        self._layout_from: dict[int, float] = {}

    def forget_agent(self) -> None:
        """Expect the counters that an agent does not store to start again."""
        self._first.clear()
        self._previous = {
            key: each for key, each in self._previous.items() if each.sample.series.name == XIDS
        }

    def check(self, page: Page, views: list[View], delays: Delays) -> None:
        self._layout_from |= {each.gpu.index: each.oldest for each in views if each.is_up}
        for sample in page.counters:
            series = sample.series
            if series.name.startswith(teams.PREFIX):
                continue
            view = views[series.device[0]] if series.device else None
            last = self._previous.get(series.identity)
            oldest = self._layout_from.get(view.gpu.index, 0.0) if view else delays.sent
            self._previous[series.identity] = _Seen(sample, oldest)
            if last is None:
                continue
            holds = sample.value >= last.sample.value or (view and _has_cause(sample, last, view))
            self._tally.expect(self._FORWARDS, holds, last.sample, sample)
            if series.name.endswith("_seconds_total"):
                lag = limits.MAX_WINDOW
                if "throttled" in series.name:
                    last, lag = self._first.setdefault(series.identity, last), limits.THROTTLE_READ
                longest = delays.received - last.oldest + lag
                holds = sample.value - last.sample.value <= longest
                self._tally.expect(self._RATE, holds, last.sample, sample)


def _has_cause(sample: Sample, last: _Seen, view: View) -> bool:
    name, (_, gi) = sample.series.name, sample.series.device or (None, None)
    if "energy" in name.lower():
        # The simulated GPU counts a change of load from its beginning, and shows it at its end.
        joules = view.gpu.model.max_watts * view.gpu.states.longest_change(last.oldest)
        return last.sample.value - sample.value <= joules * (1 if "joules" in name else 1000)
    if gi is None and not name.endswith("_seconds_total"):
        return False
    states = view.since(last.oldest)
    serials = {next((e.serial for e in s.devices.values() if e.gi == gi), None) for s in states}
    return len(serials) > 1 or any(each.is_in_repair for each in states)
