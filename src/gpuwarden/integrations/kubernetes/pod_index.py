"""The API server's word on this node's pods, as far as it can be trusted."""

import math
import re

from gpuwarden.integrations.kubernetes.state import KubernetesState, Pod
from gpuwarden.model.owners import Labels, PodName


class PodIndex:
    def __init__(self, evidence: KubernetesState) -> None:
        self._true_until = evidence.pods_true_until
        self._by_name = {pod.name: pod for pod in evidence.pods}
        self._by_cgroup = {pod.cgroup_uid: pod for pod in evidence.pods}

    @property
    def is_live(self) -> bool:
        return self._true_until == math.inf

    def named(self, name: PodName, since: float) -> Pod | None:
        """A claim that began after the watch broke may be that of a new pod of the same name."""
        return self._by_name.get(name) if since <= self._true_until else None

    def in_cgroup(self, uid: str) -> Pod | None:
        return self._by_cgroup.get(uid)


def pod_labels(name: PodName, container: str, pod: Pod | None) -> Labels:
    named = (("namespace", name.namespace), ("pod", name.name), ("container", container))
    if pod is None:
        return named
    labels = {"pod_uid": pod.uid}
    for key, value in sorted(pod.labels):
        # The prefix keeps them apart from our labels, and a count from each other.
        label = plain = "label_" + re.sub(r"[^A-Za-z0-9_]", "_", key)
        clashes = 0
        while label in labels:
            clashes += 1
            label = f"{plain}_conflict{clashes}"
        labels[label] = value
    return (*named, *labels.items())
