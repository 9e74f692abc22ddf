"""Profiles one GPU or slice with GPM, which computes metrics between two samples."""

import contextlib
import ctypes
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pynvml
from msgspec import Struct
from pynvml import NVMLError

from gpuwarden.base.backoff import Backoff
from gpuwarden.driver.worker.errors import UNSUPPORTED, describe, permanent_item_reason
from gpuwarden.driver.worker.library import Handle
from gpuwarden.driver.worker.read_result import ReadResult, SampleWindow, is_usable_window
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.field import Field, Gpm, GpmPerLink, Role
from gpuwarden.model.sample import NO_GPM
from gpuwarden.model.units import Drop, InvalidReadingError

_MAX_PAUSE = 30.0
# The first drivers with GPM take 98 metrics in a call.
_MAX_PER_CALL = 96


class _Answer(ctypes.Structure):
    """NVML's nvmlGpmMetric_t. pynvml's class runs Python code for each access to a member."""

    _fields_ = pynvml.c_nvmlGpmMetric_t._fields_


class _Request(ctypes.Structure):
    """NVML's nvmlGpmMetricsGet_t, with such answers."""

    _fields_ = tuple(
        (name, _Answer * kind._length_ if name == "metrics" else kind)
        for name, kind in pynvml.c_nvmlGpmMetricsGet_t._fields_
    )


# By metric.
_Answers = dict[int, _Answer]


class Target(Struct, frozen=True, gc=False):
    """A GPU, or with an instance id and its MIG handles one of that GPU's slices."""

    gpu: Handle
    instance_id: int | None = None
    mig_handles: tuple[Handle, ...] = ()

    @property
    def handle(self) -> Handle:
        """The handle to ask. A slice's compute instances share its memory, so any one will do."""
        return self.mig_handles[0] if self.mig_handles else self.gpu


class SamplePair:
    """The two latest samples of one device. Methods raise NVMLError."""

    def __init__(self) -> None:
        self._buffers: list[Any] = []

    def take(self, target: Target) -> None:
        """Overwrite the older sample."""
        while len(self._buffers) < 2:
            self._buffers.append(pynvml.nvmlGpmSampleAlloc())
        self._buffers.reverse()
        if target.instance_id is None:
            pynvml.nvmlGpmSampleGet(target.gpu, self._buffers[1])
        else:
            pynvml.nvmlGpmMigSampleGet(target.gpu, target.instance_id, self._buffers[1])

    def compare(self, metrics: tuple[int, ...]) -> _Answers:
        """Compute each metric between the two samples."""
        try:
            answers = {}
            for first in range(0, len(metrics), _MAX_PER_CALL):
                answers.update(self._ask(metrics[first : first + _MAX_PER_CALL]))
            return answers
        except pynvml.NVMLError_InvalidArgument as error:
            # One id that the driver does not know may have spoiled the call for all.
            answers = {}
            for metric in metrics:
                with contextlib.suppress(pynvml.NVMLError_InvalidArgument):
                    answers.update(self._ask((metric,)))
            if not answers:
                raise
            return {metric: _Answer(metric, error.value) for metric in metrics} | answers

    def free(self) -> None:
        while self._buffers:
            with contextlib.suppress(NVMLError):
                pynvml.nvmlGpmSampleFree(self._buffers.pop())

    def _ask(self, metrics: tuple[int, ...]) -> _Answers:
        request = _Request.from_buffer_copy(_blank_request(metrics))
        request.sample1, request.sample2 = self._buffers
        pynvml.nvmlGpmMetricsGet(request)
        return dict(zip(metrics, request.metrics, strict=False))


@lru_cache(maxsize=16)
def _blank_request(metrics: tuple[int, ...]) -> bytes:
    """Build a request. Each call copies it, so that no earlier answer can pass for a new one."""
    request = _Request(version=pynvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(metrics))
    for slot, metric in zip(request.metrics, metrics, strict=False):
        slot.metricId = metric
    return bytes(request)


def _metrics_of(field: Field) -> tuple[int, ...]:
    assert isinstance(field.source, Gpm | GpmPerLink)
    return (field.source.metric,) if isinstance(field.source, Gpm) else field.source.metrics


