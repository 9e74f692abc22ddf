"""Reads one GPU or slice from the engine's cache."""

import math
import time
from collections.abc import Mapping

from gpuwarden.driver.worker.dcgm import abi, values
from gpuwarden.driver.worker.dcgm.engine import FieldValue
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.field import Field
from gpuwarden.model.sample import DCGM_STUCK, Readings
from gpuwarden.model.units import Drop

_LATENESS = 2.0
# So many periods without a value, and profiling is no longer just warming up.
_WARM_UP = 4
# By field id, the shortest period at which the engine samples, whatever is asked for.
_SHORTEST_PERIODS = {84: 30.0}
# These are the node's, so they stay fresh whatever happens to a GPU.
_HOST_WIDE = frozenset({1, 2, 4, 5})
_FABRIC_JOINED = 3
FABRIC_STATUS = "DCGM_FI_DEV_FABRIC_MANAGER_STATUS"
# DCGM passes on NVML's zeros for these while the GPU has joined no fabric.
FABRIC_MEMBERSHIP = frozenset({"DCGM_FI_DEV_FABRIC_CLUSTER_UUID", "DCGM_FI_DEV_FABRIC_CLIQUE_ID"})


class EntityReader:
    """Turns one entity's cached values into readings, without the stale and the stuck ones."""

    def __init__(
        self,
        period: float,
        tick: float,
        xids_since: float,
        periods: Mapping[int, float],
        *,
        is_slice: bool,
    ) -> None:
        """An XID from before `xids_since`, on the monotonic clock, is ignored.

        `periods` has the period of each field id that is sampled less often than the others.
        """
        self._periods = periods
        self._xids_since = xids_since
        # A slice's entity id is reused, and the cache still has its predecessor's samples.
        self._since = time.monotonic() if is_slice else -math.inf
        # Incremented to start its profiling watch again.
        self.generation = 0
        # When each fresh value was sampled, apart from the profiled ones.
        self.sampled: list[float] = []
        self.new_xid: int | None = None
        self._period = period
        self._tick = tick
        # By field id, the engine's stamp of the last sample and its time on the monotonic clock.
        self._stamps: dict[int, tuple[int, float]] = {}
        self._detector = values.StuckDetector()
        # By name, when the values that the detector saw last were sampled.
        self._compared: dict[str, float] = {}
        self._xid_stamp: int | None = None
        self._window_end = self._busy_until = -math.inf
        self._worked_at = time.monotonic()

    def read(
        self, fields: list[Field], answers: dict[int, FieldValue], result: ReadResult, skew: float
    ) -> Readings:
        """Convert the values. `skew` is how far the engine's wall clock is ahead of this node's."""
        now, wall = time.monotonic(), time.time() + skew
        ratios: dict[str, float] = {}
        profiled_at: dict[str, float] = {}
        self.sampled, self.new_xid = [], None
        for field in fields:
            answer = answers.get(number := values.dcgm_id(field) or 0)
            content = values.reading_of(answer)
            at = answer and self._taken_at(number, answer.microseconds, now, wall)
            period = max(self._period, _SHORTEST_PERIODS.get(number, 0))
            age_limit = self._periods.get(number, 0) + self._period / 2 + _LATENESS
            if answer and field.name == catalogue.LAST_XID:
                self._take_xid(answer, result, wall - (now - self._xids_since))
            elif content is None or at is None:
                values.explain_absence(field, answer, result)
            elif (at - self._period if field.is_profiled else at) < self._since:
                result.omit([field], Drop.NO_BASELINE.value)
            elif now - at > max(1.5 * period + _LATENESS, age_limit):
                result.drop([field], Drop.STALE)
            else:
                values.record(field, content, result)
                if field.is_profiled:
                    profiled_at[field.name] = at
                elif (
                    number not in _HOST_WIDE
                    and number not in _SHORTEST_PERIODS
                    and number not in self._periods
                ):
                    self.sampled.append(at)
                if field.is_activity and field.name in result.values:
                    ratios[field.name] = float(content)
        if result.values.get(FABRIC_STATUS, _FABRIC_JOINED) != _FABRIC_JOINED:
            for name in FABRIC_MEMBERSHIP & result.values.keys():
                del result.values[name]
                result.absent[name] = "the GPU has joined no fabric"
        if profiled_at or not any(field.is_profiled for field in fields):
            self._worked_at = now
        if profiled_at:
            self._drop_stuck(profiled_at, ratios, result)
        is_overdue = now - self._worked_at > _WARM_UP * self._period + _LATENESS
        waiting = ProfilingState.FAILING if is_overdue else ProfilingState.WARMING
        busy, measured = self._busy_seconds(result)
        return Readings(
            result.values,
            result.absent,
            ProfilingState.ACTIVE if profiled_at else waiting,
            "DCGM gives no fresh value" if is_overdue else "",
            busy,
            min(profiled_at.values(), default=math.inf) - self._period,
            measured,
        )

    def _taken_at(self, field: int, microseconds: int, now: float, wall: float) -> float:
        """Date a sample on the monotonic clock, since a remote engine's clock may be off."""
        last = self._stamps.get(field)
        if last is None or last[0] != microseconds:
            age = max(0.0, wall - microseconds / 1e6)
            # One that has changed since the last poll is no older than that poll.
            self._stamps[field] = (microseconds, now - (min(age, self._tick) if last else age))
        return self._stamps[field][1]

    def _drop_stuck(
        self, taken: dict[str, float], ratios: dict[str, float], result: ReadResult
    ) -> None:
        at = min(taken.values())
        is_new = at > self._window_end + self._period / 2
        if is_new:
            # A field that was not sampled again has not repeated itself.
            fresh = {n: value for n, value in ratios.items() if taken[n] != self._compared.get(n)}
            self._window_end, self._compared = at, taken
            self.generation += self._detector.take(fresh)
        for name, stuck in self._detector.stuck.items():
            if ratios.get(name) == stuck:
                del result.values[name]
                result.absent[name] = DCGM_STUCK
                if is_new:
                    result.dropped.append(Drop.STUCK)

    def _busy_seconds(self, result: ReadResult) -> tuple[float | None, float]:
        """Return the busy seconds since the last call, if measured, and the time they cover."""
        ratio, until = result.values.get(catalogue.ENGINE_ACTIVITY), self._window_end
        if ratio is None and isinstance(percent := result.values.get(catalogue.UTILISATION), int):
            ratio, until = percent / 100, max(self.sampled)
        if not isinstance(ratio, int | float):
            return None, 0.0
        step = max(0.0, until - self._busy_until)
        self._busy_until = max(until, self._busy_until)
        measured = step if step < 1.5 * self._period else self._period
        return ratio * measured, measured

    def _take_xid(self, answer: FieldValue, result: ReadResult, since: float) -> None:
        """Keep the last XID, which is never stale, and set `new_xid` if it came after `since`.

        `since` is on the engine's clock. An older XID can turn up late, since a new engine reads
        the kernel log from its start.
        """
        code = values.reading_of(answer)
        if isinstance(code, int):
            is_new = answer.microseconds != self._xid_stamp and answer.microseconds / 1e6 > since
            if code and is_new:
                self.new_xid = code
            self._xid_stamp, result.values[catalogue.LAST_XID] = answer.microseconds, code
        elif answer.status == abi.NO_DATA:
            self._xid_stamp, result.values[catalogue.LAST_XID] = -1, 0
