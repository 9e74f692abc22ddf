"""Explains what is missing on this node, and what to do about it."""

import asyncio
from itertools import chain

from gpuwarden.agent.view import AgentView
from gpuwarden.doctor import container, driver, fields, sources, users
from gpuwarden.doctor.bundle import bundle_of
from gpuwarden.model.control import Diagnosed
from gpuwarden.model.diagnosis import Area, Finding, Level


async def examine(view: AgentView, with_bundle: bool) -> Diagnosed:
    """Collect the findings of all areas, and the bundle for a bug report if it is asked for."""
    if view.stall:
        findings = [Finding(Level.PROBLEM, Area.DRIVER, view.stall, "restart the agent")]
        findings += await users.about_users(view)
    else:
        findings = [
            *driver.about_driver(view),
            *driver.about_rights(view),
            *driver.about_gpus(view),
            *fields.about_fields(view),
            *fields.about_profiling(view),
            *sources.about_sources(view),
            *sources.about_allocations(view),
        ]
        slow = (each() for each in view.integration_findings)
        findings += chain(
            *await asyncio.gather(users.about_users(view), container.about_container(view), *slow)
        )
    findings.sort(key=lambda finding: list(Area).index(finding.area))
    return Diagnosed(tuple(findings), await bundle_of(view, findings) if with_bundle else None)
