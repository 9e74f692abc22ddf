"""Puts a measurement into words, and says what in it is a problem."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hardware.calls import LoggedCall, timing_table
from hardware.measure import ACTIVITY, UTILISATION, Measurement
from hardware.page import Page, Series
from hardware.smi import Comparison

# The other reasons for dropping a value, such as a first window, are normal.
_BAD_DROPS = ("read_failed", "sample_failed", "sentinel", "out_of_range", "not_finite")
# NVML can profile these, so on them "unsupported" is a problem.
_PROFILED_MODELS = re.compile(r"\bG?[HB]\d00\b")


def describe(measurement: Measurement, calls: Sequence[LoggedCall]) -> Iterator[str]:
    page = measurement.best.page
    yield f"== {measurement.name}: {len(measurement.rounds)} rounds"
    yield ""
    by_subject = _by_subject(measurement)
    if by_subject:
        yield f"{'':<8}{'':<39}{'gpuwarden':<26}{'nvidia-smi':<26}rounds that agree"
    for each in measurement.best.comparisons:
        comparisons = by_subject[each.device, each.subject]
        agreeing = f"{sum(e.agrees for e in comparisons)} of {len(comparisons)}"
        yield f"{each.device:<8}{each.subject:<39}{each.ours:<25} {each.theirs:<25} {agreeing}"
    yield ""
    for state in page.find("gpuwarden_profiling_state"):
        device = {name: state.labels.get(name) for name in ("UUID", "GPU_I_ID")}
        activity = page.value(ACTIVITY, **device)
        figure = "" if activity is None else f", graphics engine {activity:.3f}"
        yield f"{_name(state)}: profiling is {state.labels['state']}{figure}"
    for holder, names in measurement.device_files.items():
        yield f"Device files of the {holder}: {' '.join(names) or 'none'}"
    yield ""
    yield from timing_table(calls)
    yield ""


def problems_of(measurement: Measurement) -> Iterator[str]:
    yield from measurement.problems
    for (device, subject), comparisons in _by_subject(measurement).items():
        # A value that moves can leave nvidia-smi's range between its two readings.
        wrong = [each for each in comparisons if not each.agrees]
        if 2 * len(wrong) > len(comparisons):
            last = wrong[-1]
            yield f"{device}, {subject}: gpuwarden says {last.ours}, nvidia-smi {last.theirs}"
    page = measurement.rounds[-1].page
    yield from (f"{_name(e)} is down" for e in page.find("gpuwarden_device_up") if not e.value)
    for each in page.find("gpuwarden_health_issue"):
        reason, action = each.labels["reason"], each.labels["action"]
        yield f"{_name(each)} has the health issue {reason}, whose remedy is {action}"
    for each in page.find("gpuwarden_profiling_state"):
        state = each.labels["state"]
        if state != "active" and (state != "unsupported" or _should_profile(page, each)):
            yield f"{_name(each)}: profiling is {state}"
    for each in page.find("gpuwarden_source_dropped_values_total"):
        if each.value and each.labels["reason"] in _BAD_DROPS:
            yield f"{each.value:g} values were dropped so far as {each.labels['reason']}"
    if page.value("gpuwarden_source_restarts_total", source="nvml"):
        yield "the worker was restarted"
    if measurement.device_files["agent"]:
        yield "the agent's own process holds a device file, which blocks a reset"
    yield from _idle_profiles_of_busy_gpus(measurement)


def _should_profile(page: Page, series: Series) -> bool:
    """Whether a device must have profiling. A partitioned GPU, which shows no memory, need not."""
    device = {name: series.labels.get(name) for name in ("UUID", "GPU_I_ID")}
    found = page.find("DCGM_FI_DEV_FB_TOTAL", **device)
    return any(_PROFILED_MODELS.search(each.labels.get("modelName", "")) for each in found)


def _idle_profiles_of_busy_gpus(measurement: Measurement) -> Iterator[str]:
    """Compare profiling with utilisation, which is the only other measure of activity."""
    for gpu in measurement.best.page.find(UTILISATION):
        device = {"UUID": gpu.labels["UUID"], "GPU_I_ID": None}
        pairs = [
            (each.page.value(UTILISATION, **device) or 0, each.page.value(ACTIVITY, **device))
            for each in measurement.rounds
        ]
        if all(used > 50 and active is not None and active < 0.05 for used, active in pairs):
            yield f"{_name(gpu)} is busy, but its graphics engine reads idle"


def _by_subject(measurement: Measurement) -> dict[tuple[str, str], list[Comparison]]:
    by_subject = defaultdict(list)
    for taken in measurement.rounds:
        for each in taken.comparisons:
            by_subject[each.device, each.subject].append(each)
    return by_subject


def _name(series: Series) -> str:
    part = series.labels.get("GPU_I_ID")
    return f"GPU {series.labels['gpu']}" + (f" slice {part}" if part else "")
