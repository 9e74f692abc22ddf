"""The processes on the GPUs. The keys of `ProcessStatus` are those of `status --json`."""

from msgspec import Struct


class ProcessStatus(Struct, frozen=True, kw_only=True):
    """One process on one device. None is unknown, or hidden from whoever asks."""

    pid: int
    gpu: int
    instance_id: int | None = None
    uid: int | None = None
    user: str | None = None
    # The agent never sets it. A command reads it from /proc, with its user's own rights.
    command: str | None = None
    # The title of its job or pod.
    owner: str | None = None
    container: str | None = None
    memory_bytes: int | None = None
    utilization_ratio: float | None = None


class ProcessList(Struct, frozen=True, kw_only=True):
    """What the agent answers on its sockets. It is in no status that travels over TCP."""

    # None if nothing could be listed.
    processes: tuple[ProcessStatus, ...] | None = None
    # What the list lacks, and why.
    notes: tuple[str, ...] = ()
    # Where the agent finds the processes, and by PID when each began, in seconds since the boot.
    proc: str = "/proc"
    started: dict[int, float] = {}
