"""Explains what is missing on this node, and what to do about it."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from itertools import chain

from gpuwarden.agent import notices
from gpuwarden.agent.view import AgentView
from gpuwarden.doctor import driver, fields, health, users
from gpuwarden.doctor.bundle import bundle_of
from gpuwarden.model.control import Diagnosed
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of, from_notices
from gpuwarden.model.owners import Unresolved
from gpuwarden.owners.source import Unused


async def examine(view: AgentView, with_bundle: bool) -> Diagnosed:
    """Collect the findings of all areas, and the bundle for a bug report if it is asked for."""
    if view.stall:
        findings = [Finding(Level.PROBLEM, Area.DRIVER, view.stall, "restart the agent")]
        findings += await users.about_users(view)
    else:
        findings = [
            *driver.about_driver(view),
            *driver.about_rights(view),
            *health.about_node(view),
            *health.about_gpus(view),
            *fields.about_fields(view),
            *fields.about_profiling(view),
            *about_sources(view),
            *health.about_kernel_log(view),
            *about_allocations(view),
        ]
        slow = (each() for each in view.integration_findings)
        findings += chain(
            *await asyncio.gather(users.about_users(view), driver.about_container(view), *slow)
        )
    findings.sort(key=lambda finding: list(Area).index(finding.area))
    return Diagnosed(tuple(findings), await bundle_of(view, findings) if with_bundle else None)


def about_sources(view: AgentView) -> Iterator[Finding]:
    """Name the sources that work, those that are down, and those that are not in use."""
    snapshot = view.snapshot
    if working := [each.name for each in snapshot.sources if each.up]:
        yield Finding(Level.OK, Area.SOURCES, f"these sources work: {', '.join(working)}")
    for source in snapshot.sources:
        if source is not snapshot.driver or source.up:  # the driver has a finding of its own
            yield from from_notices(Area.SOURCES, notices.about_source(source))
    for resolver in view.resolvers:
        yield from from_notices(Area.SOURCES, resolver.notices())
    unused_sources: Sequence[Unused] = view.unused_sources
    if _has_no_scheduler(view):
        text = "no scheduler was found on this machine, so no device counts as allocated or free"
        yield Finding(Level.OK, Area.SOURCES, text)
        unused_sources = [each for each in unused_sources if not each.is_scheduler]
    for unused in unused_sources:
        # Most nodes have one scheduler, so the lack of the others needs no remedy.
        if view.resolvers and unused.is_scheduler:
            yield Finding(Level.OK, Area.SOURCES, unused.cause)
        else:
            yield Finding(Level.NOTE, Area.SOURCES, unused.cause, unused.remedy)


def _has_no_scheduler(view: AgentView) -> bool:
    """Whether this is a machine such as a lab's, where advice about schedulers would mislead."""
    if view.resolvers or "KUBERNETES_SERVICE_HOST" in os.environ:
        return False
    # A simulated machine does not look for one, so only its users can tell.
    return not view.settings.simulation or any(each.host_owners for each in view.snapshot.devices)


def about_allocations(view: AgentView) -> Iterator[Finding]:
    """Show how far the agent got in matching each unresolved allocation to a device."""
    snapshot = view.snapshot
    if snapshot.unresolved and not any(map(snapshot.unresolved_count, snapshot.unresolved)):
        held = sum(bool(device.allocated) for device in snapshot.devices)
        text = f"the agent has matched every allocation to a device (allocated devices: {held})"
        yield Finding(Level.OK, Area.CLAIMS, text)
    for resolver in view.resolvers:
        for allocation, reason in resolver.unresolved.items():
            level = Level.NOTE if reason == Unresolved.UNCONFIRMED else Level.PROBLEM
            why = finding_of(level, Area.CLAIMS, resolver.remedy(reason), "see the list above")
            text = f"the owner of {allocation} is not shown ({resolver.source}, {reason})"
            steps = (*resolver.explain(allocation), f"so {why.text}")
            yield Finding(level, Area.CLAIMS, text, why.remedy, steps)
