"""Reads one GPU or slice."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.protocol import CHECK_PERIOD
from gpuwarden.driver.worker.adapters import Constant, adapter_for
from gpuwarden.driver.worker.batch import BatchReader
from gpuwarden.driver.worker.errors import permanent_reason
from gpuwarden.driver.worker.library import Handle
from gpuwarden.driver.worker.processes import ProcessReader
from gpuwarden.driver.worker.profiler import Profiler, Target
from gpuwarden.driver.worker.read_result import ReadResult, SampleWindow, longest_window
from gpuwarden.model import catalogue
from gpuwarden.model.field import Field, Getter, PerLink, Role, Value
from gpuwarden.model.sample import Readings

if TYPE_CHECKING:
    from gpuwarden.driver.worker.link_fields import LinkFieldReader

# One may be a field's own fault. Each further one would hold the driver's lock for seconds.
_MOST_TIMEOUTS = 2


class GetterCall:
    """One function with its arguments, called once for all the fields that it feeds."""

    def __init__(self, getter: Getter) -> None:
        self._function = adapter_for(getter.function)
        self._getter = getter
        self.hold = getter.hold
        self.fields: list[Field] = []
        # For each field, the part of the result that is its value.
        self.parts: list[tuple[Field, str | int | None]] = []
        self._result: Any = None
        self._held_until = -math.inf
        self._refusal: str | None = None
        # The values of a held result, if each field has one, and until when they stand.
        self.kept: dict[str, Value] = {}
        self.kept_until = -math.inf

    def read(self, handle: Handle, now: float, result: ReadResult) -> None:
        if not self._refusal and now >= self._held_until:
            try:
                self._result = self._function(handle, *self._getter.args)
            except UnicodeDecodeError:
                self._refusal = "the driver's text is not UTF-8"
            except NVMLError as error:
                reason = permanent_reason(error.value)
                if reason is None:
                    result.fail(self.fields, error.value)
                    return
                if self._result is not None:  # it has worked, so it may again
                    result.omit(self.fields, reason)
                    return
                self._refusal = reason
            else:
                self._held_until = now + self.hold
                if isinstance(self._result, Constant):
                    self._result, self._held_until = self._result.value, math.inf
                # The library can answer for a constant without reaching the GPU.
                result.answered |= self._held_until <= now
                result.contact.note_answer()
        if self._refusal:
            result.omit(self.fields, self._refusal)
            return
        for field, part in self.parts:
            raw = self._result
            if part is not None:
                raw = raw[part] if isinstance(part, int) else getattr(raw, part)
            if raw is None:
                result.omit([field], "it does not apply to this GPU now")
            else:
                result.record(field, raw)
        if self._held_until > now and all(each.name in result.values for each in self.fields):
            self.kept = {each.name: result.values[each.name] for each in self.fields}
            self.kept_until = self._held_until


def getter_calls(fields: Iterable[Field]) -> list[GetterCall]:
    """Group the fields that have a getter by the call that reads them."""
    calls: dict[tuple[str, tuple[int, ...]], GetterCall] = {}
    for field in fields:
        if isinstance(getter := field.source, Getter):
            call = calls.setdefault((getter.function, getter.args), GetterCall(getter))
            call.hold = min(call.hold, getter.hold)
            call.fields.append(field)
            call.parts.append((field, getter.part))
    return list(calls.values())


def answers(handle: Handle) -> bool:
    """Whether the GPU answers the cheapest query that reaches the hardware."""
    try:
        adapter_for("nvmlDeviceGetTemperature")(handle, pynvml.NVML_TEMPERATURE_GPU)
    except NVMLError as error:
        return permanent_reason(error.value) is not None
    return True


class BusyTime:
    """Adds up a device's busy seconds, from profiling or else from samples of its utilisation."""

    def __init__(self, period: float) -> None:
        self._longest_gap = longest_window(period)
        self._noted_at: float | None = None
        self._estimate = self._estimated_seconds = 0.0

    def note_utilisation(self, percent: object, now: float) -> bool:
        """Count the time since the last call. Returns False if `percent` is not a reading."""
        before, self._noted_at = self._noted_at, now
        if not isinstance(percent, int):
            return False
        # One instant says nothing about a gap before it.
        if before is not None and now - before <= self._longest_gap:
            self._estimate += percent / 100 * (now - before)
            self._estimated_seconds += now - before
        return True

    def take(
        self, activity: object, window: SampleWindow | None, percent: object, now: float
    ) -> tuple[float | None, float]:
        """Return the busy seconds since the last call, if measured, and the time they cover."""
        estimated = self.note_utilisation(percent, now)
        estimate = self._estimate, self._estimated_seconds
        self._estimate = self._estimated_seconds = 0.0
        if window and isinstance(activity, (int, float)):
            return activity * (window.end - window.start), window.end - window.start
        return estimate if estimated else (None, 0.0)


