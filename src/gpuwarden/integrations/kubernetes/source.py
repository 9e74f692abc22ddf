"""Kubernetes as one source of owners. Each of its parts starts only once it is needed."""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpuwarden.base.threads import SerialIO, explain_file_fault, is_file_fault
from gpuwarden.integrations import Context
from gpuwarden.integrations.kubernetes import resource_slices
from gpuwarden.integrations.kubernetes.claim_status import ClaimStatuses
from gpuwarden.integrations.kubernetes.findings import about_resource_claims
from gpuwarden.integrations.kubernetes.pods import PodReplacements, watch_pods
from gpuwarden.integrations.kubernetes.resolver import KubeletResolver
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import KubernetesState, Pod
from gpuwarden.integrations.kubernetes.watch import Watch
from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.owners import KUBELET
from gpuwarden.model.snapshot import Snapshot, SourceStatus
from gpuwarden.model.usage import Run, UsageRecord
from gpuwarden.owners.inventory import Inventory
from gpuwarden.owners.resolver import ProcessView, Resolver
from gpuwarden.owners.source import OwnerSource, Unused

if TYPE_CHECKING:
    from gpuwarden.integrations.kubernetes.kubelet import Kubelet
    from gpuwarden.integrations.kubernetes.pod_runs import PodRuns

log = logging.getLogger(__name__)

# How long the last ResourceSlices stay valid after their watch has failed.
_SLICES_KEPT_FOR = 60.0
SEARCH_TIMEOUT = 1.0
# How long the counting of usage waits for the first list of pods.
_FIRST_PODS_TIMEOUT = 10.0


