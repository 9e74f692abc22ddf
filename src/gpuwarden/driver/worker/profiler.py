"""Profiling of one GPU or slice, decided by trying."""

import math
from collections.abc import Callable

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.errors import (
    UNSUPPORTED,
    describe,
    lasting_item_reason,
    lasting_reason,
)
from gpuwarden.driver.worker.gpm import SamplePair, Target
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.driver.worker.windows import Window, Windows
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.field import Field, Gpm, GpmPerLink, Role
from gpuwarden.model.sample import NO_GPM, NO_PERMISSION
from gpuwarden.model.units import Drop, InvalidReadingError

LONGEST_BACK_OFF = 30.0


def _metrics_of(field: Field) -> tuple[int, ...]:
    assert isinstance(field.source, Gpm | GpmPerLink)
    return (field.source.metric,) if isinstance(field.source, Gpm) else field.source.metrics


class Profiler:
    """Takes one sample a cycle and never waits: the probe is simply the first two cycles."""

    def __init__(
        self, fields: list[Field], role: Role, windows: Windows, clock: Callable[[], float]
    ) -> None:
        self.state = ProfilingState.WARMING
        self.problem = ""
        self._role = role
        self._windows = windows
        self._clock = clock
        self._pair = SamplePair()
        self._baseline_time: float | None = None
        self._claims_support = False
        self._refused: dict[int, str] = {}
        # What has worked is not unsupported, whatever code it fails with later.
        self._has_worked: set[int] = set()
        self._failures = 0
        self._retry_at = -math.inf
        self._last_window_was_empty = False
        self.choose(fields)

    def choose(self, fields: list[Field]) -> None:
        """A sample has every counter, so the baseline serves new fields too."""
        self._fields = fields
        self._metrics_by_field = [(field, _metrics_of(field)) for field in fields]
        self._metrics = list(dict.fromkeys(m for field in fields for m in _metrics_of(field)))
        self.forget()

    def drop_baseline(self) -> None:
        self._baseline_time = None

    def forget(self) -> None:
        """Try again what was refused. A baseline stays good."""
        self._refused.clear()
        self._retry_at = -math.inf
        if self.state is ProfilingState.UNSUPPORTED:
            self.state = ProfilingState.WARMING

    def close(self) -> None:
        self._pair.free()
        self.drop_baseline()

    def read(self, target: Target, result: ReadResult) -> Window | None:
        """Add the last window's values to `result`, and return that window."""
        window = None
        if self.state is not ProfilingState.UNSUPPORTED and self._clock() >= self._retry_at:
            try:
                window = self._advance(target, result)
            except NVMLError as error:
                self._handle(error.value, result)
        if self.state in (ProfilingState.UNSUPPORTED, ProfilingState.FAILING):
            result.omit(self._fields, f"profiling is {self.state}")
        return window

    def _advance(self, target: Target, result: ReadResult) -> Window | None:
        if not self._claims_support:
            claim = _claim_of_support(target)
            if claim is False:
                self._give_up(NO_GPM)
                return None
            self._claims_support = bool(claim)
        began, earlier = self._clock(), self._baseline_time
        self._pair.take(target)
        self._baseline_time = self._clock()
        # The driver read its counters somewhere between the two clock readings.
        accepts = self._windows.accepts
        if earlier is None or not (
            accepts(began - earlier) and accepts(self._baseline_time - earlier)
        ):
            result.drop(self._fields, Drop.NO_BASELINE)
            if self.state is ProfilingState.ACTIVE:
                self.state = ProfilingState.WARMING
            return None
        window = Window(earlier, self._baseline_time)
        return window if self._evaluate(result) else None

    def _evaluate(self, result: ReadResult) -> bool:
        results = self._pair.compare([m for m in self._metrics if m not in self._refused])
        known = len(result.values)
        for field, metrics in self._metrics_by_field:
            self._record(field, metrics, results, result)
        for metric in results.keys() - self._has_worked:
            if (code := results[metric][0]) == pynvml.NVML_SUCCESS:
                self._has_worked.add(metric)
            elif reason := lasting_item_reason(code):
                self._refused[metric] = reason
        if len(result.values) > known:
            self.state, self.problem = ProfilingState.ACTIVE, ""
            self._failures, self._last_window_was_empty = 0, False
            return True
        if len(self._refused) == len(self._metrics):
            self._give_up("the driver offers none of the metrics asked for")
        elif self._last_window_was_empty:
            self._back_off("its samples give no believable value")
        else:
            # Once is normal: the counters of a slice re-created in place begin again.
            self._last_window_was_empty = True
            if self.state is ProfilingState.ACTIVE:
                self.state = ProfilingState.WARMING
        return False

    def _record(
        self,
        field: Field,
        metrics: tuple[int, ...],
        results: dict[int, tuple[int, float]],
        result: ReadResult,
    ) -> None:
        values: dict[int, int | float] = {}
        for link, metric in enumerate(metrics):
            if metric not in results:
                result.omit([field], self._refused[metric])
                continue
            code, raw = results[metric]
            if code != pynvml.NVML_SUCCESS:
                result.drop([field], Drop.METRIC_ERROR, lasting_item_reason(code) or describe(code))
                continue
            try:
                values[link] = field.unit.value_of(raw)
            except InvalidReadingError as error:
                result.drop([field], error.reason)
        if values:
            result.absent.pop(field.name, None)
            result.values[field.name] = values[0] if isinstance(field.source, Gpm) else values

    def _handle(self, code: int, result: ReadResult) -> None:
        # The claim of a MIG parent is about its slices; NVML need not sample the parent itself.
        if self._role is Role.MIG_PARENT and lasting_item_reason(code) and not self._has_worked:
            self._give_up(f"a partitioned GPU cannot be sampled as a whole ({describe(code)})")
        elif code in UNSUPPORTED and not (self._claims_support or self._has_worked):
            self._give_up(describe(code))
        else:
            result.drop(self._fields, Drop.SAMPLE_FAILED)
            denied = lasting_reason(code) == NO_PERMISSION
            self._back_off(describe(code) + ("; root may profile it" if denied else ""))

    def _give_up(self, problem: str) -> None:
        self.state, self.problem = ProfilingState.UNSUPPORTED, problem
        self.close()

    def _back_off(self, problem: str) -> None:
        self.state, self.problem = ProfilingState.FAILING, problem
        self.close()
        # 1, 2, 4 ... cycles; half a cycle less, so that jitter does not add one.
        cycles = 2 ** min(self._failures, 16) - 0.5
        self._retry_at = self._clock() + min(cycles * self._windows.interval, LONGEST_BACK_OFF)
        self._failures += 1


def _claim_of_support(target: Target) -> bool | None:
    """None when NVML does not say, which leaves it to the first sample."""
    claims: list[bool | None] = []
    for handle in (*target.mig_handles[:1], target.gpu):
        try:
            if pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                return True
            claims.append(False)
        except NVMLError as error:
            claims.append(False if error.value in UNSUPPORTED else None)
    return claims[-1]
