"""Each source: those that work, those that fail, and those that are not in use."""

from collections.abc import Iterator

from gpuwarden.agent import notices
from gpuwarden.agent.core import Agent
from gpuwarden.doctor.wording import from_notices
from gpuwarden.model.diagnosis import Area, Finding, Level


def about_sources(agent: Agent) -> Iterator[Finding]:
    snapshot, resolvers = agent.snapshot, agent.owners.last.resolvers
    if working := [each.name for each in snapshot.sources if each.up]:
        yield Finding(Level.OK, Area.SOURCES, f"working: {', '.join(working)}")
    for source in snapshot.sources:
        if source is not snapshot.driver or source.up:  # the driver has a finding of its own
            yield from from_notices(Area.SOURCES, notices.about_source(source))
    for resolver in resolvers:
        yield from from_notices(Area.SOURCES, resolver.notices())
    for unused in filter(None, (each.unused() for each in agent.owners.sources)):
        # Most nodes have one scheduler, so the lack of the others needs no remedy.
        if resolvers:
            yield Finding(Level.OK, Area.SOURCES, unused.cause)
        else:
            yield Finding(Level.NOTE, Area.SOURCES, unused.cause, unused.remedy)
    if not agent.settings.kernel_log:
        text = "the kernel log is not read, so XIDs are missed while no worker listens"
        remedy = "give --kernel-log, or the chart's kernelLog.enabled"
        yield Finding(Level.NOTE, Area.SOURCES, text, remedy)
