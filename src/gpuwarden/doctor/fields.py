"""Findings about why a configured field is absent from a device, and about profiling."""

from collections import defaultdict
from collections.abc import Iterator

from gpuwarden.agent.settings import Settings
from gpuwarden.agent.view import AgentView
from gpuwarden.model import absent_values, catalogue
from gpuwarden.model.absent_values import NO_ACTION, WAIT, WIDEN, Why, way_to_profile, why_absent
from gpuwarden.model.counters import Counter
from gpuwarden.model.counters_csv import SKIPPED
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.field import Role
from gpuwarden.model.sample import NO_PERMISSION
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device, titles


def about_fields(view: AgentView) -> Iterator[Finding]:
    """Explain each absent field, grouped by its cause and by the devices that lack it."""
    settings, devices = view.settings, view.snapshot.devices
    yield from map(_about_warning, settings.warnings)
    if down := [each for each in devices if not each.up]:
        text = f"no field has a value on these devices, because they are down: {titles(down)}"
        yield Finding(Level.NOTE, Area.FIELDS, text, "see the findings on the driver and the GPUs")
    lacking: dict[tuple[Why, tuple[str, ...]], list[Device]] = defaultdict(list)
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
    return finding_of(level, Area.FIELDS, warning, NO_ACTION)


def _why_absent(counter: Counter, device: Device, settings: Settings) -> Why | None:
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
    if reason in absent_values.REASONS:
        return why_absent(reason, is_partitioned=device.partitioned)
    if field.is_profiled and readings.profiling is not ProfilingState.ACTIVE:
        cause = f"profiling is {readings.profiling or 'off'}"
        return Why(Level.NOTE, cause, "see the findings on profiling")
    if field.name == catalogue.LAST_XID and not reason:
        if device.slice and not device.slice.placement:
            return absent_values.REASONS[NO_PERMISSION]
        return Why(Level.NOTE, "NVML is not delivering XID events now", WAIT)
    return why_absent(reason, is_partitioned=device.partitioned)


def _out_of_scope(counter: Counter, device: Device, selector: Selector) -> Why:
    scope = counter.field.scope
    if device.partitioned is None:
        return Why(Level.NOTE, "the GPU's MIG mode is unknown", "see the findings on the GPUs")
    if device.slice and scope.covers(Role.MIG_PARENT):
        if not selector.watches_board(device.gpu):
            return absent_values.GPU_NOT_WATCHED
        return Why(Level.OK, "they belong to the GPU, and are served there")
    if scope.covers(Role.SLICE):
        if not (selector.all_slices or device.gpu.uuid in selector.whole_gpus):
            return Why(Level.NOTE, "they belong to the slices, and not all are watched", WIDEN)
        return Why(Level.OK, "they belong to the slices, and are served there")
    remedy = "for activity, use DCGM_FI_PROF_GR_ENGINE_ACTIVE"
    return Why(Level.NOTE, "the driver does not measure them while MIG is on", remedy)


def about_profiling(view: AgentView) -> Iterator[Finding]:
    """Give the state of profiling, with one finding for all devices that share it."""
    groups = defaultdict(list)
    for device in view.snapshot.devices:
        if state := device.readings.profiling:
            groups[state, device.readings.profiling_problem].append(device)
    for (state, problem), devices in groups.items():
        text = f"profiling is {state} on {titles(devices)}" + (f": {problem}" if problem else "")
        if state is ProfilingState.ACTIVE:
            yield Finding(Level.OK, Area.PROFILING, text)
            continue
        has_agent, is_dcgm_off = view.status.from_agent, view.settings.dcgm == "off"
        remedy = way_to_profile(state, problem, has_agent=has_agent, is_dcgm_off=is_dcgm_off)
        level = Level.PROBLEM if state is ProfilingState.FAILING else Level.NOTE
        yield finding_of(level, Area.PROFILING, text, remedy)
