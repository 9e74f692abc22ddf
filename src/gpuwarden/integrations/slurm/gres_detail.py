"""Parses Slurm's notation for the GRES that a node has, or that a job has on it."""

import contextlib
import re
from collections.abc import Sequence

from gpuwarden.base.text import quoted
from gpuwarden.integrations.slurm.hostlist import numbers
from gpuwarden.integrations.slurm.state import Amount, Grant

_ITEM = re.compile(r"([^,()]+)(?:\(([^()]*)\))?")
_SHARED = ("shard", "mps")
# The limits for one node.
MAX_DEVICES = 1024
_LONGEST_DETAIL = 2**16
_MAX_KINDS = 32


def parse_count(text: str) -> int:
    """Parse plain digits. int() alone would accept signs and underscores. Raises ValueError."""
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(f"{quoted(text)} is not a count")
    return int(text)


def _type_and_count(parts: Sequence[str]) -> tuple[str, int]:
    """Parse what follows the name in gpu:a100:2. Either may be missing. Raises ValueError."""
    count = 1
    if parts and parts[-1].isdecimal():
        parts, count = parts[:-1], parse_count(parts[-1])
    return parts[0] if parts else "", count


def parse_amounts(text: str, factor: int = 1) -> tuple[Amount, ...]:
    """Parse gpu:a100:2,shard:1 or gres/gpu:2, leaving out what is unreadable or no GPU."""
    amounts = []
    for item in text[:_LONGEST_DETAIL].lower().split(",")[:_MAX_KINDS]:
        name, *parts = re.sub(r"^gres[:/]", "", item).replace("=", ":").split(":")
        with contextlib.suppress(ValueError):
            kind, count = _type_and_count(parts)
            if count and (name == "gpu" or name in _SHARED):
                amounts.append(Amount(name, "" if kind == "(null)" else kind, count * factor))
    return tuple(amounts)


def parse_grants(detail: str) -> tuple[Grant, ...]:
    """Parse gpu:a100:2(IDX:1-2), shard:2(IDX:3) or shard:2(0/4,2/4). Raises ValueError."""
    if len(detail) > _LONGEST_DETAIL:
        raise ValueError("the GRES of a node is longer than 64 KiB")
    grants: list[Grant] = []
    for head, place in _ITEM.findall(detail.strip().lower()):
        name, *parts = head.split(":")
        if name != "gpu" and name not in _SHARED:
            continue
        kind, count = _type_and_count(parts)
        kind = "" if kind == "(null)" else kind
        if count == 0 or place == "cnt:0":
            continue
        if place.startswith("idx:"):
            indexes = numbers(place.removeprefix("idx:"), MAX_DEVICES)
            shards = count / len(indexes) if name in _SHARED else None
            grants += (Grant(int(index), kind, shards) for index in indexes)
        elif "/" in place:
            taken = [parse_count(each.partition("/")[0]) for each in place.split(",")]
            grants += (Grant(index, kind, each) for index, each in enumerate(taken) if each)
        else:
            grants.append(Grant(None, kind))
        if len(grants) > MAX_DEVICES:
            raise ValueError(f"a node has over {MAX_DEVICES} devices")
    return tuple(grants)


def counts_by_type(gres: str) -> dict[str, int]:
    """Count the GPUs of each type in gpu:a100:2,gpu:h100:no_consume:1,shard:8."""
    if len(gres) > _LONGEST_DETAIL:
        raise ValueError("the node's Gres= in slurm.conf is longer than 64 KiB")
    counts: dict[str, int] = {}
    for item in re.sub(r"\([^()]*\)", "", gres.lower()).split(","):
        name, *parts = item.split(":")
        if name == "gpu":
            kind, count = _type_and_count([part for part in parts if part != "no_consume"])
            counts[kind] = counts.get(kind, 0) + count
    return counts
