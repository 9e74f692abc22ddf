"""Names the node after a pod, for Slurm inside Kubernetes, whose node is the pod with the GPUs."""

from collections import defaultdict
from collections.abc import Mapping

from gpuwarden.model.owners import PodName
from gpuwarden.model.snapshot import Device, DeviceKey


class PodNames:
    """A device has the name of the one pod that holds it, and the node of one that holds all."""

    def __init__(self, pods: Mapping[DeviceKey, set[PodName]]) -> None:
        self._of_device = {key: {pod.name for pod in holders} for key, holders in pods.items()}
        self._of_gpu: dict[str, set[str]] = defaultdict(set)
        for (uuid, _), names in self._of_device.items():
            self._of_gpu[uuid] |= names
        self.of_node = _only(set[str]().union(*self._of_device.values()))

    def of(self, device: Device) -> str:
        if not self._of_device:
            return ""
        uuid = device.gpu.uuid
        names = self._of_device.get(device.key) or self._of_device.get((uuid, None))
        return _only(names or (set() if device.slice else self._of_gpu[uuid])) or ""


def _only(names: set[str]) -> str | None:
    return min(names) if len(names) == 1 else None