class Profiler:
    """Takes one sample a cycle and never waits. The first two show whether profiling works."""

    def __init__(
        self, fields: list[Field], role: Role, interval: float, clock: Callable[[], float]
    ) -> None:
        self.state = ProfilingState.WARMING
        self.problem = ""
        self._role = role
        self._interval = interval
        self._clock = clock
        self._pair = SamplePair()
        self._baseline_time: float | None = None
        self._reports_support = False
        self._refused: dict[int, str] = {}
        # What has worked is not unsupported, whatever code it fails with later.
        self._has_worked: set[int] = set()
        self._backoff = Backoff(interval, _MAX_PAUSE + interval / 2)
        self._retry_at = -math.inf
        self._last_window_was_empty = False
        self.choose(fields)

    def choose(self, fields: list[Field]) -> None:
        """Profile these fields from now on. The last sample stays valid, as it has them all."""
        self._fields = fields
        self.forget()

    def drop_baseline(self) -> None:
        self._baseline_time = None

    def forget(self) -> None:
        """Try again what was refused. A baseline stays good."""
        self._refused.clear()
        # Those that were not refused.
        self._metrics = tuple(dict.fromkeys(m for e in self._fields for m in _metrics_of(e)))
        self._retry_at = -math.inf
        if self.state is ProfilingState.UNSUPPORTED:
            self.state = ProfilingState.WARMING

    def close(self) -> None:
        self._pair.free()
        self.drop_baseline()

    def read(self, target: Target, result: ReadResult) -> SampleWindow | None:
        """Add the last window's values to `result`, and return that window."""
        if self.state is not ProfilingState.UNSUPPORTED and self._clock() >= self._retry_at:
            try:
                if window := self._advance(target, result):
                    return window
            except NVMLError as error:
                self._handle(error.value, result)
        if self.state in (ProfilingState.UNSUPPORTED, ProfilingState.FAILING):
            result.omit(self._fields, f"profiling is {self.state}")
        return None

    def _advance(self, target: Target, result: ReadResult) -> SampleWindow | None:
        if not self._reports_support:
            supported = _query_support(target)
            if supported is False:
                self._give_up(NO_GPM)
                return None
            self._reports_support = bool(supported)
        began, earlier = self._clock(), self._baseline_time
        self._pair.take(target)
        self._baseline_time = ended = self._clock()
        # The driver read its counters somewhere between the two clock readings.
        if earlier is None or not (
            is_usable_window(began - earlier, self._interval)
            and is_usable_window(ended - earlier, self._interval)
        ):
            result.drop(self._fields, Drop.NO_BASELINE)
            if self.state is ProfilingState.ACTIVE:
                self.state = ProfilingState.WARMING
            return None
        return SampleWindow(earlier, ended) if self._evaluate(result) else None

    def _evaluate(self, result: ReadResult) -> bool:
        answers, known = self._pair.compare(self._metrics), len(result.values)
        for field in self._fields:
            if not isinstance(source := field.source, Gpm):
                self._record_links(field, answers, result)
            elif (value := self._value_of(field, source.metric, answers, result)) is not None:
                result.values[field.name] = value
        if not self._has_worked.issuperset(answers):
            self._note_refusals(answers)
        if len(result.values) > known:
            self.state, self.problem = ProfilingState.ACTIVE, ""
            self._last_window_was_empty = False
            self._backoff.reset()
            return True
        if not self._metrics:
            self._give_up("the driver offers none of the metrics asked for")
        elif self._last_window_was_empty:
            self._back_off("its samples give no valid value")
        else:
            # Once is normal: the counters of a slice re-created in place begin again.
            self._last_window_was_empty = True
            if self.state is ProfilingState.ACTIVE:
                self.state = ProfilingState.WARMING
        return False

    def _record_links(self, field: Field, answers: _Answers, result: ReadResult) -> None:
        found = (self._value_of(field, each, answers, result) for each in _metrics_of(field))
        if values := {link: value for link, value in enumerate(found) if value is not None}:
            result.absent.pop(field.name, None)
            result.values[field.name] = values

    def _value_of(
        self, field: Field, metric: int, answers: _Answers, result: ReadResult
    ) -> int | float | None:
        """Return a metric's value, or mark its field as absent."""
        if (answer := answers.get(metric)) is None:
            result.absent[field.name] = self._refused[metric]
        elif (code := answer.nvmlReturn) != pynvml.NVML_SUCCESS:
            result.drop([field], Drop.METRIC_ERROR, permanent_item_reason(code) or describe(code))
        else:
            try:
                return field.unit.value_of(answer.value)
            except InvalidReadingError as error:
                result.drop([field], error.reason)
        return None

    def _note_refusals(self, answers: _Answers) -> None:
        for metric in answers.keys() - self._has_worked:
            if (code := answers[metric].nvmlReturn) == pynvml.NVML_SUCCESS:
                self._has_worked.add(metric)
            elif reason := permanent_item_reason(code):
                self._refused[metric] = reason
        self._metrics = tuple(each for each in self._metrics if each not in self._refused)

    def _handle(self, code: int, result: ReadResult) -> None:
        # A partitioned GPU reports support for its slices; NVML need not sample the GPU itself.
        if self._role is Role.MIG_PARENT and permanent_item_reason(code) and not self._has_worked:
            self._give_up(f"a partitioned GPU cannot be sampled as a whole ({describe(code)})")
        elif code in UNSUPPORTED and not (self._reports_support or self._has_worked):
            self._give_up(describe(code))
        else:
            result.drop(self._fields, Drop.SAMPLE_FAILED)
            denied = code == pynvml.NVML_ERROR_NO_PERMISSION
            self._back_off(describe(code) + ("; root may profile it" if denied else ""))

    def _give_up(self, problem: str) -> None:
        self.state, self.problem = ProfilingState.UNSUPPORTED, problem
        self.close()

    def _back_off(self, problem: str) -> None:
        self.state, self.problem = ProfilingState.FAILING, problem
        self.close()
        # 1, 2, 4 ... cycles; half a cycle less, so that jitter does not add one.
        self._retry_at = self._clock() + self._backoff.next() - self._interval / 2


def _query_support(target: Target) -> bool | None:
    """Ask whether the device has GPM. None leaves that to the first sample."""
    for handle in (*target.mig_handles[:1], target.gpu):
        try:
            if pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                return True
            is_sure = True
        except NVMLError as error:
            is_sure = error.value in UNSUPPORTED
    return False if is_sure else None
