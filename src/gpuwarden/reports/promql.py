"""The series that reports read, and the pieces that queries are made of."""

import json
import re
from collections.abc import Iterable, Mapping

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted

# The values of the label `source` that stand for allocations.
KUBELET, SLURM, JOB_FILES = "kubelet", "slurm", "job_files"

OWNER = "gpuwarden_owner_info"
OWNER_SHARE = "gpuwarden_owner_share_ratio"
OWNER_MEMORY = "gpuwarden_owner_memory_bytes"
OWNER_UTILISATION = "gpuwarden_owner_utilization_ratio"
INFO = "gpuwarden_device_info"
SIZE = "gpuwarden_device_share_ratio"
BUSY = "gpuwarden_device_busy_seconds_total"
MEMORY = "gpuwarden_device_memory_used_bytes"
CAPACITY = "gpuwarden_device_memory_total_bytes"
ENERGY = "gpuwarden_board_energy_joules_total"
PROFILING = "gpuwarden_profiling_state"
READ_AT = "gpuwarden_device_read_timestamp_seconds"


DEVICE = "UUID, GPU_I_ID"
# The labels that tell one pod's series on one device apart. Each series has its own share.
HOLDER_LABELS = ("container", "dra_claim_name", "dra_device_name")

# Scrapes further apart than this prove nothing about the time between them.
LONGEST_GAP = 150
# Owners can change between readings. So the reading that an owner first appears with counts as
# its own only if it is at most this old, which is just over the default interval.
YOUNG_READING = 6


def equal(label: str, text: str) -> str:
    """Return a matcher for exactly this value. Raises InputError."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the {label} {quoted(text)} is not valid UTF-8; correct it") from error
    # PromQL knows all of JSON's escapes, apart from surrogate pairs.
    return f"{label}={json.dumps(text, ensure_ascii=False)}"


def one_of(label: str, texts: Iterable[str]) -> str:
    pattern = "|".join(map(re.escape, sorted(set(texts))))
    return f"{label}=~{json.dumps(pattern, ensure_ascii=False)}"


def select(name: str, *matchers: str) -> str:
    return f"{name}{{{', '.join(matchers)}}}"


def label_matchers(pairs: Iterable[str]) -> tuple[str, ...]:
    """Turn each NAME=VALUE of --label into a matcher. Raises InputError."""
    matchers = []
    for pair in pairs:
        found = re.fullmatch(r"(?!__)([A-Za-z_][A-Za-z0-9_]*)=(.*)", pair, re.DOTALL)
        if not found:
            raise InputError(f"--label: {quoted(pair)} is not NAME=VALUE; write cluster=east")
        matchers.append(equal(found[1], found[2]))
    return tuple(matchers)


def device_of(labels: Mapping[str, str]) -> tuple[str, str]:
    """Identify a series's device. Not by `instance` or `gpu`, which can change during a job."""
    return labels.get("UUID", ""), labels.get("GPU_I_ID", "")
