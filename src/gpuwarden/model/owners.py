"""Who holds a device."""

from enum import StrEnum

from msgspec import Struct

KUBELET = "kubelet"
SLURM = "slurm"
JOB_FILES = "job_files"
# These two are no allocations: what a job says of itself, and what is seen in use.
SLURM_ENVIRON = "slurm_environ"
PROCESS = "process"

Labels = tuple[tuple[str, str], ...]


class PodName(Struct, frozen=True, order=True, gc=False, cache_hash=True):
    namespace: str
    name: str


class Origin(Struct, frozen=True):
    """Where a process runs. Without a pod's UID or a Slurm job's name, that is the host."""

    pod_uid: str = ""
    container_id: str = ""
    job: str = ""


class Owner(Struct, frozen=True, gc=False):
    """The numbers are there only where several owners from one source share the device."""

    source: str
    labels: Labels
    share: float | None = None
    memory: int | None = None
    utilisation: float | None = None
    # Of a container: the numbers of its replicas, and its pod's labels under their own keys.
    replicas: tuple[str, ...] = ()
    pod_labels: Labels = ()

    @property
    def title(self) -> str:
        labels = dict(self.labels)
        name = "other processes" if labels else "processes of the host"
        if "job_id" in labels:
            name = f"job {labels['job_id']}" + (f" of {labels['user']}" if "user" in labels else "")
        elif "pod" in labels:
            name = f"pod {labels['namespace']}/{labels['pod']}"
        return name if is_allocation(self) else f"{name} (not allocated)"


def is_allocation(owner: Owner) -> bool:
    return owner.source in (KUBELET, SLURM, JOB_FILES)


class Unresolved(StrEnum):
    """Why a claim has no device."""

    NOT_FOUND = "not_found"
    NO_PLACEMENT = "no_placement"
    CONFLICT = "conflict"
    UNKNOWN_NAME = "unknown_name"
    UNCONFIRMED = "unconfirmed"
    SLOW_KUBELET = "slow_kubelet"
    NO_MAP = "no_map"
    UNKNOWN_JOB = "unknown_job"


_OF_ANY_SOURCE = (Unresolved.NOT_FOUND, Unresolved.UNCONFIRMED)
REASONS = {
    KUBELET: (
        *_OF_ANY_SOURCE,
        *(Unresolved.NO_PLACEMENT, Unresolved.CONFLICT),
        *(Unresolved.UNKNOWN_NAME, Unresolved.SLOW_KUBELET),
    ),
    SLURM: (
        *_OF_ANY_SOURCE,
        *(Unresolved.CONFLICT, Unresolved.UNKNOWN_NAME),
        *(Unresolved.NO_MAP, Unresolved.UNKNOWN_JOB),
    ),
    JOB_FILES: (*_OF_ANY_SOURCE, Unresolved.UNKNOWN_NAME),
}
