"""What the agent tells the worker, and how messages travel: a length, then MessagePack."""

import struct

import msgspec
from msgspec import Struct

from gpuwarden.model.selector import Selector

LENGTH = struct.Struct("!I")
DCGM_LIBRARIES = ("libdcgm.so.4", "libdcgm.so.3")
# A folder in which each worker logs its NVML calls. Such a worker cannot change a GPU.
RECORD_VARIABLE = "GPUWARDEN_RECORD_DIR"

# Together these stay under 10 s, the most that a dead GPU's values may stand.
CHECK_PERIOD = 5.0
READ_DEADLINE = 4.0


class DcgmConfig(Struct, frozen=True):
    # None embeds one in the worker.
    engine: str | None
    is_only_source: bool = False
    # Otherwise, the UUIDs of the GPUs to profile.
    gpus: frozenset[str] = frozenset()
    # Until when, on the monotonic clock, an earlier worker passed XIDs on.
    xids_known_until: float | None = None


class WorkerConfig(Struct, frozen=True, tag=True):
    """What to read, and how often. Fields go by their catalogue names.

    It is the first message. A later one changes the fields and DCGM's GPUs.
    """

    interval: float
    selector: Selector
    fields: tuple[str, ...] = ()
    # The fields among them that slices need from their GPU even when that is not watched.
    inherited_fields: tuple[str, ...] = ()
    with_events: bool = True
    # It reads nothing by itself, and takes operations instead of commands.
    for_surgery: bool = False
    # It sends one transcript of its calls, and ends.
    for_transcript: bool = False
    with_processes: bool = False
    skipped_indexes: frozenset[int] = frozenset()
    # The folder of a simulated machine to read instead of the driver.
    simulation: str | None = None
    # It reads DCGM, and never loads NVML itself.
    dcgm: DcgmConfig | None = None


class DropBaseline(Struct, frozen=True, tag=True):
    """Begin a device's profiling afresh, so that no window spans this moment."""

    gpu_uuid: str
    instance_id: int | None = None


class Recheck(Struct, frozen=True, tag=True):
    """See now whether each GPU answers."""


class ListProcesses(Struct, frozen=True, tag=True):
    """From now on, list each device's processes too."""


class ReadNow(Struct, frozen=True, tag=True):
    """Read these GPUs without waiting for the next cycle."""

    gpu_uuids: tuple[str, ...]


Command = DropBaseline | Recheck | ReadNow | ListProcesses | WorkerConfig


def frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
