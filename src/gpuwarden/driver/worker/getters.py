"""Reads the fields that have an NVML function of their own."""

import math
from collections.abc import Iterable
from typing import Any

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.adapters import Final, adapter_for
from gpuwarden.driver.worker.errors import permanent_reason
from gpuwarden.driver.worker.library import Handle
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.model.field import Field, Getter


class _Call:
    """One function with its arguments, called once for all the fields that it feeds."""

    def __init__(self, getter: Getter) -> None:
        self._function = adapter_for(getter.function)
        self._getter = getter
        self._fields: list[Field] = []
        self._parts: list[tuple[Field, str | int | None]] = []
        self.forget()

    def feed(self, field: Field, part: str | int | None) -> None:
        self._fields.append(field)
        self._parts.append((field, part))

    def forget(self) -> None:
        self._result: Any = None
        self._held_until = -math.inf
        self._refusal: str | None = None

    def read(self, handle: Handle, now: float, result: ReadResult) -> None:
        fields = self._fields
        if not self._refusal and now >= self._held_until:
            try:
                self._result = self._function(handle, *self._getter.args)
            except UnicodeDecodeError:
                self._refusal = "the driver's text is not UTF-8"
            except NVMLError as error:
                reason = permanent_reason(error.value)
                if reason is None:
                    result.fail(fields, error.value)
                    return
                if self._result is not None:  # it has worked, so it may again
                    result.omit(fields, reason)
                    return
                self._refusal = reason
            else:
                self._held_until = now + self._getter.hold
                if isinstance(self._result, Final):
                    self._result, self._held_until = self._result.value, math.inf
                # The library can answer for a constant without reaching the GPU.
                result.answered |= self._held_until <= now
        if self._refusal:
            result.omit(fields, self._refusal)
            return
        for field, part in self._parts:
            raw = _pick(self._result, part)
            if raw is None:
                result.omit([field], "it does not apply to this GPU now")
            else:
                result.record(field, raw)


def _pick(result: Any, part: str | int | None) -> Any:
    if part is None:
        return result
    return result[part] if isinstance(part, int) else getattr(result, part)


class GetterReader:
    """Reads one device's fields, with one call for all that share a function."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self._calls: dict[tuple[str, tuple[int, ...]], _Call] = {}
        for field in fields:
            if isinstance(getter := field.source, Getter):
                call = self._calls.setdefault((getter.function, getter.args), _Call(getter))
                call.feed(field, getter.part)

    def read(self, handle: Handle, now: float, result: ReadResult) -> None:
        for call in self._calls.values():
            call.read(handle, now, result)

    def forget(self) -> None:
        """Ask again for constants, and for what was refused."""
        for call in self._calls.values():
            call.forget()


def answers(handle: Handle) -> bool:
    """Whether the GPU answers the cheapest query that reaches the hardware."""
    try:
        adapter_for("nvmlDeviceGetTemperature")(handle, pynvml.NVML_TEMPERATURE_GPU)
    except NVMLError as error:
        return permanent_reason(error.value) is not None
    return True
