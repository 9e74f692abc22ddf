"""Each allocation that has no owner series, and how far it could be followed."""

from collections.abc import Iterator

from gpuwarden.agent.core import Agent
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.owners import Unresolved


def about_claims(agent: Agent) -> Iterator[Finding]:
    snapshot = agent.snapshot
    if snapshot.unresolved and not any(map(snapshot.unresolved_count, snapshot.unresolved)):
        held = sum(bool(device.allocated) for device in snapshot.devices)
        yield Finding(Level.OK, Area.CLAIMS, f"every claim has its device; devices held: {held}")
    for resolver in agent.owners.last.resolvers:
        for allocation, reason in resolver.unresolved.items():
            level = Level.NOTE if reason == Unresolved.UNCONFIRMED else Level.PROBLEM
            why = finding_of(level, Area.CLAIMS, resolver.remedy(reason), "see the steps")
            text = f"the owner of {allocation} is not shown ({resolver.source}, {reason})"
            steps = (*resolver.explain(allocation), f"so {why.text}")
            yield Finding(level, Area.CLAIMS, text, why.remedy, steps)
