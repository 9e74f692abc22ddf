"""Where Slurm runs inside Kubernetes, its node is the pod that holds the GPUs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpuwarden.model.owners import PodName
from gpuwarden.model.snapshot import Device, DeviceKey


def named_after_pods(
    devices: Sequence[Device], pods: Mapping[DeviceKey, set[PodName]]
) -> tuple[tuple[Device, ...], str | None]:
    """Names each device that one pod holds. The node has a name too if one pod holds them all."""
    pod_names = {key: {pod.name for pod in holders} for key, holders in pods.items()}
    on_board: dict[str, set[str]] = defaultdict(set)
    for (uuid, _), names in pod_names.items():
        on_board[uuid] |= names

    def name_of(device: Device) -> str:
        uuid = device.gpu.uuid
        names = pod_names.get(device.key) or pod_names.get((uuid, None))
        return _only(names or (set() if device.slice else on_board[uuid])) or ""

    named = tuple(replace(device, node_name=name_of(device)) for device in devices)
    return named, _only(set[str]().union(*pod_names.values()))


def _only(names: set[str]) -> str | None:
    return min(names) if len(names) == 1 else None
