"""Reads one GPU or slice from the engine's cache."""

import math
import time
from collections.abc import Sequence

from gpuwarden.driver.worker.dcgm import abi, values
from gpuwarden.driver.worker.dcgm.engine import Answer
from gpuwarden.driver.worker.findings import Findings
from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.field import Field
from gpuwarden.model.sample import Readings
from gpuwarden.model.units import Drop

_LATENESS = 2.0
# So many periods without a value, and profiling is no longer just warming up.
_WARM_UP = 4


class EntityReader:
    def __init__(self, period: float, tick: float, *, is_slice: bool) -> None:
        # A slice's entity id is reused, and the cache still has its predecessor's samples.
        self._since = time.monotonic() if is_slice else -math.inf
        # Raised to have its profiling watched anew.
        self.generation = 0
        # Of the fresh values that are not profiled.
        self.sampled: list[float] = []
        self.new_xid: int | None = None
        self._period = period
        self._ages = values.Ages(tick)
        self._guard = values.StuckGuard()
        self._xid_stamp: int | None = None
        self._window_end = self._busy_until = -math.inf
        self._worked_at = time.monotonic()

    def read(
        self, fields: Sequence[Field], answers: dict[int, Answer], findings: Findings
    ) -> Readings:
        now, wall = time.monotonic(), time.time()
        ratios: dict[str, float] = {}
        profiled_at: list[float] = []
        self.sampled, self.new_xid = [], None
        for field in fields:
            answer = answers.get(number := values.dcgm_id(field) or 0)
            content = values.reading_of(answer)
            at = answer and self._ages.taken_at(number, answer.microseconds, now, wall)
            if answer and field.name == catalogue.LAST_XID:
                self._take_xid(answer, findings)
            elif content is None or at is None:
                values.explain_absence(field, answer, findings)
            elif at - self._period * field.is_profiled < self._since:
                findings.omit([field], Drop.NO_BASELINE.value)
            elif now - at > 1.5 * self._period + _LATENESS:
                findings.drop([field], Drop.STALE)
            else:
                values.record(field, content, findings)
                (profiled_at if field.is_profiled else self.sampled).append(at)
                if field.is_activity and field.name in findings.values:
                    ratios[field.name] = float(content)
        if profiled_at or not any(field.is_profiled for field in fields):
            self._worked_at = now
        if profiled_at:
            # By the oldest, since a field that was not sampled again has not repeated itself.
            self._guard_against_stuck(min(profiled_at), ratios, findings)
        is_overdue = now - self._worked_at > _WARM_UP * self._period + _LATENESS
        waiting = ProfilingState.FAILING if is_overdue else ProfilingState.WARMING
        return Readings(
            findings.values,
            findings.absent,
            ProfilingState.ACTIVE if profiled_at else waiting,
            "DCGM gives no fresh value" * is_overdue,
            self._busy_seconds(findings),
            min(profiled_at, default=math.inf) - self._period,
        )

    def _guard_against_stuck(self, at: float, ratios: dict[str, float], findings: Findings) -> None:
        is_new = at > self._window_end + self._period / 2
        if is_new:
            self._window_end = at
            self.generation += self._guard.take(ratios)
        for name, stuck in self._guard.stuck.items():
            if ratios.get(name) == stuck:
                del findings.values[name]
                findings.absent[name] = "DCGM's value is stuck"
                findings.dropped += [Drop.STUCK] * is_new

    def _busy_seconds(self, findings: Findings) -> float | None:
        ratio, until = findings.values.get(catalogue.ENGINE_ACTIVITY), self._window_end
        if ratio is None and isinstance(percent := findings.values.get(catalogue.UTILISATION), int):
            ratio, until = percent / 100, max(self.sampled)
        if not isinstance(ratio, int | float):
            return None
        step = max(0.0, until - self._busy_until)
        self._busy_until = max(until, self._busy_until)
        return ratio * (step if step < 1.5 * self._period else self._period)

    def _take_xid(self, answer: Answer, findings: Findings) -> None:
        """Its time is that of the XID, so it is never stale. One from before us is no news."""
        code = values.reading_of(answer)
        if isinstance(code, int):
            if code and self._xid_stamp not in (None, answer.microseconds):
                self.new_xid = code
            self._xid_stamp, findings.values[catalogue.LAST_XID] = answer.microseconds, code
        elif answer.status == abi.NO_DATA:
            self._xid_stamp, findings.values[catalogue.LAST_XID] = -1, 0
