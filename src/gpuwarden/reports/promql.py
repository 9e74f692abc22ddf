"""The series that reports read, and the pieces that queries are made of."""

import json
import re
from collections.abc import Iterable, Mapping

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted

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
# What tells apart the series that one pod has on one device. Each has a share of its own.
HOLDER_LABELS = ("container", "dra_claim_name", "dra_device_name")

# Scrapes further apart than this prove nothing about the time between them.
LONGEST_GAP = 150
# Owners also change between readings, so the reading that one first appears with is its own only
# if it is about as young as the default interval makes it.
YOUNG_READING = 6


def equal(label: str, text: str) -> str:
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
    """From the NAME=VALUE of --label."""
    matchers = []
    for pair in pairs:
        found = re.fullmatch(r"(?!__)([A-Za-z_][A-Za-z0-9_]*)=(.*)", pair, re.DOTALL)
        if not found:
            raise InputError(f"--label: {quoted(pair)} is no label and value; write cluster=east")
        matchers.append(equal(found[1], found[2]))
    return tuple(matchers)


def device_of(labels: Mapping[str, str]) -> tuple[str, str]:
    """Not by `instance` or `gpu`, which can change under a running job."""
    return labels.get("UUID", ""), labels.get("GPU_I_ID", "")
