"""Counts one GPU's XIDs, by slice and code."""

from collections.abc import Iterable

from gpuwarden.health.slice_refs import names
from gpuwarden.model.devices import Slice
from gpuwarden.model.health import GpuHealth, SliceRef, StoredCount, XidCount


def count(health: GpuHealth, mark: SliceRef | None, code: int, times: int, last: float) -> None:
    entry = next((each for each in health.counts if (each.slice, each.xid) == (mark, code)), None)
    if entry is None:
        entry = StoredCount(code, 0, last, mark)
        health.counts.append(entry)
    entry.count += times
    entry.last = max(entry.last, last)
    # Stable, so that of two XIDs at one moment the later stays the last.
    health.counts.sort(key=lambda each: (each.last, each is entry))


def make_latest(health: GpuHealth, mark: SliceRef | None, code: int) -> None:
    if any((each.slice, each.xid) == (mark, code) for each in health.counts):
        count(health, mark, code, 0, health.counts[-1].last)


def follow_layout(
    health: GpuHealth, slices: Iterable[Slice], *, is_current: bool, gpu_has_series: bool
) -> None:
    """A slice's counts go with it. If it never had a series, they pass to the GPU."""
    slices = list(slices)
    for entry in list(health.counts):
        if entry.slice is None:
            continue
        if any(names(entry.slice, part) for part in slices):
            entry.shown = True
        elif is_current:
            health.counts.remove(entry)
            if gpu_has_series and not entry.shown:
                count(health, None, entry.xid, entry.count, entry.last)


def counts_of(health: GpuHealth, part: Slice | None, *, with_gpus: bool) -> tuple[XidCount, ...]:
    """The latest comes last."""
    by_code: dict[int, XidCount] = {}
    for entry in health.counts:
        if with_gpus if entry.slice is None else part and names(entry.slice, part):
            earlier = by_code.pop(entry.xid, None)
            total = entry.count + (earlier.count if earlier else 0)
            by_code[entry.xid] = XidCount(entry.xid, total, round(entry.last, 3))
    return tuple(by_code.values())
