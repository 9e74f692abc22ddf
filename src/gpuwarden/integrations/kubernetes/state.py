"""What Kubernetes and the node say about who was given, or uses, which device."""

import math
from collections.abc import Iterable

from msgspec import Struct

from gpuwarden.model.owners import Origin as Origin
from gpuwarden.model.owners import PodName as PodName

NVIDIA_DRA_DRIVER = "gpu.nvidia.com"


class DraDevice(Struct, frozen=True, gc=False, cache_hash=True):
    """One device of a ResourceClaim. `claim_size` counts the claim's devices, of any driver."""

    claim_namespace: str
    claim_name: str
    pool: str
    name: str
    claim_size: int = 1

    def __str__(self) -> str:
        return self.name


class Claim(Struct, frozen=True, gc=False, cache_hash=True):
    """This container is listed with that device: a device plugin's id, or one from DRA."""

    pod: PodName
    container: str
    device: str | DraDevice


class Listing(Struct, frozen=True):
    """The kubelet's last believed answer. Times are on the monotonic clock."""

    asked: float
    pods: frozenset[PodName]
    # For each claim, when the first answer of its present unbroken run arrived.
    since: dict[Claim, float]


def next_listing(
    last: Listing | None,
    pods: Iterable[PodName],
    claims: Iterable[Claim],
    asked: float,
    answered: float,
) -> Listing:
    """The kubelet looked somewhere between `asked` and `answered`; each errs on the safe side."""
    known = last.since if last else {}
    return Listing(asked, frozenset(pods), {each: known.get(each, answered) for each in claims})


class Pod(Struct, frozen=True):
    """What the API server adds."""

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
    # When it was seen to take the name over from another pod, which the kubelet does not tell.
    replaced_at: float = -math.inf


class KubernetesState(Struct, frozen=True, kw_only=True):
    """All that Kubernetes has said so far."""

    listing: Listing | None = None
    # False during an outage, when the listing is the last one before it.
    kubelet_up: bool = False
    # By pool and device name.
    slice_uuids: dict[tuple[str, str], str] = {}
    status_uuids: dict[DraDevice, str] = {}
    # Whether a claim has its device with admin access. Only for claims that have been read.
    admin_access: dict[DraDevice, bool] = {}
    # Of the others, those for which the API server's answer is to be expected.
    access_pending: frozenset[DraDevice] = frozenset()
    pods: tuple[Pod, ...] = ()
    # Changes after this moment are missing from `pods`.
    pods_true_until: float = -math.inf
