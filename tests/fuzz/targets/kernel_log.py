"""/dev/kmsg, as a file in the scratch folder."""

import contextlib
import math
import re

from fuzz.parser import KIB, MIB, Parser, saved, scratch
from gpuwarden.health.kernel_log import KernelLog, parse_record


def record(data: bytes) -> bool:
    found = parse_record(data)
    if found is None:
        return False
    head, _, message = data.partition(b";")
    assert int(head.partition(b",")[0]) <= 7, "a process can write this"
    assert message.startswith(b"NVRM: Xid (")
    assert re.match(rb"[^)]*\): 0*%d(?![0-9])" % found.code, message)
    assert re.fullmatch(r"[0-9A-F]{8}:[0-9A-F]{2}:[0-9A-F]{2}", found.bus)
    assert 0 <= found.position < 2**64
    assert 0 <= found.at < math.inf
    return True


def stream(data: bytes) -> bool:
    """Reading in pieces must give what reading line by line does."""
    saved("dev/kmsg", data)
    with contextlib.closing(KernelLog(scratch())) as log:
        found = log.read()
        while log.has_more:
            found += log.read()
    assert found == [*filter(None, map(parse_record, data.split(b"\n")[:-1]))]
    return bool(found)


def uptime(data: bytes) -> bool:
    saved("proc/uptime", data)
    found = KernelLog(scratch()).uptime()
    assert found is None or 0 <= found < 2**32
    return found is not None


_LINES = (
    "4,100,5000000,-;NVRM: Xid (PCI:0000:1a:00): 79, pid=1, name=x, GPU has fallen off the bus.",
    "4,101,5000001,-,caller=T1;NVRM: Xid (PCI:0000:2b:00 GPU-I:01 GPU-CI:00): 95, x",
    "3,102,5000002,c;NVRM: Xid (0000:1a:00.0): 13, x",
    "12,103,5000003,-;NVRM: Xid (PCI:0000:1a:00): 48, x",
)
PARSERS = [
    Parser(record, _LINES, 8 * KIB),
    Parser(stream, ["\n".join(_LINES) + "\n SUBSYSTEM=pci\n"], MIB),
    Parser(uptime, ["5000.25 9000.50\n"], 4 * KIB),
]
