"""Explains what is missing on this node, and what to do about it."""

import asyncio

from gpuwarden.agent.core import Agent
from gpuwarden.doctor import claims, driver, fields, sources, users
from gpuwarden.doctor.bundle import bundle_of
from gpuwarden.doctor.container import about_container
from gpuwarden.model.control import Diagnosed
from gpuwarden.model.diagnosis import Area, Finding, Level
from gpuwarden.model.status import NodeStatus


async def examine(agent: Agent, status: NodeStatus, with_bundle: bool) -> Diagnosed:
    opened, withheld, *added = await asyncio.gather(
        users.about_users(agent, status),
        about_container(agent),
        *(each() for each in agent.parts.findings),
    )
    findings = list(opened)
    if problem := agent.cycle.stall():
        findings.append(Finding(Level.PROBLEM, Area.DRIVER, problem, "restart the agent"))
    else:
        findings += (
            *driver.about_driver(agent),
            *driver.about_rights(agent),
            *withheld,
            *driver.about_gpus(agent),
            *fields.about_fields(agent),
            *fields.about_profiling(agent, status),
            *sources.about_sources(agent),
            *claims.about_claims(agent),
            *(finding for each in added for finding in each),
        )
    findings.sort(key=lambda finding: list(Area).index(finding.area))
    if not with_bundle:
        return Diagnosed(tuple(findings))
    return Diagnosed(tuple(findings), await bundle_of(agent, status, findings))
