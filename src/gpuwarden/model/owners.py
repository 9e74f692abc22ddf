"""Who holds a device."""

from enum import StrEnum

from msgspec import Struct

# The values of the label `source`.
KUBELET = "kubelet"
SLURM = "slurm"
JOB_FILES = "job_files"
# These two show who uses a device, not who was given it.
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
    """A pod, job or process on a device. It has figures only if it shares with others."""

    source: str
    labels: Labels
    share: float | None = None
    memory: int | None = None
    utilisation: float | None = None
    # Of a container: the numbers of its replicas, and its pod's labels under their own keys.
    replicas: tuple[str, ...] = ()
    pod_labels: Labels = ()
    # False for one that is only seen, or says itself, to use the device.
    is_allocation: bool = True

    @property
    def title(self) -> str:
        labels = dict(self.labels)
        if "job_id" in labels:
            name = f"job {labels['job_id']}" + (f" of {labels['user']}" if "user" in labels else "")
        elif "pod" in labels:
            name = f"pod {labels['namespace']}/{labels['pod']}"
        elif self.is_allocation:
            name = " ".join((self.source, *labels.values()))
        else:
            name = "other processes" if labels else "processes of the host"
        return name if self.is_allocation else f"{name} (not allocated)"


class Unresolved(StrEnum):
    """Why an allocation has no owner series. A source may add reasons of its own."""

    NOT_FOUND = "not_found"
    NO_PLACEMENT = "no_placement"
    CONFLICT = "conflict"
    UNKNOWN_NAME = "unknown_name"
    UNCONFIRMED = "unconfirmed"
