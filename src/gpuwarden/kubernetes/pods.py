"""This node's pods, from the API server."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from lightkube.generic_resource import create_namespaced_resource
from msgspec.structs import replace

from gpuwarden.kubernetes.api import Watch
from gpuwarden.kubernetes.settings import KeyPattern
from gpuwarden.model.claims import Pod, PodName

# As plain dictionaries, which spares the memory of the typed models.
_POD = create_namespaced_resource("", "v1", "Pod", "pods")
_STATUS_LISTS = ("containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses")


def watch_pods(node: str, allowed: Sequence[KeyPattern], changed: Callable[[], None]) -> Watch[Pod]:
    selection = {"namespace": "*", "fields": {"spec.nodeName": node}}
    return Watch("pods", [_POD], selection, lambda body: reduce_pod(body, allowed), changed)


class Successions:
    """Notices a name passing from one pod to the next, as in a StatefulSet."""

    def __init__(self) -> None:
        self._last: dict[PodName, Pod] = {}

    def mark(self, pods: Iterable[Pod], still_listed: Collection[PodName]) -> tuple[Pod, ...]:
        """A deleted pod is remembered for as long as the kubelet lists its name."""
        marked = {}
        for pod in pods:
            last = self._last.get(pod.name)
            replaced_at = last.replaced_at if last else -math.inf
            if last and last.uid != pod.uid:
                replaced_at = time.monotonic()
            marked[pod.name] = replace(pod, replaced_at=replaced_at)
        self._last = {
            name: pod for name, pod in self._last.items() if name in still_listed
        } | marked
        return tuple(marked.values())


def reduce_pod(body: Mapping[str, Any], allowed: Sequence[KeyPattern]) -> Pod:
    metadata, status = body["metadata"], body.get("status") or {}
    containers = [each for key in _STATUS_LISTS for each in status.get(key) or ()]
    # Anyone can write this annotation, but only a mirror pod is owned by its node.
    mirrored = any(each.get("kind") == "Node" for each in metadata.get("ownerReferences") or ())
    config_hash = (metadata.get("annotations") or {}).get("kubernetes.io/config.mirror")
    return Pod(
        name=PodName(metadata["namespace"], metadata["name"]),
        uid=metadata["uid"],
        cgroup_uid=config_hash if mirrored and config_hash else metadata["uid"],
        phase=status.get("phase", "Pending"),
        terminating=bool(metadata.get("deletionTimestamp")),
        uses_dra=bool((body.get("spec") or {}).get("resourceClaims")),
        labels=tuple(
            (key, value)
            for key, value in sorted((metadata.get("labels") or {}).items())
            if any(
                fnmatchcase(key, each) if isinstance(each, str) else each.search(key)
                for each in allowed
            )
        ),
        containers={
            each["containerID"].rpartition("/")[2]: each["name"]
            for each in containers
            if each.get("containerID")
        },
    )
