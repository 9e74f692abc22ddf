"""Counts XIDs by slice and code, as slices come and go."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.model.devices import Slice, Status
from gpuwarden.model.health import GpuHealth, GpuState, SliceRef, StoredCount, XidCount
from gpuwarden.model.sample import Xid

NVML = "nvml"
# NVML can be this late about a GPU that hangs.
_MAX_LAG = 120.0
_USUAL_LAG = 2.0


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


_Kind = tuple[str, int | None, int]


class _Lead(NamedTuple):
    """How many XIDs of a kind one source has reported before the other, and since when."""

    source: str
    times: int
    since: float
    # After a repair: when that was, and until when the other source's copies may still come.
    repaired_at: float = 0.0
    until: float = math.inf


class XidDeduplicator:
    """Counts an XID once, although NVML and the kernel log both report most of them."""

    def __init__(self) -> None:
        self._leads: dict[_Kind, _Lead] = {}
        self._before_repairs: dict[_Kind, list[_Lead]] = {}

    def shorten_window(self, gpu_uuid: str, now: float, *, awaits_nvml: bool) -> None:
        """After a repair, treat only a copy that is already on its way as a duplicate.

        With `awaits_nvml`, NVML's copies may come until the GPU has answered, as after a stall.
        """
        for key in [each for each in self._leads if each[0] == gpu_uuid]:
            lead = self._leads.pop(key)
            until = math.inf if awaits_nvml and lead.source != NVML else now + _USUAL_LAG
            kept = self._before_repairs.setdefault(key, [])
            kept.append(lead._replace(repaired_at=now, until=until))

    def note_readings(self, gpus: Mapping[str, GpuState], now: float) -> None:
        """Stop waiting for the copies of GPUs that have answered since their repair."""
        earlier, self._before_repairs = self._before_repairs, {}
        for key, leads in earlier.items():
            gpu = gpus.get(key[0])
            for lead in leads:
                if gpu and gpu.status is Status.UP and gpu.read_at > lead.repaired_at:
                    lead = lead._replace(until=min(lead.until, now + _USUAL_LAG))
                if lead.times and _is_open(lead, now):
                    self._before_repairs.setdefault(key, []).append(lead)

    def new_among(self, xid: Xid, source: str, now: float) -> int:
        """Return how many of these XIDs the other source has not reported already."""
        key, times = (xid.gpu_uuid, xid.instance_id, xid.code), xid.count
        for number, earlier in enumerate(leads := self._before_repairs.get(key, [])):
            if earlier.source != source and _is_open(earlier, now):
                leads[number] = earlier._replace(times=max(0, earlier.times - times))
                times = max(0, times - earlier.times)
        if not times:
            return 0
        last = self._leads.pop(key, _Lead(source, 0, now))
        lead = last.times if _is_open(last, now) else 0
        if last.source == source:
            self._leads[key] = _Lead(source, lead + times, now)
            return times
        if lead >= times:
            self._leads[key] = last._replace(times=lead - times)
            return 0
        self._leads[key] = _Lead(source, times - lead, now)
        return times - lead


def _is_open(lead: _Lead, now: float) -> bool:
    return now <= min(lead.until, lead.since + _MAX_LAG)
