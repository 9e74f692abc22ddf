"""Counts XIDs by slice and code, as slices come and go."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuwarden.model.devices import Slice
from gpuwarden.model.health import GpuHealth, GpuState, SliceRef, StoredCount, XidCount
from gpuwarden.model.sample import Xid


def slice_ref_of(xid: Xid, gpu: GpuState | None) -> SliceRef | None:
    """Identify the slice of an XID as exactly as possible. Returns None for the GPU's own."""
    if xid.instance_id is None:
        return None
    known = (each for each in (gpu.slices if gpu else ()) if each.instance_id == xid.instance_id)
    part = xid.slice or next(known, None)
    if part is None:
        return SliceRef(xid.instance_id)
    place = part.placement
    return SliceRef(*part.identity, place.start if place else None, place.size if place else 0)


def refers_to(ref: SliceRef, part: Slice) -> bool:
    """Whether this is the very slice that had the XID."""
    if not ref.uuids:
        return ref.instance_id == part.instance_id
    return (ref.instance_id, ref.uuids, ref.profile) == part.identity


def overlaps(ref: SliceRef, part: Slice) -> bool:
    """Whether a slice uses any of the hardware that had the XID, and so shares its fault."""
    place = part.placement
    if ref.start is None or place is None:
        return refers_to(ref, part)
    return ref.start < place.start + place.size and place.start < ref.start + ref.size


def count(health: GpuHealth, ref: SliceRef | None, code: int, times: int, last: float) -> None:
    """Add occurrences of an XID, and keep the counts in the order of their last one."""
    entry = next((each for each in health.counts if (each.slice, each.xid) == (ref, code)), None)
    if entry is None:
        entry = StoredCount(code, 0, last, ref)
        health.counts.append(entry)
    entry.count += times
    entry.last = max(entry.last, last)
    # Stable, so that of two XIDs at one moment the later stays the last.
    health.counts.sort(key=lambda each: (each.last, each is entry))


def follow_layout(
    health: GpuHealth, slices: Sequence[Slice], *, is_current: bool, gpu_has_series: bool
) -> None:
    """Drop the counts of slices that are gone. Those that were never served pass to the GPU."""
    for number, issue in enumerate(health.issues if is_current else ()):
        ref = issue.slice
        # Only its id is known, so any of the present slices may have its hardware.
        if ref and not ref.uuids and not any(refers_to(ref, part) for part in slices):
            health.issues[number] = replace(issue, slice=None)
    for entry in list(health.counts):
        if entry.slice is None:
            continue
        if any(refers_to(entry.slice, part) for part in slices):
            entry.shown = True
        elif is_current:
            health.counts.remove(entry)
            if gpu_has_series and not entry.shown:
                count(health, None, entry.xid, entry.count, entry.last)


def counts_of(health: GpuHealth, part: Slice | None, *, with_gpus: bool) -> tuple[XidCount, ...]:
    """List a slice's counts, and with `with_gpus` its GPU's. The latest comes last."""
    by_code: dict[int, XidCount] = {}
    for entry in health.counts:
        if with_gpus if entry.slice is None else part and refers_to(entry.slice, part):
            earlier = by_code.pop(entry.xid, None)
            total = entry.count + (earlier.count if earlier else 0)
            by_code[entry.xid] = XidCount(entry.xid, total, round(entry.last, 3))
    return tuple(by_code.values())
