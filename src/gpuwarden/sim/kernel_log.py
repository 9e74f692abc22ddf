"""The lines that NVIDIA's kernel modules log, and their framing as records of /dev/kmsg."""

import re

from gpuwarden.sim.links import SWITCH_ADDRESSES
from gpuwarden.sim.state import Gpu, Instance

_WARNING = 4
_XID_TEXTS = {
    13: "Graphics Exception: ESR 0x404600=0x80000002",
    79: "GPU has fallen off the bus.",
    119: "Timeout after 6s of waiting for RPC response from GPU{index} GSP! "
    "Expected function 76 (GSP_RM_CONTROL) (0x20800a4c 0x4).",
}
RECOVERY_ACTIONS = (
    "None",
    "GPU Reset Required",
    "Node Reboot Required",
    "Drain P2P",
    "Drain and Reset",
    "Recover IMEX Domain",
)


def record(sequence: int, uptime: float, text: str) -> bytes:
    """Frame a message. The kernel escapes all but printable ASCII, so a record is one line."""
    raw = text.encode(errors="surrogateescape")
    escaped = re.sub(rb"[^ -\[\]-~]", lambda found: b"\\x%02x" % ord(found[0]), raw)
    return b"%d,%d,%d,-;%s\n" % (_WARNING, sequence, round(uptime * 1e6), escaped)


def xid(gpu: Gpu, code: int, instance: Instance | None = None) -> str:
    """Return an XID's line, which names the device's newest process if it has one."""
    pids = [load.pid for load in (instance or gpu).loads if load.pid]
    process = f"pid={pids[-1]}, name=python" if pids else "pid='<unknown>', name=<unknown>"
    text = _XID_TEXTS.get(code, "Ch 00000008").format(index=gpu.index)
    return _xid(gpu, code, f"{process}, {text}", instance)


def _xid(gpu: Gpu, code: int, text: str, instance: Instance | None = None) -> str:
    place = gpu.address.removesuffix(".0") + (f" GPU-I:{instance.gi:02}" if instance else "")
    return f"NVRM: Xid (PCI:{place}): {code}, {text}"


def link_error(gpu: Gpu, code: int, *, is_fatal: bool) -> str:
    severity, registers = "Fatal" if is_fatal else "Nonfatal", "0x021425c6" + " 0x00000000" * 5
    return _xid(gpu, code, f"NETIR_LINK_EVT {severity} XC0 i0 Link 04 ({registers})")


def recovery_action(gpu: Gpu, old: int, new: int) -> str:
    before, after = (f"{each:#x} ({RECOVERY_ACTIONS[each]})" for each in (old, new))
    return _xid(gpu, 154, f"GPU recovery action changed from {before} to {after}")


def fallen_off(gpu: Gpu) -> list[str]:
    return [xid(gpu, 79), f"NVRM: GPU {gpu.address}: GPU has fallen off the bus."]


def init_failed(gpu: Gpu) -> list[str]:
    return [
        f"NVRM: GPU {gpu.address}: RmInitAdapter failed! (0x62:0x40:1860)",
        f"NVRM: GPU {gpu.address}: rm_init_adapter failed, device minor number {gpu.minor}",
    ]


def probe_failed(gpu: Gpu) -> str:
    return (
        f"NVRM: The NVIDIA GPU {gpu.address}\n"
        f"NVRM: (PCI ID: 10de:{gpu.model.pci_device:04x}) installed in this system has\n"
        "NVRM: fallen off the bus and is not responding to commands."
    )


def switch_error(*, is_fatal: bool) -> list[str]:
    """Return an SXid's lines. Only the first says whether it is fatal."""
    code, text = (
        (20034, "Fatal, Link 12 LTSSM Fault Up")
        if is_fatal
        else (12028, "Non-fatal, Link 12 egress non-posted PRIV error (First)")
    )
    start = f"nvidia-nvswitch1: SXid (PCI:{SWITCH_ADDRESSES[1]}): {code}, "
    details = f"Severity {is_fatal:d} Engine instance 12 Sub-engine instance 00"
    return [start + text, start + details]
