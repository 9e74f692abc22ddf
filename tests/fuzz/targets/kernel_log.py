"""/dev/kmsg, as a file in the scratch folder."""

import contextlib
import math
import re

from fuzz.parser import KIB, MIB, Parser, saved, scratch
from gpuwarden.health.kernel_lines import XidLine, parse_record
from gpuwarden.health.kernel_log import KernelLog


def record(data: bytes) -> bool:
    found = parse_record(data)
    if found is None:
        return False
    head, _, message = data.partition(b";")
    assert int(head.partition(b",")[0]) <= 7, "a process can write this"
    assert message.startswith((b"NVRM: ", b"nvidia-nvswitch"))
    if isinstance(found.line, XidLine):
        assert re.match(rb"NVRM: Xid \([^)]*\): 0*%d(?![0-9])" % found.line.code, message)
    assert re.fullmatch(r"[0-9A-F]{8}:[0-9A-F]{2}:[0-9A-F]{2}(?:\.[0-7])?", found.line[0])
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
    "4,104,5000004,-;NVRM: Xid (PCI:0000:1a:00): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 04 (0x0)",
    "4,105,5000005,-;NVRM: Xid (PCI:0000:1a:00): 154, GPU recovery action changed from 0x0 (None) "
    "to 0x2 (Node Reboot Required)",
    "3,106,5000006,-;nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 12",
    "4,107,5000007,-;NVRM: GPU 0000:e1:00.0: RmInitAdapter failed! (0x62:0x40:1860)",
    "4,108,5000008,-;NVRM: GPU 0000:e1:00.0: GPU has fallen off the bus.",
)
PARSERS = [
    Parser(record, _LINES, 8 * KIB),
    Parser(stream, ["\n".join(_LINES) + "\n SUBSYSTEM=pci\n"], MIB),
    Parser(uptime, ["5000.25 9000.50\n"], 4 * KIB),
]
