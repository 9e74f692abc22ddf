"""One pause of the GPU Operator's clients: sets their labels, and watches their pods go."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.gpu_operator import labels
from gpuwarden.integrations.kubernetes.gpu_operator.labels import (
    DISCOVERY,
    DRA_DRIVER,
    PAUSED,
    PLUGIN,
)
from gpuwarden.integrations.kubernetes.gpu_operator.pods import ClientPod, ClientPods
from gpuwarden.integrations.kubernetes.node import patch_node, read_node
from gpuwarden.integrations.kubernetes.replies import labels_of
from gpuwarden.model.repairs import Result
from gpuwarden.repair.clients import is_named
from gpuwarden.repair.context import StopError
from gpuwarden.repair.managed_clients import Pause

# By default a kubelet reports every 10 s what it can allocate.
STATUS_TIMEOUT = 12.0
Session = Callable[[], contextlib.AbstractAsyncContextManager[api.Client]]


class OperatorPause(Pause):
    """`node` and `pods` are what the survey has found."""

    def __init__(
        self,
        node: api.Body,
        pods: Sequence[ClientPod],
        session: Session,
        lister: ClientPods,
        clock: Callable[[], float],
    ) -> None:
        self._node_name, self._session = node["metadata"]["name"], session
        self._lister, self._clock = lister, clock
        self.spared = _spared(pods)
        self.operands = [each for each in labels.pausable(node) if each.label not in self.spared]
        self._labels = frozenset(each.label for each in self.operands)
        self._pods = [each for each in pods if each.labels & self._labels]
        self._running = [e for e in self.operands if any(e.label in p.labels for p in self._pods)]
        # The labels that have been seen paused.
        self._held: set[str] = set()
        self._status_deadline = math.inf

        *others, last = dict.fromkeys([each.title for each in self.operands] or ["clients"])
        self.title = f"the GPU Operator's {', '.join(others)}{' and ' if others else ''}{last}"
        if any(each.is_mps_daemon for each in self._pods):
            self.shared_client = "the MPS daemon that stops with the device plugin"
        self.notes = list(self._notes(node))
        # The node's status says nothing about the devices of a DRA driver.
        offers_all = 0 < _count_devices(node, "capacity") <= _count_devices(node, "allocatable")
        self.may_withhold_devices = DRA_DRIVER in self._running or not offers_all

    def ends(self, process: NamedProcess) -> bool:
        if process.origin.pod_uid:
            return any(each.uid == process.origin.pod_uid for each in self._pods)
        return any(is_named(process, name) for each in self._running for name in each.programs)

    async def advance(self) -> list[str]:
        for wave in dict.fromkeys((self._labels - {DRA_DRIVER.label}, self._labels)):
            async with self._session() as client:
                node = await self._pause(client, wave)
                if left := [e for e in await self._lister.list(client) if e.labels & wave]:
                    return [f"the pod {each.name} has not ended" for each in left]
        return self._wait_for_status(node)

    async def _pause(self, client: api.Client, wave: frozenset[str]) -> api.Body:
        """Pause those of the labels that are not yet. Returns the node as it was just before."""

        def change(node: api.Body) -> api.Body | None:
            check_not_at_work(node)
            present = labels_of(node)
            if changed := [each for each in self._held if present.get(each) != PAUSED]:
                raise StopError(
                    Result.BLOCKED,
                    f"someone else has changed the node's label {min(changed)}; find out who, "
                    "and try again",
                )
            if not (running := [e for e in wave if present.get(e) == labels.RUNNING]):
                return None
            returning = sorted((self._kept_out() & wave).union(labels.returning(node)))
            return {
                "metadata": {
                    "labels": dict.fromkeys(running, PAUSED),
                    "annotations": {labels.RETURNING: " ".join(returning) or None},
                }
            }

        before = await patch_node(client, await read_node(client, self._node_name), change)
        self._held |= wave.intersection(each.label for each in labels.pausable(before))
        return before

    def _kept_out(self) -> frozenset[str]:
        """Return the labels whose pods might not get back in through the agent's taint."""
        if not self._pods:  # they may not be back from the last repair yet
            return self._labels
        return self._labels & {e for p in self._pods if not p.tolerates_taint for e in p.labels}

    def _wait_for_status(self, node: api.Body) -> list[str]:
        """Wait until the scheduler knows that the plugin has gone. Pods sent now would fail."""
        self._status_deadline = min(self._status_deadline, self._clock() + STATUS_TIMEOUT)
        is_offering = PLUGIN in self._running and _count_devices(node, "allocatable")
        if is_offering and self._clock() < self._status_deadline:
            return ["the node still offers its GPUs to the scheduler"]
        return []

    def _notes(self, node: api.Body) -> Iterator[str]:
        for label, why in self.spared.items():
            yield f"The label {label} stays as it is, since {why}."
        withdrawn = _count_devices(node, "capacity") - _count_devices(node, "allocatable")
        if PLUGIN in self._running and withdrawn > 0:
            yield (
                f"The device plugin has withdrawn {withdrawn} of its devices, and will forget "
                "that. Only those that the agent finds unhealthy stay out of use."
            )


def _spared(pods: Sequence[ClientPod]) -> dict[str, str]:
    """Return the labels whose pause would delete a pod that must stay, each with the reason."""
    spared = {}
    for pod in pods:
        if pod.discovered_label and (pod.is_agent or not pod.labels):
            spared[DISCOVERY.label] = (
                f"the pod {pod.name} selects {pod.discovered_label}, which goes with feature "
                "discovery"
            )
        if pod.is_agent:
            spared |= dict.fromkeys(sorted(pod.labels), "the agent's own pod selects it")
    return spared


def check_not_at_work(node: api.Body) -> None:
    if work := labels.work_under_way(node):
        raise StopError(Result.BLOCKED, f"{work}; try again when that has ended")


def _count_devices(node: api.Body, kind: str) -> int:
    counts = (node.get("status") or {}).get(kind) or {}
    return sum(
        int(e) for key, e in counts.items() if key.startswith("nvidia.com/") and e.isdecimal()
    )
