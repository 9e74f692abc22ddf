"""Why a configured field is absent from a device, and how each device's profiling stands."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpuwarden.agent.core import Agent
from gpuwarden.agent.settings import Settings
from gpuwarden.doctor.wording import SEE_LOG, titles
from gpuwarden.model import catalogue
from gpuwarden.model.counters import Counter
from gpuwarden.model.counters_csv import SKIPPED
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.field import Role
from gpuwarden.model.notices import MORE_RIGHTS
from gpuwarden.model.sample import NO_GPM, NO_PERMISSION, NOT_SUPPORTED
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device
from gpuwarden.model.status import NodeStatus
from gpuwarden.model.units import Drop


class _Why(NamedTuple):
    level: Level
    cause: str
    remedy: str = ""


_WAIT = "wait for the next cycle or two"
_REPORT = "if it lasts, send a bug report with 'gpuwarden doctor --bundle FILE'"
_UNBELIEVABLE = _Why(Level.PROBLEM, "the driver's answer cannot be true", _REPORT)
_NO_BASELINE = _Why(Level.NOTE, "it takes two readings in a row, of one owner", _WAIT)
_REASONS = {
    NOT_SUPPORTED: _Why(Level.NOTE, NOT_SUPPORTED, "do without it, or try a newer driver"),
    NO_PERMISSION: _Why(Level.NOTE, NO_PERMISSION, f"it comes {MORE_RIGHTS}"),
    Drop.NO_BASELINE: _NO_BASELINE,
    Drop.SENTINEL: _Why(Level.NOTE, "the driver marks it as not available", "do without it"),
    Drop.NOT_FINITE: _UNBELIEVABLE,
    Drop.OUT_OF_RANGE: _UNBELIEVABLE,
    Drop.STALE: _Why(Level.PROBLEM, "DCGM has no fresh value", "restart DCGM's engine"),
}
_WIDEN = "widen --devices"
_SEE_PROFILING = "see the finding on its profiling"


def about_fields(agent: Agent) -> Iterator[Finding]:
    settings, devices = agent.cycle.settings, agent.cycle.snapshot.devices
    yield from map(_about_warning, settings.warnings)
    if down := [each for each in devices if not each.up]:
        text = f"no field has a value while these are down: {titles(down)}"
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
        text = f"{len(counters)} fields are configured, and give {served} values"
        yield Finding(Level.OK, Area.FIELDS, text)
    for (why, fields), bearers in lacking.items():
        text = f"absent from {titles(bearers)} ({why.cause}): {', '.join(fields)}"
        yield Finding(why.level, Area.FIELDS, text, why.remedy)


def _about_warning(warning: str) -> Finding:
    if warning.endswith(SKIPPED):
        remedy = "correct or remove that row"
        return Finding(Level.PROBLEM, Area.FIELDS, warning.removesuffix(SKIPPED), remedy)
    # Only what the operator can mend comes with a remedy.
    level = Level.PROBLEM if "; " in warning else Level.NOTE
    return finding_of(level, Area.FIELDS, warning, "do without it")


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
        return _Why(Level.NOTE, f"{reason}, or not under MIG", "do without it")
    if reason in _REASONS:
        return _REASONS[reason]
    if field.is_profiled and readings.profiling is not ProfilingState.ACTIVE:
        return _Why(Level.NOTE, f"profiling is {readings.profiling or 'off'}", _SEE_PROFILING)
    if field.name == catalogue.LAST_XID and not reason:
        if device.slice and not device.slice.placement:
            return _REASONS[NO_PERMISSION]
        return _Why(Level.NOTE, "NVML's events are interrupted", _WAIT)
    if not reason:
        return _Why(Level.NOTE, "it has not been read yet", _WAIT)
    if reason.startswith(("DCGM reports activity", "DCGM's value is stuck")):
        return _Why(Level.NOTE, reason, "a known fault of DCGM; if it lasts, restart its engine")
    if reason.startswith(("NVML error", "DCGM gives")):
        return _Why(Level.PROBLEM, reason, _REPORT)
    return _Why(Level.NOTE, reason, "do without it")


def _out_of_scope(counter: Counter, device: Device, selector: Selector) -> _Why:
    scope = counter.field.scope
    if device.partitioned is None:
        return _Why(Level.NOTE, "its MIG mode is unknown", "see the findings on the GPUs")
    if device.slice and scope.covers(Role.MIG_PARENT):
        if not selector.watches_board(device.gpu):
            return _Why(Level.NOTE, "these are the board's, which is not watched", _WIDEN)
        return _Why(Level.OK, "these are the board's, and stand once, on the GPU")
    if scope.covers(Role.SLICE):
        if not (selector.all_slices or device.gpu.uuid in selector.whole_gpus):
            return _Why(Level.NOTE, "these are its slices', and not all are watched", _WIDEN)
        return _Why(Level.OK, "a partitioned GPU has these on its slices")
    remedy = "for activity, use DCGM_FI_PROF_GR_ENGINE_ACTIVE"
    return _Why(Level.NOTE, "the driver does not measure these under MIG", remedy)


def about_profiling(agent: Agent, status: NodeStatus) -> Iterator[Finding]:
    groups = defaultdict(list)
    for device in agent.cycle.snapshot.devices:
        if state := device.readings.profiling:
            groups[state, device.readings.profiling_problem].append(device)
    for (state, problem), devices in groups.items():
        text = f"{state} on {titles(devices)}" + f": {problem}" * bool(problem)
        if state is ProfilingState.ACTIVE:
            yield Finding(Level.OK, Area.PROFILING, text)
        elif state is ProfilingState.WARMING:
            yield Finding(Level.NOTE, Area.PROFILING, text, _WAIT)
        elif state is ProfilingState.FAILING:
            remedy = f"it is tried again at intervals; {SEE_LOG}. Fractional vGPUs always fail"
            yield finding_of(Level.PROBLEM, Area.PROFILING, text, remedy)
        else:
            yield finding_of(
                Level.NOTE, Area.PROFILING, text, _way_to_profile(agent, status, problem)
            )


def _way_to_profile(agent: Agent, status: NodeStatus, problem: str) -> str:
    if problem != NO_GPM:
        return "use the slices' own values, or a whole GPU's utilisation"
    if not status.from_agent:
        return "a running agent profiles data-centre GPUs through DCGM, where that is installed"
    if agent.settings.dcgm == "off":
        return "for data-centre GPUs, install DCGM and leave out --dcgm off"
    return "for data-centre GPUs, install DCGM or give --dcgm-engine, and restart the agent"
