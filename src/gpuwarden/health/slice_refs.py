"""Which slice an XID was about, as slices come and go."""

from gpuwarden.model.devices import Slice
from gpuwarden.model.health import GpuState, SliceRef
from gpuwarden.model.sample import Xid


def mark_of(xid: Xid, board: GpuState | None) -> SliceRef | None:
    if xid.instance_id is None:
        return None
    known = (
        each for each in (board.slices if board else ()) if each.instance_id == xid.instance_id
    )
    part = xid.slice or next(known, None)
    if part is None:
        return SliceRef(xid.instance_id)
    place = part.placement
    return SliceRef(*part.identity, place.start if place else None, place.size if place else 0)


def names(mark: SliceRef, part: Slice) -> bool:
    if not mark.uuids:
        return mark.instance_id == part.instance_id
    return (mark.instance_id, mark.uuids, mark.profile) == part.identity


def overlaps(mark: SliceRef, part: Slice) -> bool:
    """A fault that needs a reset is in the hardware, and so in any slice made of that."""
    place = part.placement
    if mark.start is None or place is None:
        return names(mark, part)
    return mark.start < place.start + place.size and place.start < mark.start + mark.size
