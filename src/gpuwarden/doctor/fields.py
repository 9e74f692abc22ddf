"""Findings about why a configured field is absent from a device, and about profiling."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpuwarden.agent.settings import Settings
from gpuwarden.agent.view import AgentView
from gpuwarden.model import catalogue, sample
from gpuwarden.model.counters import Counter
from gpuwarden.model.counters_csv import SKIPPED
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.diagnosis import MORE_RIGHTS, SEE_LOG, Area, Finding, Level, finding_of
from gpuwarden.model.field import Role
from gpuwarden.model.sample import NO_GPM, NO_PERMISSION, NOT_SUPPORTED
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device, titles
from gpuwarden.model.units import Drop


class _Why(NamedTuple):
    level: Level
    cause: str
    remedy: str = ""


_WAIT = "wait for the next one or two cycles"
_NO_ACTION = "no action is needed"
_REPORT = "if this continues, send a bug report with 'gpuwarden doctor --bundle FILE'"
_WIDEN = "add the missing devices to --devices"
_DCGM_BUG = "this is a known bug of DCGM; restart its engine if it lasts"
_IMPLAUSIBLE = _Why(Level.PROBLEM, "the driver gave an impossible value", _REPORT)
_REASONS = {
    NOT_SUPPORTED: _Why(Level.NOTE, NOT_SUPPORTED, "if you need them, try a newer driver"),
    NO_PERMISSION: _Why(Level.NOTE, NO_PERMISSION, MORE_RIGHTS),
    Drop.NO_BASELINE: _Why(Level.NOTE, "they need two readings with the same owner", _WAIT),
    Drop.SENTINEL: _Why(Level.NOTE, "the driver marks them as not available", _NO_ACTION),
    Drop.NOT_FINITE: _IMPLAUSIBLE,
    Drop.OUT_OF_RANGE: _IMPLAUSIBLE,
    Drop.STALE: _Why(Level.PROBLEM, "DCGM has no fresh value", "restart DCGM's engine"),
}


def about_fields(view: AgentView) -> Iterator[Finding]:
    """Explain each absent field, grouped by its cause and by the devices that lack it."""
    settings, devices = view.settings, view.snapshot.devices
    yield from map(_about_warning, settings.warnings)
    if down := [each for each in devices if not each.up]:
        text = f"no field has a value on these devices, because they are down: {titles(down)}"
        yield Finding(Level.NOTE, Area.FIELDS, text, "see the findings on the driver and the GPUs")
    lacking: dict[tuple[_Why, tuple[str, ...]], list[Device]] = defaultdict(list)
    counters, served = [each for each in settings.counters if each.is_field], 0
    for device in (each for each in devices if each.up):
        names = defaultdict(list)
        for counter in counters:
            if why := _why_absent(counter, device, settings):
                names[why].append(counter.name)
            else:
                served += 1
        for why, group in names.items():
            lacking[why, tuple(group)].append(device)
    if served:
        text = f"{len(counters)} fields are configured, and the devices give {served} values"
        yield Finding(Level.OK, Area.FIELDS, text)
    for (why, fields), affected in lacking.items():
        text = f"fields absent from {titles(affected)} ({why.cause}): {', '.join(fields)}"
        yield Finding(why.level, Area.FIELDS, text, why.remedy)


def _about_warning(warning: str) -> Finding:
    if warning.endswith(SKIPPED):
        remedy = "correct or remove that row"
        return Finding(Level.PROBLEM, Area.FIELDS, warning.removesuffix(SKIPPED), remedy)
    # Only a warning that the operator can act on has a remedy.
    level = Level.PROBLEM if "; " in warning else Level.NOTE
    return finding_of(level, Area.FIELDS, warning, _NO_ACTION)


def _why_absent(counter: Counter, device: Device, settings: Settings) -> _Why | None:
    inherits = counter.field.name in settings.hardware.inherited_fields([counter])
    field, readings = counter.field, device.readings
    role = Role.SLICE if device.slice else Role.WHOLE_GPU if device.allocatable else Role.MIG_PARENT
    if field.name in readings.values:
        return None
    if inherits and role is Role.SLICE and field.scope.covers(Role.MIG_PARENT):
        if field.name in device.board.values:
            return None
        readings, role = device.board, Role.MIG_PARENT
    if not field.scope.covers(role):
        return _out_of_scope(counter, device, settings.devices)
    reason = readings.absent.get(field.name, "")
    if reason == NOT_SUPPORTED and device.partitioned:
        return _Why(Level.NOTE, f"{reason}, or not while MIG is on", _NO_ACTION)
    if reason in _REASONS:
        return _REASONS[reason]
    if field.is_profiled and readings.profiling is not ProfilingState.ACTIVE:
        cause = f"profiling is {readings.profiling or 'off'}"
        return _Why(Level.NOTE, cause, "see the findings on profiling")
    if field.name == catalogue.LAST_XID and not reason:
        if device.slice and not device.slice.placement:
            return _REASONS[NO_PERMISSION]
        return _Why(Level.NOTE, "NVML is not delivering XID events now", _WAIT)
    if not reason:
        return _Why(Level.NOTE, "they have not been read yet", _WAIT)
    if reason in (sample.DCGM_FALSE_ACTIVITY, sample.DCGM_STUCK):
        return _Why(Level.NOTE, reason, _DCGM_BUG)
    if reason.startswith((sample.NVML_ERROR, sample.DCGM_GIVES)):
        return _Why(Level.PROBLEM, reason, _REPORT)
    return _Why(Level.NOTE, reason, _NO_ACTION)


def _out_of_scope(counter: Counter, device: Device, selector: Selector) -> _Why:
    scope = counter.field.scope
    if device.partitioned is None:
        return _Why(Level.NOTE, "the GPU's MIG mode is unknown", "see the findings on the GPUs")
    if device.slice and scope.covers(Role.MIG_PARENT):
        if not selector.watches_board(device.gpu):
            return _Why(Level.NOTE, "they belong to the GPU, which is not watched", _WIDEN)
        return _Why(Level.OK, "they belong to the GPU, and are served there")
    if scope.covers(Role.SLICE):
        if not (selector.all_slices or device.gpu.uuid in selector.whole_gpus):
            return _Why(Level.NOTE, "they belong to the slices, and not all are watched", _WIDEN)
        return _Why(Level.OK, "they belong to the slices, and are served there")
    remedy = "for activity, use DCGM_FI_PROF_GR_ENGINE_ACTIVE"
    return _Why(Level.NOTE, "the driver does not measure them while MIG is on", remedy)


def about_profiling(view: AgentView) -> Iterator[Finding]:
    groups = defaultdict(list)
    for device in view.snapshot.devices:
        if state := device.readings.profiling:
            groups[state, device.readings.profiling_problem].append(device)
    for (state, problem), devices in groups.items():
        text = f"profiling is {state} on {titles(devices)}" + (f": {problem}" if problem else "")
        if state is ProfilingState.ACTIVE:
            yield Finding(Level.OK, Area.PROFILING, text)
        elif state is ProfilingState.WARMING:
            yield Finding(Level.NOTE, Area.PROFILING, text, _WAIT)
        elif state is ProfilingState.FAILING:
            remedy = f"the agent keeps trying; {SEE_LOG}. It always fails on a fractional vGPU"
            yield finding_of(Level.PROBLEM, Area.PROFILING, text, remedy)
        else:
            yield finding_of(Level.NOTE, Area.PROFILING, text, _way_to_profile(view, problem))


def _way_to_profile(view: AgentView, problem: str) -> str:
    if problem != NO_GPM:
        return "use the slices' own values, or a whole GPU's utilisation"
    if not view.status.from_agent:
        return "for data-centre GPUs, install DCGM and start the agent, which profiles through it"
    if view.settings.dcgm == "off":
        return "for data-centre GPUs, install DCGM and leave out --dcgm off"
    return "for data-centre GPUs, install DCGM or give --dcgm-engine, and restart the agent"
