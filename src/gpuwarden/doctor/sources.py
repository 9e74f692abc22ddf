"""Each source: those that work, those that fail, and those that are not in use."""

from collections.abc import Iterator

from gpuwarden.agent import notices
from gpuwarden.agent.core import Agent
from gpuwarden.doctor.wording import from_notices
from gpuwarden.integrations.kubernetes.state import DraDevice
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.owners import KUBELET, SLURM


def about_sources(agent: Agent) -> Iterator[Finding]:
    snapshot = agent.cycle.snapshot
    if working := [each.name for each in snapshot.sources if each.up]:
        yield Finding(Level.OK, Area.SOURCES, f"working: {', '.join(working)}")
    for number, source in enumerate(snapshot.sources):
        if number or source.up:  # the first is the driver, which has its own finding
            yield from from_notices(Area.SOURCES, notices.about_source(source))
    yield from from_notices(Area.SOURCES, notices.about_slurm(snapshot.slurm))
    yield from _about_the_api_server(agent)
    yield from _about_the_unused(agent, {each.name for each in snapshot.sources})


def _about_the_api_server(agent: Agent) -> Iterator[Finding]:
    evidence = agent.sources.said().kubernetes
    claims = evidence.listing.since if evidence and evidence.listing else ()
    if problem := agent.sources.kubernetes.claim_status_problem:
        text = f"the status of ResourceClaims is not used: {problem}"
        yield finding_of(Level.NOTE, Area.SOURCES, text, "check the API server")
    if not (agent.settings.kubernetes.has_api or agent.settings.demo) and any(
        isinstance(claim.device, DraDevice) for claim in claims
    ):
        text = "without the API server, DRA devices are matched by their names alone"
        remedy = "should a claim stay unresolved, give --kubeconfig or a service account"
        yield Finding(Level.NOTE, Area.SOURCES, text, remedy)


def _about_the_unused(agent: Agent, heard: set[str]) -> Iterator[Finding]:
    settings, said = agent.settings, agent.sources.said()
    # Most nodes have one scheduler, and the lack of the other is no news.
    level = Level.OK if any(said) else Level.NOTE

    def unused(text: str, remedy: str) -> Finding:
        return Finding(level, Area.SOURCES, text, remedy if level is Level.NOTE else "")

    is_simulated = settings.simulation is not None and not settings.demo
    off = "a simulated machine does that only when asked" if is_simulated else "that is turned off"
    if said.kubernetes and KUBELET not in heard:
        text = "the kubelet has not answered yet"
        yield Finding(Level.NOTE, Area.SOURCES, text, "ask again in 5 s")
    elif settings.kubernetes.socket is None:
        remedy = "give --kubelet-socket PATH" if is_simulated else "omit --kubelet-socket off"
        yield unused(f"pods are not named: {off}", remedy)
    elif not said.kubernetes:
        yield unused(
            f"pods are not named: there is no {settings.kubernetes.socket}",
            "under Kubernetes, mount that socket's folder or give --kubelet-socket",
        )
    if settings.slurm is None:
        yield unused(f"Slurm's jobs are not named: {off}", "give --slurm auto")
    elif SLURM not in heard:
        yield unused(
            "Slurm's jobs are not named: neither slurmd nor a job's cgroup was found",
            "under Slurm, run on the host or give --host-root",
        )
    if not settings.kernel_log:
        text = "the kernel log is not read, so XIDs are missed while no worker listens"
        remedy = "give --kernel-log, or the chart's kernelLog.enabled"
        yield Finding(Level.NOTE, Area.SOURCES, text, remedy)