class KubernetesSource(OwnerSource):
    """Follows the kubelet and the API server, and calls `changed` when their state changes."""

    name = KUBELET

    def __init__(self, settings: KubernetesSettings, context: Context) -> None:
        self._settings = settings
        self._context = context
        self._files = SerialIO(SEARCH_TIMEOUT)
        # Why it is unknown whether there is a kubelet.
        self._search_problem = ""
        self._kubelet: Kubelet | None = None
        self._pods: Watch[Pod] | None = None
        self._replacements = PodReplacements()
        self._known_pods: tuple[Pod, ...] = ()
        self._slices: Watch[resource_slices.ResourceSlice] | None = None
        self._statuses = ClaimStatuses(context.changed)
        # Only while usage is counted with pod metadata.
        self._runs: PodRuns | None = None
        self._pods_awaited_until = -math.inf
        # Of the last cycle.
        self._resolver: KubeletResolver | None = None

    async def confirm(self, moment: float, timeout: float) -> None:
        """Wait for the kubelet's answer. This also finds a kubelet that was not there before."""
        if self._kubelet is None and (socket := self._settings.socket):
            is_there = self._settings.socket_is_configured or await self._search(socket)
            if is_there and self._kubelet is None:  # another caller may have been faster
                self._start(socket)
        deadline = time.monotonic() + timeout
        if self._kubelet:
            await self._kubelet.confirm(moment, timeout)
        await self._statuses.confirm(deadline - time.monotonic())

    def resolve(
        self, inventory: Inventory, processes: ProcessView, earlier: Sequence[Resolver]
    ) -> Resolver | None:
        if (state := self.state()) is None:
            return None
        now, last = self._context.clock(), self._resolver
        self._resolver = resolver = KubeletResolver(inventory, state, processes, now, last)
        if self._settings.node_name_from_pod:
            resolver.name_after_pods()
        return resolver

    def state(self) -> KubernetesState | None:
        """Return all that Kubernetes has reported so far, or None on a node without a kubelet."""
        if self._kubelet is None:
            return KubernetesState() if self._search_problem else None
        return KubernetesState(
            listing=self._kubelet.listing,
            kubelet_up=self._kubelet.up,
            slice_uuids=self._slice_uuids(),
            status_uuids=self._statuses.uuids,
            admin_access=self._statuses.admin_access,
            access_pending=self._statuses.pending(),
            pods=(*self._known_pods, *(self._runs.just_deleted() if self._runs else ())),
            pods_true_until=self._pods.true_until if self._pods else -math.inf,
        )

    def statuses(self) -> tuple[SourceStatus, ...]:
        if self._kubelet is None and self._search_problem:
            return (SourceStatus(KUBELET, False, self._search_problem, None),)
        found = [part.status() for part in (self._kubelet, self._pods) if part]
        if self._slices and (status := self._slices.status()):
            # Names alone resolve most claims, so the source is not down without this right.
            found.append(replace(status, declined=self._slices.refused))
        return tuple(status for status in found if status)

    def is_current(self) -> bool:
        # Without its UID, a new pod would be taken for an earlier agent's pod of the same name.
        has_answered = self._pods is not None and self._pods.status() is not None
        is_late = self._context.clock() >= self._pods_awaited_until
        return super().is_current() and (has_answered or is_late)

    def follow_runs(self, since: float | None, running: Sequence[UsageRecord]) -> None:
        if self._settings.watch_pods:
            from gpuwarden.integrations.kubernetes.pod_runs import PodRuns

            self._runs = PodRuns(since, running, self._context.clock, time.time)
            self._runs.take(self._known_pods)
            self._pods_awaited_until = self._context.clock() + _FIRST_PODS_TIMEOUT

    def runs(self) -> Iterable[Run]:
        if not (self._runs and self._kubelet and self._resolver and (state := self.state())):
            return ()
        self._kubelet.wants_offers = self._runs.wants_offers
        return self._runs.runs(state, self._resolver.inventory, self._kubelet.offers)

    def is_starting(self, snapshot: Snapshot) -> bool:
        awaited = {KUBELET, "pods"} if self._settings.watch_pods else {KUBELET}
        return self.state() is not None and not awaited <= {each.name for each in snapshot.sources}

    def unused(self) -> Unused | None:
        if self.state():
            return None
        if (socket := self._settings.socket) is None:
            if self._settings.is_off_by_default:
                cause = "pods are not shown, since a simulated machine leaves the kubelet alone"
                return Unused(cause, "give --kubelet-socket PATH")
            return Unused("pods are not shown, since that is off", "omit --kubelet-socket off")
        return Unused(
            f"pods are not shown, since {socket} does not exist",
            "under Kubernetes, mount that socket's folder or give --kubelet-socket",
        )

    async def findings(self) -> list[Finding]:
        """Tell `doctor` what the kubelet and the API server have not reported."""
        state, found = self.state(), []
        if state and KUBELET not in {each.name for each in self.statuses()}:
            text = "the kubelet has not answered yet"
            found.append(Finding(Level.NOTE, Area.SOURCES, text, "try again in 5 s"))
        if self._statuses.problem:
            text = f"the agent cannot read the status of ResourceClaims: {self._statuses.problem}"
            found.append(finding_of(Level.NOTE, Area.SOURCES, text, "check the API server"))
        if state and not self._settings.is_demo:
            found += about_resource_claims(state, has_api=self._settings.has_api)
        return found

    async def _search(self, socket: Path) -> bool:
        """Whether the socket may be there. Only root can tell, and others should learn that."""
        try:
            await self._files.run(socket.stat)
        except OSError as error:
            self._search_problem = explain_file_fault(socket, error) if is_file_fault(error) else ""
            return isinstance(error, PermissionError)
        self._search_problem = ""
        return True

    def _start(self, socket: Path) -> None:
        # Imported here, since gRPC takes 4 MiB that a node without a kubelet does not need.
        from gpuwarden.integrations.kubernetes.kubelet import Kubelet

        log.info("owners come from the kubelet at %s", socket)
        self._kubelet = Kubelet(socket, self._kubelet_changed)
        self._context.tasks.supervise(KUBELET, self._kubelet.run, self._kubelet.mark_down)
        if (settings := self._settings).watch_pods:
            self._pods = watch_pods(settings.node, settings.pod_labels, self._pods_changed)
            self._supervise(self._pods)

    def _supervise(self, watch: Watch[Any]) -> None:
        run = partial(watch.run, self._settings.kubeconfig)
        self._context.tasks.supervise(watch.name, run, watch.mark_down)

    def _pods_changed(self) -> None:
        assert self._kubelet
        assert self._pods
        listed = self._kubelet.listing.pods if self._kubelet.listing else ()
        self._known_pods = self._replacements.mark(self._pods.items.values(), listed)
        if self._runs:
            self._runs.take(self._known_pods)
        self._context.changed()

    def _kubelet_changed(self) -> None:
        settings, listing = self._settings, self._kubelet and self._kubelet.listing
        dra = listing.dra_devices() if listing and settings.has_api else set()
        if dra and self._slices is None:
            self._slices = resource_slices.watch_slices(settings.node, self._context.changed)
            self._supervise(self._slices)
            read_claims = partial(self._statuses.run, settings.kubeconfig)
            self._context.tasks.supervise("resourceclaims", read_claims)
        self._statuses.want(dra)
        self._context.changed()

    def _slice_uuids(self) -> dict[tuple[str, str], str]:
        if not self._slices or time.monotonic() - self._slices.true_until > _SLICES_KEPT_FOR:
            return {}
        return resource_slices.published_uuids(self._slices.items.values())
