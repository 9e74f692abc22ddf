"""Parses the lines that the GPU's and the NVSwitch's drivers write to the kernel log."""

import re
from typing import NamedTuple

from gpuwarden.model.health import Action
from gpuwarden.model.xids import RECOVERY_XID, action_for_recovery

LONGEST_RECORD = 8192
_RECORD = re.compile(rb"([0-9]{1,4}),([0-9]{1,19}),([0-9]{1,19}),[^;]*;(.*)")
# Higher priorities belong to other facilities, which processes can write.
_HIGHEST_KERNEL_PRIORITY = 7
_BUS = rb"(?P<bus>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?P<function>\.[0-7])?"
# Each must match at the very start, since a process's name further on can be made to look like it.
_XID = re.compile(
    rb"NVRM: Xid \((?:PCI:)?" + _BUS + rb"(?: GPU-I:(?P<instance>[0-9]{1,3}))?(?: GPU-CI:[0-9]+)?"
    rb"\): (?P<code>[0-9]{1,3})\b(?P<rest>.*)"
)
_SXID = re.compile(
    rb"nvidia-nvswitch[0-9]{1,3}: SXid \(PCI:" + _BUS + rb"\): (?P<code>[0-9]{1,5}), "
    rb"(?P<word>Fatal|Non-fatal)\b"
)
_UUID = re.compile(rb"NVRM: GPU at (?:PCI:)?" + _BUS + rb": (?P<uuid>GPU-[0-9a-f-]{36})")
_FAILED_START = re.compile(rb"NVRM: GPU " + _BUS + rb": RmInitAdapter failed")
_OFF_BUS = re.compile(
    rb"NVRM: (?:GPU (?:at )?|The NVIDIA GPU )" + _BUS + rb"[^;]{0,120}?fallen off the bus"
)
# A process's name has at most 15 characters, so it cannot imitate the whole of either.
_NVLINK_SEVERITY = re.compile(rb"\b(Fatal|Nonfatal) +XC[0-9]+ +i[0-9]+ +Link +-?[0-9]")
_RECOVERY = re.compile(rb"recovery action changed from .* to 0x([0-9a-fA-F]{1,8}) \(")
_NVLINK_XIDS = range(144, 151)
# These are fatal whatever their line says.
_ALWAYS_FATAL_SXIDS = frozenset((10003, 12020, 22003, 22011, *range(23001, 23018)))


class XidLine(NamedTuple):
    # As NVML spells it, without the function.
    bus: str
    instance_id: int | None
    code: int
    # What the rest of the line calls for, if it says.
    action: Action | None


class SwitchLine(NamedTuple):
    """The first line of an NVSwitch's error. Those that follow it are not parsed."""

    pci_bus_id: str
    code: int
    is_fatal: bool


class GpuLine(NamedTuple):
    """A line that names a GPU, or says that the driver cannot use it."""

    bus: str
    uuid: str = ""
    has_failed_to_start: bool = False
    has_left_bus: bool = False


class Record(NamedTuple):
    position: int
    # Seconds since the boot.
    at: float
    line: XidLine | SwitchLine | GpuLine


def parse_record(text: bytes) -> Record | None:
    """Parse one line of /dev/kmsg. Returns None unless the kernel wrote it, and it matters."""
    record = _RECORD.fullmatch(text) if len(text) <= LONGEST_RECORD else None
    if not record or int(record[1]) > _HIGHEST_KERNEL_PRIORITY:
        return None
    line = _parse_line(record[4]) if record[4].startswith((b"NVRM: ", b"nvidia-nvsw")) else None
    return Record(int(record[2]), int(record[3]) / 1e6, line) if line else None


def _parse_line(text: bytes) -> XidLine | SwitchLine | GpuLine | None:
    if found := _XID.match(text):
        instance_id, code = int(found["instance"]) if found["instance"] else None, found["code"]
        return XidLine(_bus(found), instance_id, int(code), _action(int(code), found["rest"]))
    if found := _SXID.match(text):
        bus_id = _bus(found) + (found["function"] or b".0").decode()
        is_fatal = found["word"] == b"Fatal" or int(found["code"]) in _ALWAYS_FATAL_SXIDS
        return SwitchLine(bus_id, int(found["code"]), is_fatal)
    if found := _UUID.match(text):
        return GpuLine(_bus(found), uuid=found["uuid"].decode())
    if found := _FAILED_START.match(text):
        return GpuLine(_bus(found), has_failed_to_start=True)
    if found := _OFF_BUS.match(text):
        return GpuLine(_bus(found), has_left_bus=True)
    return None


def _bus(found: re.Match[bytes]) -> str:
    return f"{found['bus'].decode().upper():0>14}"


def _action(code: int, rest: bytes) -> Action | None:
    if code in _NVLINK_XIDS and (found := _NVLINK_SEVERITY.search(rest)):
        return Action.RESET if found[1] == b"Fatal" else None
    if code == RECOVERY_XID and (found := _RECOVERY.search(rest)):
        return action_for_recovery(int(found[1], 16))
    return None
