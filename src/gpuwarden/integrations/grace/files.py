"""Reads the kernel's files about CPUs. Any of them can block, so call these in a thread."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuwarden.integrations.grace import fields
from gpuwarden.model.entities import EntityValue

MAX_CORES = 4096
_MAX_FILE = 4096
# The lines about cores come first, and take 220 bytes each at most.
_MAX_STAT = 2**20
_NVIDIA_SOC = re.compile(r"jep106:036b:(\w+)")
_GRACE = "0241"
_SPAN = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
# Up to the time stolen by a hypervisor. The guests' times that follow are part of the first two.
_CORE_LINE = re.compile(r"^cpu([0-9]{1,4})((?: [0-9]{1,20}){8})[ \n]", re.MULTILINE)
_ZONE = re.compile(r"Thermal Zone Skt([0-9]{1,4}) TJMax")
_METER = re.compile(r"(CPU|SysIO|Module|Grace) Power Socket ([0-9]{1,4})")
_TRIP_POINTS = {"passive": fields.WARNING_TEMPERATURE, "critical": fields.CRITICAL_TEMPERATURE}
_METERS = {
    "CPU": (fields.POWER, "power1_average"),
    "SysIO": (fields.SYSIO_POWER, "power1_average"),
    "Module": (fields.MODULE_POWER, "power1_average"),
    "Grace": (fields.POWER_LIMIT, "power1_cap"),
}


class NotNvidiaError(Exception):
    """The node's CPUs are of another maker."""


class Cpu(NamedTuple):
    """A NUMA node that has cores, as DCGM counts CPUs."""

    number: int
    cores: tuple[int, ...]
    # As the firmware's sensors count sockets. None if the kernel does not tell.
    socket: int | None


class Topology(NamedTuple):
    model: str
    cpus: tuple[Cpu, ...]


class Absent(NamedTuple):
    """Stands in for a value: the cause, and after "; " the remedy."""

    reason: str


Reading = EntityValue | Absent
# By the number of a core or socket, and the field's id.
Readings = dict[tuple[int, int], Reading]
# A core's user, nice, system, idle, iowait, irq, softirq and steal times.
Ticks = tuple[int, ...]


class _Scale(NamedTuple):
    """Converts a file's number, which can be true only between `low` and `high`."""

    convert: Callable[[int], int | float]
    low: int
    high: int


_MILLIDEGREES = _Scale(lambda number: number / 1000, -60_000, 200_000)
# A meter without a reading reports 0, and one without a limit 2**32 - 1 mW.
_MICROWATTS = _Scale(lambda number: number / 1e6, 1, 10**10)
_KILOHERTZ = _Scale(int, 1, 10**7)


def read_topology(root: Path) -> Topology:
    """List the CPUs and their cores. Raises NotNvidiaError, OSError or ValueError."""
    socs = (_NVIDIA_SOC.fullmatch(_text(e)) for e in sorted(root.glob("sys/devices/soc*/soc_id")))
    if not (soc := next(filter(None, socs), None)):
        raise NotNvidiaError
    system = root / "sys/devices/system"
    nodes = parse_list(_text(system / "node/has_cpu"))
    cores = {node: parse_list(_text(system / f"node/node{node}/cpulist")) for node in nodes}
    packages = {node: _package(system, some) for node, some in cores.items() if some}
    # The ids are offsets into a table of the firmware, so only their order means something.
    ranks = sorted({each for each in packages.values() if each is not None})
    # A socket whose cores are all offline would shift that order.
    is_known = None not in packages.values() and list(packages) == list(range(len(packages)))
    cpus = (
        Cpu(node, cores[node], ranks.index(package) if is_known and package is not None else None)
        for node, package in packages.items()
    )
    return Topology("Grace" if soc[1] == _GRACE else "Unknown", tuple(cpus))


def parse_list(text: str) -> tuple[int, ...]:
    """Expand the kernel's list of cores or nodes, such as 0-71,80. Raises ValueError."""
    numbers: list[int] = []
    for item in text.split(",") if text else ():
        span = _SPAN.fullmatch(item)
        first, last = (int(span[1]), int(span[2] or span[1])) if span else (0, -1)
        if not (numbers[-1] if numbers else -1) < first <= last < MAX_CORES:
            raise ValueError(f"a list of cores or nodes is not ascending numbers below {MAX_CORES}")
        numbers += range(first, last + 1)
    return tuple(numbers)


