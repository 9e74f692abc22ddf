"""Watches this node's pods on the API server."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache, partial

from msgspec.structs import replace

from gpuwarden.base.patterns import Matcher, Pattern
from gpuwarden.integrations.kubernetes.hami_annotation import grant_of
from gpuwarden.integrations.kubernetes.pod_times import resources_of, times_of
from gpuwarden.integrations.kubernetes.replies import Body, annotations_of, owners_of
from gpuwarden.integrations.kubernetes.state import HamiGrant, Pod
from gpuwarden.integrations.kubernetes.watch import Watch
from gpuwarden.model.owners import PodName

log = logging.getLogger(__name__)

_STATUS_LISTS = ("containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses")
# For one pod: the characters of its label keys, times the size of the patterns.
_MAX_MATCHING_STEPS = 20_000_000
_matcher = lru_cache(maxsize=1)(Matcher)


def watch_pods(node: str, allowed: Sequence[Pattern], changed: Callable[[], None]) -> Watch[Pod]:
    """Make a watch that keeps only those of a pod's labels whose keys are `allowed`."""
    reduce = partial(reduce_pod, allowed=allowed)
    selector = f"spec.nodeName={node}"
    return Watch("pods", ["/api/v1/pods"], selector, reduce, changed, from_cache=True)


class PodReplacements:
    """Notices when a new pod takes the name of an old one, as in a StatefulSet.

    It also keeps HAMi's devices as they were at a pod's start, which no later edit changes.
    """

    def __init__(self) -> None:
        self._last: dict[PodName, Pod] = {}

    def mark(self, pods: Iterable[Pod], still_listed: Collection[PodName]) -> tuple[Pod, ...]:
        """Set each pod's `replaced_at`. A deleted pod is remembered while the kubelet lists it."""
        marked = {}
        for pod in pods:
            last = self._last.get(pod.name)
            replaced_at = last.replaced_at if last else -math.inf
            if last and last.uid != pod.uid:
                replaced_at = time.monotonic()
            hami = _kept_grant(last, pod) if last and last.uid == pod.uid else pod.hami
            marked[pod.name] = replace(pod, replaced_at=replaced_at, hami=hami)
        kept = {name: pod for name, pod in self._last.items() if name in still_listed}
        self._last = kept | marked
        return tuple(marked.values())


def _kept_grant(last: Pod, pod: Pod) -> HamiGrant | None:
    old, new = last.hami, pod.hami
    if last.times.admitted is None:
        return new
    if old is None or old.problem:
        return old
    if new and not new.problem:  # its init containers end meanwhile
        return replace(new, groups=old.groups)
    has_begun = pod.phase != "Pending"
    return replace(
        old, init=tuple(replace(e, has_ended=e.has_ended or has_begun) for e in old.init)
    )


def reduce_pod(body: Body, allowed: Sequence[Pattern]) -> Pod:
    metadata, status = body["metadata"], body.get("status") or {}
    containers = [each for key in _STATUS_LISTS for each in status.get(key) or ()]
    # Anyone can write this annotation, but only a mirror pod is owned by its node.
    mirrored = "Node" in (owners := owners_of(body))
    config_hash = annotations_of(body).get("kubernetes.io/config.mirror")
    return Pod(
        name=PodName(metadata["namespace"], metadata["name"]),
        uid=metadata["uid"],
        cgroup_uid=config_hash if mirrored and config_hash else metadata["uid"],
        phase=status.get("phase", "Pending"),
        terminating=bool(metadata.get("deletionTimestamp")),
        uses_dra=bool((body.get("spec") or {}).get("resourceClaims")),
        labels=_allowed_labels(metadata, _matcher(tuple(allowed))),
        containers={
            each["containerID"].rpartition("/")[2]: each["name"]
            for each in containers
            if each.get("containerID")
        },
        daemon_set=owners.get("DaemonSet", ""),
        times=times_of(body),
        resources=resources_of(body),
        hami=grant_of(body),
    )


def _allowed_labels(metadata: Body, matcher: Matcher) -> tuple[tuple[str, str], ...]:
    labels = metadata.get("labels") or {}
    # Whoever creates a pod chooses its labels, and this runs on the event loop.
    if sum(map(len, labels)) * matcher.size > _MAX_MATCHING_STEPS:
        _warn_once(f"{metadata['namespace']}/{metadata['name']}")
        return ()
    return tuple((key, labels[key]) for key in sorted(labels) if matcher.matches(key))


@lru_cache(maxsize=1024)
def _warn_once(pod: str) -> None:
    log.warning(
        "the labels of the pod %s are left out, because matching so many would take too long; "
        "use fewer or simpler patterns",
        pod,
    )
