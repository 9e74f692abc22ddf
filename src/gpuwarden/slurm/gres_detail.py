"""The controller's notation for what a job has on one node."""

import re

from gpuwarden.model.hostlist import numbers
from gpuwarden.model.jobs import Grant

_ITEM = re.compile(r"([^,()]+)(?:\(([^()]*)\))?")
_SHARED = ("shard", "mps")
_MOST_DEVICES = 1024


def parse_grants(detail: str) -> tuple[Grant, ...]:
    """From gpu:a100:2(IDX:1-2), shard:2(IDX:3) or shard:2(0/4,2/4). Raises ValueError."""
    grants: list[Grant] = []
    for head, place in _ITEM.findall(detail.strip().lower()):
        name, *parts = head.split(":")
        if name != "gpu" and name not in _SHARED:
            continue
        count = int(parts.pop()) if parts and parts[-1].isdecimal() else 1
        kind = parts[0] if parts and parts[0] != "(null)" else ""
        if count == 0 or place == "cnt:0":
            continue
        if place.startswith("idx:"):
            indexes = numbers(place.removeprefix("idx:"), _MOST_DEVICES)
            shards = count / len(indexes) if name in _SHARED else None
            grants += (Grant(int(index), kind, shards) for index in indexes)
        elif "/" in place:
            taken = [int(each.partition("/")[0]) for each in place.split(",")]
            grants += (Grant(index, kind, each) for index, each in enumerate(taken) if each)
        else:
            grants.append(Grant(None, kind))
    return tuple(grants)
