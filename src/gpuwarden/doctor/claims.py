"""Each claim that has no owner series, step by step, and claims with admin access."""

from collections import defaultdict
from collections.abc import Iterator

from gpuwarden.agent.core import Agent
from gpuwarden.agent.notices import CLAIM_REMEDIES
from gpuwarden.integrations.kubernetes.state import DraDevice, KubernetesState
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.owners import Unresolved
from gpuwarden.owners.explain import trail

_OTHERWISE = {
    Unresolved.UNCONFIRMED: (
        "it is newer than the device's last reading, or its source is down; wait for the next "
        "cycle, and see the findings on the sources"
    ),
    Unresolved.NO_MAP: "the order of Slurm's devices is unknown; see the findings on the sources",
}


def about_claims(agent: Agent) -> Iterator[Finding]:
    snapshot = agent.cycle.snapshot
    if snapshot.unresolved and not any(snapshot.unresolved.values()):
        held = sum(bool(device.allocated) for device in snapshot.devices)
        yield Finding(Level.OK, Area.CLAIMS, f"every claim has its device; devices held: {held}")
    if (evidence := agent.sources.said().kubernetes) and not agent.settings.demo:
        yield from _about_admin_access(evidence)
    for resolver in agent.cycle.resolvers:
        for named, reason in resolver.unresolved.items():
            name = named if isinstance(named, str) else named.name
            level = Level.NOTE if reason is Unresolved.UNCONFIRMED else Level.PROBLEM
            why = CLAIM_REMEDIES[resolver.source].get(reason) or _OTHERWISE[reason]
            verdict = finding_of(level, Area.CLAIMS, why, "see the steps")
            text = f"the owner of {name} is not shown ({resolver.source}, {reason})"
            steps = (*trail(resolver, named), f"so {verdict.text}")
            yield Finding(level, Area.CLAIMS, text, verdict.remedy, steps)


def _about_admin_access(evidence: KubernetesState) -> Iterator[Finding]:
    listed = (claim.device for claim in (evidence.listing.since if evidence.listing else ()))
    devices = {each for each in listed if isinstance(each, DraDevice)}
    if admins := {_claim_of(each) for each in devices if evidence.admin_access.get(each)}:
        text = f"claims with admin access, which make no owner: {', '.join(sorted(admins))}"
        yield Finding(Level.OK, Area.CLAIMS, text)
    unread = devices - evidence.admin_access.keys() - evidence.access_pending
    if not unread:
        return
    claims_on = defaultdict(set)
    for each in devices:
        if not evidence.admin_access.get(each):
            claims_on[each.name].add(_claim_of(each))
    # Unless the driver shares devices among claims, a second claim on one has admin access.
    steps = tuple(
        f"{name} is in several claims, so one probably has it: {', '.join(sorted(claims_on[name]))}"
        for name in sorted({each.name for each in unread})
        if len(claims_on[name]) > 1
    )
    text = (
        "ResourceClaims cannot be read, so any with adminAccess, such as the GPU Operator's, "
        "count as owners: their GPUs are never free, and tenants are billed only a share"
    )
    remedy = (
        "set the chart's dra.enabled, or give the agent the API server and get on resourceclaims"
    )
    yield Finding(Level.PROBLEM if steps else Level.NOTE, Area.CLAIMS, text, remedy, steps)


def _claim_of(device: DraDevice) -> str:
    return f"{device.claim_namespace}/{device.claim_name}"
