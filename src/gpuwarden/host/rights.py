"""What the kernel lets this process do."""

import re
from pathlib import Path

_SYS_PTRACE, _SYS_ADMIN = 19, 21


def may_administer() -> bool:
    """Whether this process has CAP_SYS_ADMIN, which a reset needs even from root."""
    return _has(_SYS_ADMIN)


def may_inspect_others() -> bool:
    """Whether this process has CAP_SYS_PTRACE, to see other users' open files."""
    return _has(_SYS_PTRACE)


def _has(capability: int) -> bool:
    try:
        status = Path("/proc/self/status").read_bytes()
    except OSError:
        return False
    found = re.search(rb"^CapEff:\s*([0-9a-f]+)$", status, re.MULTILINE)
    return bool(found and int(found[1], 16) >> capability & 1)
