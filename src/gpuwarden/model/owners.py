"""Who holds a device."""

from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

# The values of the label `source`.
KUBELET = "kubelet"
SLURM = "slurm"
JOB_FILES = "job_files"
# These three show who uses a device, not who was given it.
SLURM_ENVIRON = "slurm_environ"
PROCESS = "process"
HOST = "host"

Labels = tuple[tuple[str, str], ...]
# Of the one owner that stands for all those beyond a limit.
OVERFLOW: Labels = (("overflow", "true"),)
# How many of the processes of an owner with the source PROCESS the host's owners repeat.
ALL, SOME = "all", "some"


def is_billed(source: str) -> bool:
    """Whether a source's owners count for their team. Mere use of a device does not."""
    return source not in (SLURM_ENVIRON, PROCESS, HOST)


@lru_cache(maxsize=512)
def subject_of(labels: Labels) -> Labels:
    """Return the labels that name a job or pod, whatever else becomes known about it."""
    known = [each for each in labels if each[1] and each[0] != "source"]
    return tuple(sorted([e for e in known if e[0] in ("job_id", "namespace", "pod")] or known))


def host_title(labels: Mapping[str, str]) -> str:
    """Name an owner with source="host"."""
    user = labels.get("user")
    if "overflow" in labels:
        return f"others of {user}" if user else "other users"
    if "container" in labels:
        return f"container {labels['container']} of {user}"
    return f"{labels['daemon']} of {user}" if "daemon" in labels else f"user {user}"


class PodName(Struct, frozen=True, order=True, gc=False, cache_hash=True):
    namespace: str
    name: str


class HostOrigin(Struct, frozen=True, gc=False):
    """Whose a process outside any pod and job is."""

    uid: int
    container_id: str
    # The name of a program that only works for others, such as Xorg.
    daemon: str
    # In seconds since the boot.
    started: float


class Origin(Struct, frozen=True):
    """Where a process runs. Without a pod's UID or a Slurm job's name, that is the host."""

    pod_uid: str = ""
    container_id: str = ""
    job: str = ""
    # None in a pod or job, and where the user is unknown.
    host: HostOrigin | None = None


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
    # The id of its `Run`, unless that is its pod's UID.
    run: str = ""
    # Of the sources process and host.
    pids: tuple[int, ...] = ()
    # Of the source host: its user, and if it shares, its part of the device's time for its records.
    uid: int | None = None
    time_share: float | None = None
    # Whether it uses a device that is a scheduler's to hand out.
    is_intruder: bool = False

    @property
    def run_id(self) -> str:
        """Tells it from earlier owners of the same name. Empty while that is unknown."""
        return self.run or dict(self.labels).get("pod_uid", "")

    @property
    def title(self) -> str:
        labels = dict(self.labels)
        if self.source == HOST:
            return host_title(labels) + (" (not allocated)" if self.is_intruder else "")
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