class DeviceReader:
    """Reads the fields, the profiling and the processes of one GPU or slice."""

    def __init__(
        self, fields: Iterable[Field], role: Role, interval: float, clock: Callable[[], float]
    ) -> None:
        self._role = role
        self._interval = interval
        self._clock = clock
        self._batch = BatchReader(interval, clock)
        self._links: LinkFieldReader | None = None
        self._profiler: Profiler | None = None
        self._processes = ProcessReader(interval, clock, is_slice=role is Role.SLICE)
        self._busy = BusyTime(min(interval, CHECK_PERIOD))
        self.choose(fields)

    def choose(self, fields: Iterable[Field]) -> None:
        """Read these fields from now on, as far as they apply to this kind of device."""
        self._fields = [field for field in fields if field.scope.covers(self._role)]
        self._reset_getters()
        self._batch.choose(self._fields)
        self._choose_links()
        profiled = [field for field in self._fields if field.is_profiled]
        if self._profiler and profiled:
            self._profiler.choose(profiled)
        elif profiled:
            self._profiler = Profiler(profiled, self._role, self._interval, self._clock)
        else:
            self.close()
            self._profiler = None

    def read(self, target: Target, result: ReadResult, with_processes: bool) -> Readings:
        handle, now = target.handle, self._clock()
        for call in self._getters:
            if now < call.kept_until:
                result.values.update(call.kept)
                continue
            call.read(handle, now, result)
            result.contact.raise_if_paused()
            if result.error_codes.count(pynvml.NVML_ERROR_TIMEOUT) >= _MOST_TIMEOUTS:
                raise NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        self._batch.read(handle, result)
        if self._links:
            self._links.read(handle, result)
        profiler = self._profiler
        window = profiler.read(target, result) if profiler else None
        activity = result.values.get(catalogue.ENGINE_ACTIVITY)
        percent = result.values.get(catalogue.UTILISATION)
        processes, has_utilisation = None, False
        if with_processes:
            processes, has_utilisation = self._processes.read(
                target.mig_handles or [target.gpu],
                result.values.get(catalogue.MEMORY_USED),
                is_active=bool(activity or percent),
            )
        busy, measured = self._busy.take(activity, window, percent, self._clock())
        return Readings(
            values=result.values,
            absent=result.absent,
            profiling=profiler.state if profiler else None,
            profiling_problem=profiler.problem if profiler else "",
            busy_seconds=busy,
            measured_seconds=measured,
            window_start=window.start if window else math.inf,
            processes=processes,
            has_process_utilisation=has_utilisation,
        )

    def note_utilisation(self, handle: Handle) -> None:
        """Sample the utilisation between readings, so that no instant stands for a long time."""
        result = ReadResult()
        for call in self._utilisation:
            call.read(handle, self._clock(), result)
        self._busy.note_utilisation(result.values.get(catalogue.UTILISATION), self._clock())

    def drop_baseline(self) -> None:
        if self._profiler:
            self._profiler.drop_baseline()

    def forget(self) -> None:
        """Ask again for constants, and for whatever was refused."""
        self._reset_getters()
        self._batch.forget()
        if self._links:
            self._links.forget()
        self._processes.forget()
        if self._profiler:
            self._profiler.forget()

    def close(self) -> None:
        if self._profiler:
            self._profiler.close()

    def _choose_links(self) -> None:
        if not any(isinstance(field.source, PerLink) for field in self._fields):
            self._links = None
        elif self._links:
            self._links.choose(self._fields)
        else:
            from gpuwarden.driver.worker.link_fields import LinkFieldReader

            self._links = LinkFieldReader(self._fields, self._interval, self._clock)

    def _reset_getters(self) -> None:
        self._getters = getter_calls(self._fields)
        self._utilisation = getter_calls(e for e in self._fields if e.name == catalogue.UTILISATION)
