"""The messages that the agent sends to a worker. Each travels as a length, then MessagePack."""

import struct

import msgspec
from msgspec import Struct

from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu
from gpuwarden.model.entities import EntitySelector
from gpuwarden.model.field import Field
from gpuwarden.model.selector import Selector

LENGTH = struct.Struct("!I")
DCGM_LIBRARIES = ("libdcgm.so.4", "libdcgm.so.3")
# A folder in which each worker logs its NVML calls. Such a worker cannot change a GPU.
RECORD_VARIABLE = "GPUWARDEN_RECORD_DIR"

# Together these stay under 10 s, the longest that a dead GPU's values may be served.
CHECK_PERIOD = 5.0
READ_DEADLINE = 4.0


class ReadConfig(Struct, frozen=True, tag=True):
    """What to read, and how often."""

    interval: float
    selector: Selector
    # By their names in the catalogue.
    fields: tuple[str, ...] = ()
    # The fields among them that slices need from their GPU even when that is not watched.
    inherited_fields: tuple[str, ...] = ()
    with_processes: bool = False
    # The fields that only the health checks need.
    unserved_fields: frozenset[str] = frozenset()
    # For a GPU with unified memory. A container sees the host's figures in its own /proc.
    meminfo: str = "/proc/meminfo"
    # For the fields that need not be read in each cycle, how many seconds a value may be kept.
    periods: dict[str, float] = {}

    def field(self, name: str) -> Field:
        field = catalogue.FIELDS[name]
        if name in self.unserved_fields:
            field = catalogue.for_checks(field)
        if name in self.periods:
            field = catalogue.with_period(field, self.periods[name], self.interval)
        return field


class NvmlConfig(Struct, frozen=True, tag=True):
    """A worker that keeps reading NVML, and reports XIDs."""

    reading: ReadConfig
    # The GPUs not to call. Their indexes hold only while NVML lists `gpu_count` GPUs.
    paused: tuple[Gpu, ...] = ()
    gpu_count: int = 0


class ProbeConfig(Struct, frozen=True, tag=True):
    """A short-lived worker that shows which GPUs answer a new NVML session."""

    reading: ReadConfig
    skipped_indexes: frozenset[int]


class TraceConfig(Struct, frozen=True, tag=True):
    """A worker that sends one trace of its NVML calls, and ends."""

    reading: ReadConfig
    skipped_indexes: frozenset[int]


class LibraryCheckConfig(Struct, frozen=True, tag=True):
    """A worker that only says whether NVML starts, and opens no GPU."""


class ChangeConfig(Struct, frozen=True, tag=True):
    """A worker that reads nothing by itself, and carries out the operations of a repair."""


class DcgmConfig(Struct, frozen=True, tag=True):
    """A worker that reads every value from DCGM, and never loads NVML itself."""

    reading: ReadConfig
    # The engine's address. None embeds an engine in the worker.
    engine: str | None
    # Until when, on the monotonic clock, an earlier worker reported XIDs.
    xids_known_until: float | None = None


class DcgmProfilerConfig(Struct, frozen=True, tag=True):
    """A worker that only profiles some GPUs with DCGM, while another reads NVML."""

    reading: ReadConfig
    engine: str | None
    gpu_uuids: frozenset[str]


class SwitchConfig(Struct, frozen=True, tag=True):
    """A worker that reads only NVSwitches, from DCGM. Of `reading`, it uses the interval."""

    reading: ReadConfig
    engine: str | None
    selector: EntitySelector
    # The seconds between samples, by field id.
    periods: dict[int, float]


# A worker of these kinds runs for long. A second config changes what it reads.
SourceConfig = NvmlConfig | DcgmConfig | DcgmProfilerConfig | SwitchConfig
WorkerConfig = SourceConfig | ProbeConfig | TraceConfig | LibraryCheckConfig | ChangeConfig


class Start(Struct, frozen=True):
    """The first message that a worker gets."""

    config: WorkerConfig
    # The folder of a simulated machine that replaces NVIDIA's libraries.
    simulation: str | None


class DropBaseline(Struct, frozen=True, tag=True):
    """Begin a device's profiling again, so that no window spans this moment."""

    gpu_uuid: str
    instance_id: int | None = None


class Recheck(Struct, frozen=True, tag=True):
    """See now whether each GPU answers."""


class ReadNow(Struct, frozen=True, tag=True):
    """Read these GPUs without waiting for the next cycle."""

    gpu_uuids: tuple[str, ...]


class ReadSoon(Struct, frozen=True, tag=True):
    """Read a GPU that has changed hands, but not so close to another reading as to spoil it."""

    gpu_uuid: str


Command = DropBaseline | Recheck | ReadNow | ReadSoon | SourceConfig


def frame(message: Struct) -> bytes:
    """Encode a message for the channel, in either direction."""
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
