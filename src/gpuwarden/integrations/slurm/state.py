"""What Slurm has reported about this node's jobs and their devices."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from gpuwarden.model.addresses import Address
from gpuwarden.model.owners import Labels

# A version of Slurm, such as (23, 2, 7).
Version = tuple[int, int, int]
# From this version on, AutoDetect=nvml puts the slices after the whole GPUs.
SLICES_LAST_SINCE: Version = (23, 2, 7)


class Grant(Struct, frozen=True):
    """One device that a job was given, by its GRES index. A GRES without files has no index."""

    index: int | None
    type: str = ""
    # None is the whole device.
    shards: float | None = None


class Allocation(Struct, frozen=True):
    """What the controller reports about one run of a job."""

    job_id: str
    user: str
    account: str
    partition: str
    # Each set of nodes on which the job was given the same GRES.
    grants: tuple[tuple[frozenset[str], tuple[Grant, ...]], ...]


class Amount(NamedTuple):
    """How much of one GRES a job had on all its nodes together."""

    name: str
    type: str
    number: int


class JobRun(Struct, frozen=True, kw_only=True):
    """What Slurm keeps about a run even after its end. Times are Unix times, or None if unknown."""

    job_id: str
    # Its user, account and partition.
    team: tuple[str, str, str]
    uid: int | None = None
    # Its name, and its place in an array or a heterogeneous job.
    names: Labels = ()
    restarts: int | None = None
    start: int | None = None
    end: int | None = None
    has_ended: bool = False
    nodes: frozenset[str] = frozenset()
    node_count: int = 1
    gres: tuple[Amount, ...] = ()

    @property
    def id(self) -> str:
        """Slurm reuses a job's id, and counts a restart before the old run has left its nodes."""
        return str(self.start or f"restart-{self.restarts}")

    @property
    def labels(self) -> Labels:
        team = zip(("user", "account", "partition"), self.team, strict=True)
        return (("job_id", self.job_id), *team, *self.names)


class Job(Struct, frozen=True):
    """One run of a job on this node. A requeue makes another, with a later `since`."""

    # As its cgroup has it: the id, or a SLUID.
    name: str
    since: float
    # Empty while a SLUID is not resolved.
    job_id: str = ""
    allocation: Allocation | None = None
    # The controller was asked, and gave no usable answer.
    unanswered: bool = False
    # The GRES indexes that its own environment names.
    environ_indexes: frozenset[int] = frozenset()
    run: JobRun | None = None


class Detection(StrEnum):
    """The values of AutoDetect in gres.conf."""

    NVML = "nvml"
    NVIDIA = "nvidia"
    # Either of the two, whichever slurmd could load.
    FULL = "full"


class GresEntry(Struct, frozen=True):
    """One device in slurmd's list. It has no address if the agent cannot identify it."""

    address: Address | None
    type: str = ""
    # As slurmd compares it. Empty for a record that leaves the device to AutoDetect.
    file: str = ""
    # The device's own position in its Links=.
    link_index: int | None = None


class GresOrder(Struct, frozen=True):
    """How slurmd numbers a node's devices.

    Without `detection`, `entries` are in that order. With it they are the records that slurmd
    matches the detected devices against, one for each device.
    """

    entries: tuple[GresEntry, ...] = ()
    detection: Detection | None = None
    # According to slurm.conf.
    count: int | None = None
    # Why the order is unknown, and the remedy.
    problem: str = ""
    # Of the node's slurmd. It is asked for only under AutoDetect=nvml.
    version: Version | None = None


class SlurmState(Struct, frozen=True, kw_only=True):
    """This node's jobs, and what is needed to match them to devices."""

    jobs: tuple[Job, ...]
    # False when this node's jobs cannot be listed.
    listed: bool
    # False in a container that sees neither cgroups nor spool folder, and so lists no job.
    list_is_proven: bool
    # Job names, where there are no cgroups.
    by_pid: Mapping[int, str] = {}
    node: str
    in_pod: bool = False
    order_of: Callable[[str], GresOrder]
    # Whether even a job that runs no job step is listed.
    shows_every_job: bool
    # Whether a job can open its own GPUs alone.
    confines_devices: bool
