"""Explains what is missing on this node, and what to do about it."""

import asyncio

from gpuwarden.agent.core import Agent
from gpuwarden.doctor import claims, driver, fields, sources, users
from gpuwarden.doctor.cluster_rights import about_cluster_rights
from gpuwarden.doctor.container import about_container
from gpuwarden.model.control import Diagnosed
from gpuwarden.model.diagnosis import Area, Finding, Level


async def examine(agent: Agent, *, with_bundle: bool) -> Diagnosed:
    opened, rights, withheld = await asyncio.gather(
        users.about_users(agent), about_cluster_rights(agent), about_container(agent)
    )
    findings = list(opened)
    if problem := agent.cycle.stall():
        findings.append(Finding(Level.PROBLEM, Area.DRIVER, problem, "restart the agent"))
    else:
        findings += (
            *driver.about_driver(agent),
            *driver.about_rights(agent),
            *withheld,
            *rights,
            *driver.about_gpus(agent),
            *fields.about_fields(agent),
            *fields.about_profiling(agent),
            *sources.about_sources(agent),
            *claims.about_claims(agent),
        )
    findings.sort(key=lambda finding: list(Area).index(finding.area))
    if not with_bundle:
        return Diagnosed(tuple(findings))
    from gpuwarden.doctor.bundle import bundle_of

    return Diagnosed(tuple(findings), await bundle_of(agent, findings))