def read_ticks(root: Path) -> dict[int, Ticks]:
    """Read the times of each core that is online. Raises OSError."""
    return parse_ticks(_read(root / "proc/stat", _MAX_STAT))


def parse_ticks(text: str) -> dict[int, Ticks]:
    return {int(core): tuple(map(int, times.split())) for core, times in _CORE_LINE.findall(text)}


def shares_of(before: Ticks, after: Ticks) -> dict[int, float] | None:
    """Divide a core's time between two readings. None if none has passed, or it ran backwards."""
    user, nice, system, idle, iowait, irq, *rest = (
        b - a for a, b in zip(before, after, strict=True)
    )
    # The kernel may move time from iowait back to idle.
    idle, iowait = idle + min(iowait, 0), max(iowait, 0)
    idle, iowait = max(idle, 0), iowait + min(idle, 0)
    times = (user, nice, system, idle, iowait, irq, *rest)
    if min(times) < 0 or not (total := sum(times)):
        return None
    parts = (total - idle, user, nice, system, irq)
    return {field: part / total for field, part in zip(fields.SHARES, parts, strict=True)}


def read_clocks(root: Path, cores: Collection[int]) -> Readings:
    files = {
        (core, fields.CLOCK): root / f"sys/devices/system/cpu/cpu{core}/cpufreq/scaling_cur_freq"
        for core in cores
    }
    return {key: _number(path, _KILOHERTZ) for key, path in files.items()}


def read_temperatures(root: Path, wanted: Collection[int]) -> Readings:
    return _read_sensors(_thermal_files(root), wanted, _MILLIDEGREES)


def read_powers(root: Path, wanted: Collection[int]) -> Readings:
    return _read_sensors(_power_files(root), wanted, _MICROWATTS)


def _read_sensors(
    files: Iterator[tuple[tuple[int, int], Path]], wanted: Collection[int], scale: _Scale
) -> Readings:
    found: Readings = {}
    for key, path in files:
        if key in found:
            found[key] = Absent("two sensors have the same name; update the node's firmware")
        elif key[1] in wanted:
            found[key] = _number(path, scale)
    return found


def _thermal_files(root: Path) -> Iterator[tuple[tuple[int, int], Path]]:
    for zone in root.glob("sys/class/thermal/thermal_zone*"):
        if found := _ZONE.fullmatch(_optional_text(zone / "device/description")):
            socket = int(found[1])
            yield (socket, fields.TEMPERATURE), zone / "temp"
            for kind in zone.glob("trip_point_*_type"):
                if field := _TRIP_POINTS.get(_optional_text(kind)):
                    yield (socket, field), zone / f"{kind.name.removesuffix('type')}temp"


def _power_files(root: Path) -> Iterator[tuple[tuple[int, int], Path]]:
    for meter in root.glob("sys/class/hwmon/hwmon*/device"):
        if found := _METER.fullmatch(_optional_text(meter / "power1_oem_info")):
            field, name = _METERS[found[1]]
            yield (int(found[2]), field), meter / name


def _package(system: Path, cores: tuple[int, ...]) -> int | None:
    """Read the package id of the first core that has one. A core that is offline has none."""
    texts = (_optional_text(system / f"cpu/cpu{n}/topology/physical_package_id") for n in cores)
    return next((int(each) for each in texts if re.fullmatch(r"[0-9]{1,10}", each)), None)


def _number(path: Path, scale: _Scale) -> Reading:
    try:
        text = _text(path)
    except OSError as error:
        cause = f"{path.name} cannot be read: {error.strerror}"
        return Absent(f"{cause}; check the kernel's driver for it, and the kernel log")
    if not re.fullmatch(r"-?[0-9]{1,20}", text) or not scale.low <= int(text) <= scale.high:
        return Absent(f"{path.name} has no possible value; check the node's firmware")
    return scale.convert(int(text))


def _optional_text(path: Path) -> str:
    try:
        return _text(path)
    except OSError:
        return ""


def _text(path: Path) -> str:
    text = _read(path, _MAX_FILE + 1)
    # A text that is cut short could pass for another number.
    return text.strip() if len(text) <= _MAX_FILE else "?"


def _read(path: Path, limit: int) -> str:
    with path.open("rb") as file:
        return file.read(limit).decode("ascii", errors="replace")
