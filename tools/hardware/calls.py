"""The workers' logs of calls: their timing, and the part that a replay needs."""

import contextlib
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from gpuwarden.sim.replay.recording import FIELD_VALUES, Call


class LoggedCall(msgspec.Struct, frozen=True):
    """One line of a worker's log of calls."""

    function: str
    arguments: list[Any]
    code: int
    at: float
    seconds: float
    request: int
    refused: bool
    # The pid of the worker that made it.
    worker: int = 0


def read_calls(folder: Path) -> list[LoggedCall]:
    """Return the calls of all workers, in the order in which they began."""
    calls: list[LoggedCall] = []
    for log in folder.iterdir():
        with log.open("rb") as file:
            for line in file:
                with contextlib.suppress(msgspec.DecodeError):  # the worker was killed in mid-line
                    call = msgspec.json.decode(line, type=LoggedCall)
                    calls.append(msgspec.structs.replace(call, worker=int(log.stem)))
    return sorted(calls, key=lambda each: each.at)


def calls_behind(calls: Sequence[LoggedCall], until: float) -> list[LoggedCall]:
    """Return the calls of the worker whose reading ended at `until`. Handles differ by worker."""
    earlier = [each for each in calls if each.at <= until]
    readers = [each.worker for each in earlier if each.function == FIELD_VALUES]
    worker = readers[-1] if readers else earlier[-1].worker
    return [each for each in earlier if each.worker == worker]


def needed_for_replay(calls: Sequence[LoggedCall]) -> list[Call]:
    """Keep the last call of each kind and every event, and for rates the last two batches."""
    kept, seen = [], Counter[object]()
    for call in reversed(calls):
        # A handle that NVML gives out must be traced to its device, even if it gave others later.
        gives_handle = "HandleBy" in call.function or call.function.endswith("ById")
        kind = (call.request, call.arguments[-1] if gives_handle and call.arguments else None)
        seen[kind] += 1
        is_event = call.function.startswith("nvmlEventSetWait") and call.code == 0
        if is_event or seen[kind] <= 1 + (call.function == FIELD_VALUES):
            kept.append(Call(call.function, _shortened(call.arguments), call.code, call.at))
    return kept[::-1]


def _shortened(value: Any) -> Any:
    if isinstance(value, list):
        return [_shortened(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "ullVal" in value:  # a union, and its widest member
        return {"ullVal": value["ullVal"]}
    return {name: _shortened(each) for name, each in value.items() if name != "metricInfo"}


def timing_table(calls: Sequence[LoggedCall]) -> Iterator[str]:
    """Yield one row for each function, beginning with the one that took most time."""
    by_function = defaultdict(list)
    for call in calls:
        # A wait for events lasts as long as it is told to.
        if not (call.function.startswith("nvmlEventSetWait") and call.arguments[-1:] != [0]):
            by_function[call.function].append(call)
    yield f"{'function':<50}{'calls':>6}{'median ms':>11}{'max ms':>10}{'sum ms':>10}  codes"
    for name, own in sorted(by_function.items(), key=lambda e: -sum(c.seconds for c in e[1])):
        times = [each.seconds * 1000 for each in own]
        codes = ",".join(map(str, sorted({each.code for each in own})))
        figures = f"{statistics.median(times):>11.3f}{max(times):>10.3f}{sum(times):>10.1f}"
        yield f"{name:<50}{len(own):>6}{figures}  {codes}"
