"""Compares the usage records with what each owner held, once all owners have ended."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from soak import limits
from soak.checks.teams import PREFIX
from soak.delays import KUBELET, UNREADABLE, CheckCounts
from soak.page import Page
from soak.run_clock import RunClock
from soak.truth import Fault, Holding, Truth

CHECKS = (
    _KNOWN := "a record names an owner and its GPU",
    _HELD := "an owner's records have the time that it held",
    _WHOLE := "a record of a slice or a job has all the time from its start to its end",
    _BUSY := "an owner's records have its own busy time",
    _PEAK := "an owner's peak memory is its own",
    _BILLED := "the teams' counters add up to the records",
)
_Record = Mapping[str, Any]
# Of each figure in a record.
_ROUNDING = 0.001


class Records:
    def __init__(self, truth: Truth, time: RunClock, checks: CheckCounts) -> None:
        self._truth, self._time, self._tally = truth, time, checks

    def check(self, records: Sequence[_Record], page: Page) -> str:
        """Run the checks and return the totals. Raises CheckError."""
        holdings, by_owner = self._truth.holdings, defaultdict(list)
        for record in records:
            name = record["owner"].get("pod") or record["owner"].get("job_id")
            # The record of a job that no agent saw names no GPU.
            is_known = name in holdings and record["gpu"]["index"] in (
                holdings[name].gpu.index,
                *[None] * holdings[name].gpu.is_slurms,
            )
            self._tally.expect(_KNOWN, is_known, record)
            by_owner[name].append(record)
        unseen = [
            holding
            for name, holding in holdings.items()
            if all(each["gpu"]["index"] is None for each in by_owner[name])
        ]
        for name, holding in holdings.items():
            self._check_time(name, holding, by_owner[name])
            if holding.gpu.model.gpm and by_owner[name]:
                self._check_use(name, holding, by_owner[name], unseen)
        self._check_teams(records, page)
        alone = {name: each for name, each in holdings.items() if each.gpu.most_owners == 1}
        held = sum(each.size * (each.ended - each.began) for each in alone.values())
        counted = sum(_total(by_owner[name], "gpu_seconds") for name in alone)
        return f"{len(records)} records; {counted:.0f} of {held:.0f} unshared GPU-seconds"

    def _check_time(self, name: str, holding: Holding, records: list[_Record]) -> None:
        first, last = self._seen(holding, holding.began), self._seen(holding, holding.ended)
        latest_start = max(first[1], self._first_read(holding))
        least = holding.size * (last[0] - latest_start) / holding.gpu.most_owners
        most = holding.size * (last[1] - first[0])
        found = _total(records, "gpu_seconds")
        evidence = f"{name}: {found:.3f} GPU-seconds, not {least:.3f} to {most:.3f}", holding
        self._tally.expect(_HELD, least <= found <= most, *evidence, *records)
        # Most owners are too brief for those bounds to show a time that is off by a factor.
        # A pod's whole GPU has no size until the agent has read that MIG is off.
        for record in records if holding.place is not None or holding.gpu.is_slurms else ():
            # A pod that the kubelet still lists is also on the next slice with that UUID.
            size = holding.gpu.size_of(record["gpu"]["profile"])
            error = (record["gpu_seconds"] or 0) - size * (record["end"] - record["start"])
            self._tally.expect(_WHOLE, abs(error) <= 10 * _ROUNDING, holding, record)

    def _check_use(
        self, name: str, holding: Holding, records: list[_Record], unseen: list[Holding]
    ) -> None:
        ratios = [load.ratio for load in holding.loads.values()]
        busy, noticed = holding.busy_seconds(math.inf), self._seen(holding, holding.ended)[1]
        # Until the agent has noticed the end, it cannot tell a successor's use from the owner's.
        successors = [
            each
            for each in self._truth.holdings.values()
            if holding.ended <= each.began <= noticed
            and (each.gpu, each.place) == (holding.gpu, holding.place)
        ]
        found = _total(records, "busy_gpu_seconds") / holding.size
        measured = _total(records, "measured_gpu_seconds") / holding.size
        # The simulated GPU's load changes at some moment during the call that changes it.
        slack = holding.change_seconds + _ROUNDING * len(records) / holding.size
        # What was measured up to that notice may lie after the end.
        unmeasured = max(0.0, holding.ended - holding.began - measured) + noticed - holding.ended
        most = busy + sum(each.busy_seconds(noticed) + each.change_seconds for each in successors)
        most += self._unseen_use_before(holding, unseen)
        holds = busy - unmeasured * max(ratios) - slack <= found <= most + slack
        evidence = f"{name}: busy for {found:.3f} s, not {busy:.3f} s", holding
        self._tally.expect(_BUSY, holds, *evidence, *records)
        own = {None, 0, *(e.memory for each in (holding, *successors) for e in each.loads.values())}
        for record in records:
            self._tally.expect(_PEAK, record["peak_memory_bytes"] in own, holding, record)

    def _unseen_use_before(self, holding: Holding, unseen: list[Holding]) -> float:
        """Return the busy time of owners that came and went unseen since the previous reading."""
        since = self._time.before(holding.began, limits.INTERVAL)
        return sum(
            each.busy_seconds(math.inf) - each.busy_seconds(since) + each.change_seconds
            for each in unseen
            if since <= each.ended <= holding.began
            and (each.gpu, each.place) == (holding.gpu, holding.place)
        )

    def _check_teams(self, records: Sequence[_Record], page: Page) -> None:
        for figure in ("gpu_seconds", "busy_gpu_seconds"):
            recorded, billed = Counter[object](), Counter[object]()
            for record in records:
                recorded[_team(record["owner"], record["gpu"]["model"])] += record[figure] or 0
            for sample in page.node[f"{PREFIX}{figure}_total"]:
                labels = sample.series.labels
                billed[_team(labels, labels.get("model", ""))] += sample.value
            for team in recorded | billed:
                holds = abs(billed[team] - recorded[team]) <= _ROUNDING * len(records)
                evidence = f"{figure} of {team}: {billed[team]:.3f}, not {recorded[team]:.3f}"
                self._tally.expect(_BILLED, holds, evidence)

    def _first_read(self, holding: Holding) -> float:
        """Return by when the agent must have read the GPU. It shows no new owner before."""
        latest = self._time.after(holding.began, limits.NOTICE)
        for period in self._truth.periods:
            is_in_the_way = period.fault in UNREADABLE and period.gpu in (None, holding.gpu)
            if is_in_the_way and period.began <= latest:
                latest = max(
                    latest, self._time.after(period.ended, period.recovery + limits.NOTICE)
                )
        return latest

    def _seen(self, holding: Holding, moment: float) -> tuple[float, float]:
        """Return the earliest and the latest time that the agent may give to a start or an end."""
        before, after = self._time.before, self._time.after
        earliest, latest = before(moment, limits.NOTICE), after(moment, limits.NOTICE)
        faults = Fault.NO_AGENT, *((Fault.NO_CONTROLLER,) if holding.gpu.is_slurms else KUBELET)
        periods = [each for each in self._truth.periods if each.fault in faults]
        for period in periods:
            if period.began <= latest:
                latest = max(latest, after(period.ended, period.recovery + limits.NOTICE))
        for period in reversed(periods):
            is_restart = period.fault is Fault.NO_AGENT
            unsaved = limits.USAGE_SAVE if is_restart else 0.0
            reach = after(period.ended, period.recovery + limits.NOTICE)
            if reach >= earliest and before(period.began, unsaved) <= latest:
                earliest = min(earliest, before(period.began, unsaved + limits.NOTICE))
        return earliest, latest


def _total(records: list[_Record], figure: str) -> float:
    return math.fsum(each[figure] or 0 for each in records)


def _team(labels: Mapping[str, str], model: str) -> tuple[str, str]:
    return labels.get("user") or labels["namespace"], model
