"""What the kubelet and the API server have reported about pods and their devices."""

import math
from collections.abc import Iterable

from msgspec import Struct

from gpuwarden.model.owners import PodName

NVIDIA_DRA_DRIVER = "gpu.nvidia.com"
# The phases in which a pod has given its devices back.
FINISHED = ("Succeeded", "Failed")


class DraDevice(Struct, frozen=True, gc=False, cache_hash=True):
    """One device of a ResourceClaim. `claim_size` counts the claim's devices, of any driver."""

    claim_namespace: str
    claim_name: str
    pool: str
    name: str
    claim_size: int = 1

    @property
    def claim(self) -> str:
        return f"{self.claim_namespace}/{self.claim_name}"

    def __str__(self) -> str:
        return self.name


class Assignment(Struct, frozen=True, gc=False, cache_hash=True):
    """A container that the kubelet lists with a device plugin's id, or with a DRA device."""

    pod: PodName
    container: str
    device: str | DraDevice


class Listing(Struct, frozen=True):
    """The kubelet's last accepted answer. Times are on the monotonic clock."""

    asked: float
    pods: frozenset[PodName]
    # For each assignment, since when every answer has listed it.
    since: dict[Assignment, float]

    def dra_devices(self) -> set[DraDevice]:
        return {each.device for each in self.since if isinstance(each.device, DraDevice)}


def next_listing(
    last: Listing | None,
    pods: Iterable[PodName],
    listed: Iterable[Assignment],
    asked: float,
    answered: float,
) -> Listing:
    """Make the listing of an answer that was true at some time between `asked` and `answered`."""
    known = last.since if last else {}
    return Listing(asked, frozenset(pods), {each: known.get(each, answered) for each in listed})


class PodTimes(Struct, frozen=True, gc=False):
    """Unix times in whole seconds, by the node's clock. None is not yet, or unknown."""

    # When the kubelet gave it its devices.
    admitted: float | None = None
    # Of its first container, and of its last.
    start: float | None = None
    end: float | None = None


class HamiDevice(Struct, frozen=True, gc=False):
    """A GPU or slice that HAMi has given a container, with the memory that it may use."""

    gpu_uuid: str
    mib: int
    # Of a slice: NVML's index for it, or from HAMi 2.10 its UUID, which is empty until it exists.
    slice_index: int | None = None
    slice_uuid: str | None = None

    @property
    def is_slice(self) -> bool:
        return self.slice_index is not None or self.slice_uuid is not None


class HamiContainer(Struct, frozen=True, gc=False):
    """An init container. `counts` has its limit for each extended resource."""

    name: str
    counts: frozenset[str]
    has_ended: bool


class HamiGrant(Struct, frozen=True):
    """The devices in a pod's annotations, in one group for each container, and its containers."""

    groups: tuple[tuple[HamiDevice, ...], ...] = ()
    init: tuple[HamiContainer, ...] = ()
    containers: tuple[str, ...] = ()
    # Why the annotations cannot be used.
    problem: str = ""


class Pod(Struct, frozen=True):
    """What the API server reports about a pod."""

    name: PodName
    uid: str
    # In the cgroup of a static pod, a hash stands in for the UID.
    cgroup_uid: str
    phase: str = "Running"
    terminating: bool = False
    uses_dra: bool = False
    labels: tuple[tuple[str, str], ...] = ()
    # Container names by the runtime's id.
    containers: dict[str, str] = {}
    # When it was seen to take the name over from another pod, which the kubelet does not report.
    replaced_at: float = -math.inf
    # The DaemonSet that it belongs to, if any.
    daemon_set: str = ""
    times: PodTimes = PodTimes()
    # How many of each extended resource it asks for.
    resources: tuple[tuple[str, int], ...] = ()
    hami: HamiGrant | None = None


class KubernetesState(Struct, frozen=True, kw_only=True):
    """All that Kubernetes has reported so far."""

    listing: Listing | None = None
    # False while the kubelet is down. The listing is then its last one.
    kubelet_up: bool = False
    # By pool and device name.
    slice_uuids: dict[tuple[str, str], str] = {}
    status_uuids: dict[DraDevice, str] = {}
    # Whether a claim has its device with admin access. Only for claims that have been read.
    admin_access: dict[DraDevice, bool] = {}
    # The devices whose claims are not read yet, but will be.
    access_pending: frozenset[DraDevice] = frozenset()
    pods: tuple[Pod, ...] = ()
    # Changes after this moment are missing from `pods`.
    pods_true_until: float = -math.inf
