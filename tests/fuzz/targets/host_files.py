"""Files of /proc, of Grace CPUs and of Fabric Manager, and a container runtime's answer."""

import asyncio
from itertools import pairwise
from pathlib import Path

import msgspec

from fuzz.parser import KIB, MIB, Parser, printed, refused, saved, scratch
from gpuwarden.base.errors import ActionError
from gpuwarden.driver.worker import unified_memory
from gpuwarden.host import fabric_manager, process_details
from gpuwarden.integrations.grace import fields, files
from gpuwarden.integrations.host_processes.runtime import Runtime

_LOOP = asyncio.new_event_loop()
_ID = "a" * 64


def meminfo(data: bytes) -> bool:
    found = unified_memory._read(saved("meminfo", data))
    if found:
        used, total = msgspec.structs.astuple(found)
        assert 0 <= used <= total < 2**64
    return bool(found)


def mounts(data: bytes) -> bool:
    proc = saved("proc/1/mounts", data).parents[1]
    shows_everyone = process_details.shows_everyone(proc, frozenset({100}))
    assert not shows_everyone or b"/proc" in data
    # The last mount covers the others.
    saved("proc/1/mounts", data + b"\nproc /proc proc rw,hidepid=2 0 0\n")
    assert not process_details.shows_everyone(proc, frozenset({100}))
    return shows_everyone


def fabric_manager_config(data: bytes) -> bool:
    saved("fabric/proc/7/comm", b"nv-fabricmanage\n")
    saved("fabric/proc/7/cmdline", b"nv-fabricmanager\0-c\0/fabric.cfg\0")
    found = fabric_manager.find(saved("fabric/fabric.cfg", data).parent, None)
    assert found
    assert not found.has_partitions or b"FABRIC_MODE" in data
    return bool(found.has_partitions)


def core_list(data: bytes) -> bool:
    saved("sys/devices/soc0/soc_id", b"jep106:036b:0241\n")
    saved("sys/devices/system/node/has_cpu", b"0\n")
    saved("sys/devices/system/node/node0/cpulist", data)
    try:
        cpus = files.read_topology(scratch()).cpus
    except ValueError as error:
        return refused(error)
    assert all(0 <= a < b < files.MAX_CORES for each in cpus for a, b in pairwise(each.cores))
    return bool(cpus)


def core_times(data: bytes) -> bool:
    ticks = files.parse_ticks(printed(data))
    for before, after in pairwise(ticks.values()):
        assert all(0 <= each <= 1 for each in (files.shares_of(before, after) or {}).values())
    return bool(ticks)


def sensor(data: bytes) -> bool:
    """The first line names a sensor, and the rest is its value."""
    name, _, value = data.partition(b"\n")
    zone, meter = "sys/class/thermal/thermal_zone0", "sys/class/hwmon/hwmon0/device"
    for path in (f"{zone}/device/description", f"{meter}/power1_oem_info"):
        saved(path, name)
    for path in (f"{zone}/temp", f"{meter}/power1_average"):
        saved(path, value)
    readings = files.read_temperatures(scratch(), [fields.TEMPERATURE])
    readings |= files.read_powers(scratch(), [fields.POWER])
    for each in readings.values():
        if isinstance(each, files.Absent):
            return refused(each.reason)
        assert -60 <= each <= 10_000
    return bool(readings)


def runtime_answer(data: bytes) -> bool:
    runtime = Runtime(Path("unused"))
    runtime._inspect = lambda _: asyncio.sleep(0, data)
    try:
        name = _LOOP.run_until_complete(runtime.name_of(_ID))
    except ActionError as error:
        return refused(error)
    name.encode()
    return bool(name)


_MEMORY = "MemTotal:       125000000 kB\nMemAvailable:   100000000 kB\nHugePages_Total:       0\n"
_PAGES = "HugePages_Total:    1000\nHugePages_Free:      500\nHugepagesize:       2048 kB\n"
_MOUNTS = ("proc /proc proc rw 0 0\n", "proc /proc proc rw,gid=100,hidepid=invisible 0 0\n")
_TIMES = "cpu  1 2\ncpu0 1 2 3 4 5 6 7 8 9 10\ncpu1 2 3 4 9 4 7 8 9 9 10\nintr 1\n"
_SENSORS = ("Thermal Zone Skt0 TJMax\n45000\n", "CPU Power Socket 1\n95000000\n")
PARSERS = [
    Parser(meminfo, (_MEMORY, _PAGES), MIB),
    Parser(mounts, _MOUNTS, MIB),
    Parser(fabric_manager_config, ["# FABRIC_MODE=0\nLOG_LEVEL=4\n FABRIC_MODE = 1\n"], MIB),
    Parser(core_list, ["0-71,80\n"], 8 * KIB),
    Parser(core_times, [_TIMES], MIB),
    Parser(sensor, _SENSORS, 8 * KIB),
    Parser(runtime_answer, [f'{{"Id":"{_ID}","Name":"/jupyter","State":{{"Pid":[1]}}}}'], MIB),
]
