"""The compute instances that a GPU instance can hold, and where."""

from typing import NamedTuple

from gpuwarden.sim.models import MigProfile, Model

# Slices by enum. The last two are the large one-slice profile, and one that no model has.
SLICES_BY_ENUM = (1, 2, 3, 4, 7, 8, 6, 1, 7)
_LARGE_ENUM = 7
# From Hopper on, the driver splits an instance into halves, quarters and eighths.
_SPANS = {1: 1, 2: 2, 3: 4, 4: 4, 7: 8}


class ComputeProfile(NamedTuple):
    enum: int
    slices: int
    multiprocessors: int
    # The size of its placements.
    span: int
    starts: tuple[int, ...]
    max_count: int

    @property
    def id(self) -> int:
        return id_of(self.enum)

    @property
    def is_large(self) -> bool:
        return self.enum == _LARGE_ENUM


def id_of(enum: int) -> int:
    """Return a profile's id. Ids descend as enums ascend, so that mixing them up fails."""
    return 16 - enum


def compute_profiles(model: Model, host: MigProfile) -> list[ComputeProfile]:
    """Return the profiles that fit into a GPU instance with the profile `host`."""
    is_aligned, room = model.capability >= (9, 0), host.compute_slices
    found = []
    for enum, slices in enumerate(SLICES_BY_ENUM[:_LARGE_ENUM]):
        alike = [each for each in model.profiles if each.compute_slices == slices]
        if not alike or slices > room or (slices, room) == (3, 4):
            continue
        span = _SPANS[slices] if is_aligned else slices
        starts = tuple(range(0, room - slices + 1, span if is_aligned else 1))
        count = min(len(starts), room // slices)
        found.append(ComputeProfile(enum, slices, alike[0].multiprocessors, span, starts, count))
    large = max(each.multiprocessors for each in model.profiles if each.compute_slices == 1)
    if found[0].multiprocessors < large <= host.multiprocessors:
        starts = tuple(range(0, room, 2))
        found.append(ComputeProfile(_LARGE_ENUM, 1, large, 2, starts, len(starts)))
    return found
