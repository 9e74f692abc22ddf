"""Says why each unknown value in the status of a device is unknown, and what to do."""

from collections.abc import Iterator

from gpuwarden.agent.cycle import Cycle
from gpuwarden.model import absent_values, catalogue
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.diagnosis import SEE_DOCTOR, SEE_LOG
from gpuwarden.model.snapshot import Device
from gpuwarden.model.status import Explanation

# By the key of the status.
_OF_DEVICE = {
    "memory_used_bytes": catalogue.MEMORY_USED,
    "memory_total_bytes": catalogue.MEMORY_TOTAL,
}
_OF_GPU = {"power_watts": catalogue.POWER, "temperature_celsius": catalogue.TEMPERATURE}

OF_UNWATCHED_GPU = dict.fromkeys(
    (*_OF_GPU, "healthy"), Explanation(*absent_values.GPU_NOT_WATCHED[1:])
)


def explain(device: Device, cycle: Cycle) -> dict[str, Explanation]:
    """Explain by the keys of the status. A device that is down has its `problem` instead."""
    return dict(_explanations(device, cycle)) if device.up else {}


def _explanations(device: Device, cycle: Cycle) -> Iterator[tuple[str, Explanation]]:
    values = device.readings.values
    # A partitioned GPU leaves its activity, memory and owners to its slices.
    is_used = device.slice or not device.partitioned
    if is_used and catalogue.ENGINE_ACTIVITY not in values and catalogue.UTILISATION not in values:
        yield "activity_ratio", _of_activity(device, cycle)
    has_own_memory = is_used and not device.readings.unified_memory
    fields = (_OF_DEVICE if has_own_memory else {}) | ({} if device.slice else _OF_GPU)
    for key, field in fields.items():
        if field not in values:
            yield key, _of_field(field, device)
    if is_used and device.allocated is None and (device.doubted_by or not device.shown_owners):
        yield "allocated", _of_allocation(device, cycle)
    if device.healthy is None:
        if cycle.health.tracker.is_restored:
            yield "healthy", Explanation("one of the agent's health checks has failed", SEE_LOG)
        else:
            yield "healthy", Explanation("the stored health states have not been read", SEE_LOG)


def _of_field(field: str, device: Device) -> Explanation:
    reason = device.readings.absent.get(field, "")
    why = absent_values.why_absent(reason, is_partitioned=device.partitioned)
    return Explanation(why.cause, why.remedy)


def _of_activity(device: Device, cycle: Cycle) -> Explanation:
    state, problem = device.readings.profiling, device.readings.profiling_problem
    if state in (None, ProfilingState.ACTIVE):
        return _of_field(catalogue.ENGINE_ACTIVITY, device)
    settings = cycle.settings
    usual = absent_values.way_to_profile(
        state, problem, has_agent=not settings.read_only, is_dcgm_off=settings.dcgm == "off"
    )
    cause = f"profiling is {state}" + (f": {problem}" if problem else "")
    return Explanation.of(cause, usual)


def _of_allocation(device: Device, cycle: Cycle) -> Explanation:
    if device.doubted_by:
        return Explanation.of(cycle.snapshot.doubt_of(device.doubted_by[0]), SEE_DOCTOR)
    if not device.allocatable:
        return Explanation("the GPU's MIG mode is unknown", SEE_DOCTOR)
    remedy = f"if it should have an owner, {SEE_DOCTOR}"
    return Explanation("no scheduler that the agent knows of hands this device out", remedy)
