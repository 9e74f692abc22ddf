"""The node's pods that come and go with the GPU Operator's labels."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.gpu_operator.labels import DISCOVERED, OPERANDS
from gpuwarden.integrations.kubernetes.node_fence import tolerates_taint
from gpuwarden.integrations.kubernetes.replies import labels_of, owners_of
from gpuwarden.integrations.kubernetes.state import FINISHED

_MPS_DAEMON = "nvidia-device-plugin-mps-control-daemon"


class ClientPod(NamedTuple):
    """A DaemonSet's pod, which leaves when any of `labels` is paused."""

    name: str
    uid: str
    labels: frozenset[str]
    # A label of feature discovery that it selects, and so would also leave with.
    discovered_label: str | None
    is_agent: bool
    is_mps_daemon: bool
    is_leaving: bool
    tolerates_taint: bool


@dataclass
class ClientPods:
    """Lists them from the API server's cache. No list is older than the one before."""

    node: str
    _version: str = "0"

    async def list(self, client: api.Client) -> list[ClientPod]:
        selector, version, self._version = f"spec.nodeName={self.node}", self._version, "0"
        pods, self._version = await client.list(
            "/api/v1/pods", selector, _reduce, not_older_than=version
        )
        return list(pods.values())


def _reduce(body: api.Body) -> ClientPod | None:
    metadata, spec = body["metadata"], body.get("spec") or {}
    labels = frozenset(each.label for each in OPERANDS).intersection(spec.get("nodeSelector") or ())
    has_ended = (body.get("status") or {}).get("phase") in FINISHED
    discovered = next(filter(DISCOVERED.match, _required_labels(spec)), None)
    if has_ended or not ("DaemonSet" in owners_of(body) and (labels or discovered)):
        return None
    # By its name where the agent runs in another's DaemonSet, in place of dcgm-exporter.
    is_agent = metadata["name"] == socket.gethostname()
    return ClientPod(
        f"{metadata['namespace']}/{metadata['name']}",
        metadata["uid"],
        labels,
        discovered,
        is_agent or labels_of(body).get("app.kubernetes.io/name") == "gpuwarden",
        labels_of(body).get("app") == _MPS_DAEMON,
        "deletionTimestamp" in metadata,
        tolerates_taint(spec),
    )


def _required_labels(spec: api.Body) -> Iterator[str]:
    yield from spec.get("nodeSelector") or ()
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    for term in required.get("nodeSelectorTerms") or ():
        for each in term.get("matchExpressions") or ():
            if each["operator"] not in ("NotIn", "DoesNotExist"):
                yield each["key"]
