"""XIDs in the kernel's log, which has those too that came while nobody was listening."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_RECORD = re.compile(rb"([0-9]{1,4}),([0-9]{1,19}),([0-9]{1,19}),[^;]*;(.*)")
# At the very start, since a process's name further on can be made to look like this.
_XID = re.compile(
    rb"NVRM: Xid \((?:PCI:)?([0-9a-fA-F]{4,8}):([0-9a-fA-F]{2}):([0-9a-fA-F]{2})(?:\.[0-7])?"
    rb"(?: GPU-I:([0-9]{1,3}))?(?: GPU-CI:[0-9]+)?\): ([0-9]{1,3})\b"
)
# Higher priorities belong to other facilities, which processes can write.
_HIGHEST_KERNEL_PRIORITY = 7
_LONGEST_RECORD = 8192
_MAX_READS = 2000


class Record(NamedTuple):
    position: int
    # Seconds since the boot.
    at: float
    # As NVML spells it, without the function.
    bus: str
    instance_id: int | None
    code: int


def parse_record(line: bytes) -> Record | None:
    """One line of /dev/kmsg."""
    record = _RECORD.fullmatch(line) if len(line) <= _LONGEST_RECORD else None
    if not record or int(record[1]) > _HIGHEST_KERNEL_PRIORITY:
        return None
    found = _XID.match(record[4])
    if not found:
        return None
    bus = f"{int(found[1], 16):08X}:{found[2].decode()}:{found[3].decode()}".upper()
    instance_id = int(found[4]) if found[4] else None
    return Record(int(record[2]), int(record[3]) / 1e6, bus, instance_id, int(found[5]))


class KernelLog:
    """Reads from the oldest record that the kernel still has, and never blocks."""

    def __init__(self, host_root: Path) -> None:
        self.path = host_root / "dev/kmsg"
        # Whether the last reading stopped short of the end.
        self.has_more = False
        self._uptime = host_root / "proc/uptime"
        self._descriptor: int | None = None
        self._rest = b""

    @property
    def descriptor(self) -> int | None:
        return self._descriptor

    def uptime(self) -> float | None:
        try:
            found = re.match(rb"[0-9]{1,9}(?:\.[0-9]+)?(?!\S)", self._uptime.read_bytes())
        except OSError:
            return None
        return float(found[0]) if found else None

    def read(self) -> list[Record]:
        """Raises OSError."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        found: list[Record] = []
        for _ in range(_MAX_READS):
            try:
                data = os.read(self._descriptor, _LONGEST_RECORD)
            except BrokenPipeError:  # the kernel has overwritten what we had not read yet
                continue
            except BlockingIOError:
                data = b""
            self.has_more = bool(data)
            *lines, rest = (self._rest + data).split(b"\n")
            self._rest = rest[: _LONGEST_RECORD + 1]  # so that one too long stays too long
            found += filter(None, map(parse_record, lines))
            if not data or len(found) >= _MAX_READS:
                break
        return found

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._rest, self.has_more = None, b"", False
