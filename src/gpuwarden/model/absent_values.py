"""Why a device lacks a value and what to do about it, for `doctor` and for the status."""

from typing import NamedTuple

from gpuwarden.model import sample
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.diagnosis import MORE_RIGHTS, SEE_LOG, Level
from gpuwarden.model.sample import NO_GPM, NO_PERMISSION, NOT_SUPPORTED
from gpuwarden.model.units import Drop


class Why(NamedTuple):
    level: Level
    cause: str
    remedy: str = ""


WAIT = "wait for the next one or two cycles"
NO_ACTION = "no action is needed"
WIDEN = "add the missing devices to --devices"
_REPORT = "if this continues, send a bug report with 'gpuwarden doctor --bundle FILE'"
_DCGM_BUG = "this is a known bug of DCGM; restart its engine if it lasts"
_IMPLAUSIBLE = Why(Level.PROBLEM, "the driver gave an impossible value", _REPORT)

GPU_NOT_WATCHED = Why(Level.NOTE, "they belong to the GPU, which is not watched", WIDEN)
# By the reason in `Readings.absent`.
REASONS = {
    NOT_SUPPORTED: Why(Level.NOTE, NOT_SUPPORTED, "if you need them, try a newer driver"),
    NO_PERMISSION: Why(Level.NOTE, NO_PERMISSION, MORE_RIGHTS),
    Drop.NO_BASELINE: Why(Level.NOTE, "they need two readings with the same owner", WAIT),
    Drop.SENTINEL: Why(Level.NOTE, "the driver marks them as not available", NO_ACTION),
    Drop.NOT_FINITE: _IMPLAUSIBLE,
    Drop.OUT_OF_RANGE: _IMPLAUSIBLE,
    Drop.STALE: Why(Level.PROBLEM, "DCGM has no fresh value", "restart DCGM's engine"),
}


def why_absent(reason: str, *, is_partitioned: bool | None) -> Why:
    """Explain a reason in `Readings.absent`. An empty one means that there is no entry."""
    if reason == NOT_SUPPORTED and is_partitioned:
        return Why(Level.NOTE, f"{reason}, or not while MIG is on", NO_ACTION)
    if reason in REASONS:
        return REASONS[reason]
    if not reason:
        return Why(Level.NOTE, "they have not been read yet", WAIT)
    if reason in (sample.DCGM_FALSE_ACTIVITY, sample.DCGM_STUCK):
        return Why(Level.NOTE, reason, _DCGM_BUG)
    if reason.startswith((sample.NVML_ERROR, sample.DCGM_GIVES)):
        return Why(Level.PROBLEM, reason, _REPORT)
    return Why(Level.NOTE, reason, NO_ACTION)


def way_to_profile(
    state: ProfilingState | None, problem: str, *, has_agent: bool, is_dcgm_off: bool
) -> str:
    """Say what to do about profiling that is not active."""
    if state is ProfilingState.WARMING:
        return WAIT
    if state is ProfilingState.FAILING:
        return f"the agent keeps trying; {SEE_LOG}. It always fails on a fractional vGPU"
    if problem != NO_GPM:
        return "use the slices' own values, or a whole GPU's utilisation"
    if not has_agent:
        return "for data-centre GPUs, install DCGM and start the agent, which profiles through it"
    if is_dcgm_off:
        return "for data-centre GPUs, install DCGM and leave out --dcgm off"
    return "for data-centre GPUs, install DCGM or give --dcgm-engine, and restart the agent"
