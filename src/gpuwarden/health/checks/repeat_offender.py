"""A GPU whose fault keeps coming back, or on which many users' programs crash."""

import time
from collections import Counter

from msgspec.structs import replace

from gpuwarden.base.durations import WEEK
from gpuwarden.health.history import HistoryRecorder
from gpuwarden.model import catalogue
from gpuwarden.model.checks import Check, NodeState
from gpuwarden.model.health import Action, Fault, GpuHealth, GpuState
from gpuwarden.model.history import GpuHistory

_FAULT = Fault(
    "repeat_offender",
    Action.INSPECT,
    "The GPU keeps failing",
    "have it tested, and give the output of 'gpuwarden health history {index}' with it",
)
_CRASHES = replace(
    _FAULT, meaning="Several users' programs crash on this GPU far more often than on the others"
)
MIN_RETURNS = 2
MIN_USERS = 3
# How many times as many crashes as on the worst of the other GPUs are far more.
MIN_RATIO = 4
_REVIEW_PERIOD = 600.0


class RepeatOffenderCheck(Check):
    """Judges the last week of each GPU's history."""

    # For the history.
    fields = (catalogue.SERIAL,)
    faults = (_FAULT,)

    def __init__(self, history: HistoryRecorder) -> None:
        self._history = history
        self._found: dict[str, Fault | None] = {}
        self._judged: object = None

    def compare(self, node: NodeState, now: float) -> None:
        uuids = [each.gpu.uuid for each in node.gpus]
        if (basis := (self._history.revision, uuids, now // _REVIEW_PERIOD)) == self._judged:
            return
        gpus, since = self._history.gpus or {}, time.time() - WEEK
        present = [gpus[uuid] for uuid in uuids if uuid in gpus]
        returning = {each.uuid: _returning_reasons(each, since) for each in present}
        # What comes back on most GPUs lies with the node, as a bad Fabric Manager or driver does.
        counts = Counter(reason for reasons in returning.values() for reason in reasons)
        shared = {reason for reason, count in counts.items() if count > max(1, len(present) / 2)}
        self._found = {
            each.uuid: _returning_fault(returning[each.uuid] - shared)
            or _crashes(each, [other for other in present if other is not each], since)
            for each in present
        }
        self._judged = basis

    def run(self, gpu: GpuState, stored: GpuHealth | None, now: float) -> list[Fault] | None:
        if gpu.gpu.uuid not in self._found:
            return None
        return [fault] if (fault := self._found[gpu.gpu.uuid]) else []

    def clear(self, gpu: GpuState | None, stored: GpuHealth, *, was_reset: bool) -> None:
        # Any other clearing is one more repair, after which the fault may come back.
        if gpu and not was_reset and self._found.get(gpu.gpu.uuid):
            self._history.accept(gpu.gpu.uuid, time.time())
            self._found[gpu.gpu.uuid] = None


def _returning_reasons(gpu: GpuHistory, since: float) -> set[str]:
    """Find the fatal issues that have come back after a repair, several times."""
    returns, unrepaired, repaired = Counter[str](), set[str](), set[str]()
    for event in gpu.events:
        if event.last <= max(since, gpu.accepted_at):
            continue
        if event.is_repair:
            repaired |= unrepaired
        elif event.is_fatal and event.reason:
            returns[event.reason] += event.reason in repaired
            repaired.discard(event.reason)
            unrepaired.add(event.reason)
    return {reason for reason, count in returns.items() if count >= MIN_RETURNS}


def _returning_fault(reasons: set[str]) -> Fault | None:
    if not reasons:
        return None
    return replace(_FAULT, meaning=f"The issue {min(reasons)} keeps coming back after repairs")


def _crashes(gpu: GpuHistory, others: list[GpuHistory], since: float) -> Fault | None:
    """Find crashes that follow the GPU, and not a user. Without other GPUs, nobody can tell."""
    by_user = Counter[str]()
    for each in gpu.crashes:
        if each.user and each.time > gpu.accepted_at and each.last > since:
            by_user[each.user] += each.count
    if len(by_user) < MIN_USERS or not others:
        return None
    # One program that crashes in a loop must not tip the balance.
    cap = sorted(by_user.values())[-MIN_USERS]
    own = sum(min(count, cap) for count in by_user.values())
    worst = max(sum(e.count for e in other.crashes if e.last > since) for other in others)
    return _CRASHES if own >= MIN_RATIO * worst else None
