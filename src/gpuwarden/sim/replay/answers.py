"""Looks up the last recorded result of a call, whatever the order of the calls."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from gpuwarden.sim.replay.recording import HANDLE_BY_INDEX, Call

FIELD_VALUES = "nvmlDeviceGetFieldValues"
METRICS = "nvmlGpmMetricsGet"
SAMPLERS = ("nvmlGpmSampleGet", "nvmlGpmMigSampleGet")
_HANDLE_GETTERS = (
    HANDLE_BY_INDEX,
    "nvmlDeviceGetMigDeviceHandleByIndex",
    "nvmlDeviceGetGpuInstanceById",
)
# NVLink throughput. These counters are used only as rates, so they grow at their last rate.
_THROUGHPUT_IDS = range(138, 142)

# A GPU's handle, and with it the id of a GPU instance for a slice.
Device = tuple[Any, ...]


class RecordedCalls:
    """An index of recorded calls.

    A malformed call raises ValueError, TypeError, LookupError or AttributeError.
    """

    def __init__(self, calls: Iterable[Call]) -> None:
        self.by_function: dict[str, list[Call]] = defaultdict(list)
        # By handle, field id and scope.
        self.field_values: dict[tuple[str, int, int], dict[str, Any]] = {}
        self.rates: dict[tuple[str, int, int], float] = {}
        # By device and metric id.
        self.metrics: dict[tuple[Device, int], dict[str, Any]] = {}
        self.metrics_codes: dict[Device, int] = {}
        self._times: dict[tuple[str, int, int], float] = {}
        unified = list(_with_stable_handles(calls))
        samples = [each for each in unified if each.function in SAMPLERS and each.code == 0]
        # A shortened recording may have only a later use of the buffer.
        sampled = {each.arguments[-1]: tuple(each.arguments[:-1]) for each in reversed(samples)}
        for call in unified:
            self.by_function[call.function].append(call)
            if call.code is None or not call.arguments:
                continue
            if call.function in SAMPLERS and call.code == 0:
                sampled[call.arguments[-1]] = tuple(call.arguments[:-1])
            elif call.function == FIELD_VALUES and call.code == 0:
                self._add_field_values(call)
            elif call.function == METRICS:
                with contextlib.suppress(KeyError):
                    request = call.arguments[0]
                    self._add_metrics(sampled[request["sample2"]], request, call.code)

    def matching(self, function: str, inputs: dict[int, object]) -> list[Call]:
        """The calls with these values at these positions, the latest first."""
        return [
            call
            for call in reversed(self.by_function.get(function, ()))
            # One that hung may lack all its arguments but the first.
            if (call.arguments or call.code is None or not inputs)
            and all(inputs.get(position, e) == e for position, e in enumerate(call.arguments))
        ]

    def _add_field_values(self, call: Call) -> None:
        handle, count, items = call.arguments
        for item in items[:count]:
            key = (handle, item["fieldId"], item["scopeId"])
            at = call.at or item["timestamp"] / 1e6
            before = self.field_values.get(key)
            if before and item["fieldId"] in _THROUGHPUT_IDS and at > self._times[key]:
                growth = item["value"]["ullVal"] - before["value"]["ullVal"]
                both_worked = item["nvmlReturn"] == before["nvmlReturn"] == 0
                self.rates[key] = max(0, growth) / (at - self._times[key]) if both_worked else 0
            self.field_values[key], self._times[key] = item, at

    def _add_metrics(self, device: Device, request: dict[str, Any], code: int) -> None:
        self.metrics_codes[device] = code
        if code == 0:
            for item in request["metrics"][: request["numMetrics"]]:
                self.metrics[device, item["metricId"]] = item


def _with_stable_handles(calls: Iterable[Call]) -> Iterable[Call]:
    """Give each device one handle, since NVML does not promise the same address twice."""
    first: dict[tuple[Any, ...], str] = {}
    aliases: dict[str, str] = {}

    def unify(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: unify(each) for name, each in value.items()}
        if isinstance(value, list):
            return [unify(each) for each in value]
        return aliases.get(value, value) if isinstance(value, str) else value

    for call in calls:
        if call.function in _HANDLE_GETTERS and call.code == 0:
            *inputs, handle = call.arguments
            aliases[handle] = first.setdefault((call.function, *unify(inputs)), handle)
        yield Call(call.function, unify(call.arguments), call.code, call.at)
