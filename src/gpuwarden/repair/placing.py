"""Chooses the placements of slices, since the driver's own choice depends on order and can fail."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.model.control import SliceRequest
from gpuwarden.model.setups import ComputeInstanceSpec, Instance, MigProfile

_SPLIT = re.compile(r"([1-9])c\.(.+)")
_PART_SIZES = (1, 2, 3, 4, 7)
_HOPPER = 9


class _Wanted(NamedTuple):
    """A slice to place, with the sizes of its compute instances."""

    profile: MigProfile
    start: int | None
    part_sizes: tuple[int, ...]


def place(
    requests: Sequence[SliceRequest],
    profiles: Sequence[MigProfile],
    present: Sequence[Instance],
    in_use: Collection[int],
    generation: int,
) -> tuple[Instance, ...]:
    """Return the layout that keeps the most present slices, first those whose starts are `in_use`.

    `generation` is the GPU's, as in `Traits`. Raises InputError when there is no layout.
    """
    wanted = _instances_for(requests, profiles, generation)
    if _is_spread_over(wanted, present):
        return tuple(present)
    wanted.sort(
        key=lambda each: (each.start is None, -each.profile.size, each.profile.id, each.part_sizes)
    )

    def kept(layout: tuple[Instance, ...]) -> tuple[int, int]:
        starts = [old.start for old in present if any(old.satisfies(new) for new in layout)]
        return sum(start in in_use for start in starts), len(starts)

    layouts = _layouts(wanted, ()) if _may_fit(wanted, profiles) else ()
    best = max(layouts, key=kept, default=None)
    if best is None:
        advice = _broken_rule(wanted, generation) or _describe(profiles)
        raise InputError(f"these slices do not fit together; {advice}")
    return tuple(sorted(best, key=lambda each: each.start))


def _is_spread_over(wanted: Sequence[_Wanted], present: Sequence[Instance]) -> bool:
    """Return whether the wanted compute instances exist already, in whichever slices."""
    asked = Counter((each.profile.id, size) for each in wanted for size in each.part_sizes)
    found = Counter((each.profile_id, part.size) for each in present for part in each.parts)
    is_free = all(each.start is None for each in wanted)
    return is_free and asked == found and all(each.parts for each in present)


def _instances_for(
    requests: Sequence[SliceRequest], profiles: Sequence[MigProfile], generation: int
) -> list[_Wanted]:
    by_name = {profile.name.lower(): profile for profile in profiles}
    wanted: list[_Wanted] = []
    parts: list[_Wanted] = []
    for request in requests:
        split = _SPLIT.fullmatch(request.profile)
        name = split[2] if split else request.profile
        if not (profile := by_name.get(name)):
            hint = did_you_mean(name, by_name)
            raise InputError(f"there is no profile {name}{hint}; {_describe(profiles)}")
        size = int(split[1]) if split else profile.compute_slices
        if size not in (sizes := _part_sizes(profile)):
            listed = ", ".join(f"{each}c" for each in sizes)
            raise InputError(f"{name} has no compute instance of {size} slices; it has {listed}")
        count = (
            profile.most * (profile.compute_slices // size)
            if request.count is None
            else request.count
        )
        if size < profile.compute_slices:
            parts += [_Wanted(profile, request.start, (size,))] * count
            continue
        for position in range(count):  # several follow each other from their start
            start = None if request.start is None else request.start + position * profile.size
            wanted.append(_Wanted(profile, start, (size,)))
    return wanted + _packed(parts, generation)


def _part_sizes(profile: MigProfile) -> list[int]:
    """Return the sizes of a profile's compute instances, which NVML lists only for a live slice."""
    # No size lies between a half and the whole.
    whole = profile.compute_slices
    return [*(size for size in _PART_SIZES if size < whole and 2 * size <= whole + 1), whole]


def _holds(profile: MigProfile, sizes: Sequence[int], generation: int) -> bool:
    """Return whether these compute instances fit. From Hopper on, each takes a power of two."""

    def room(size: int) -> int:
        return 1 << (size - 1).bit_length() if generation >= _HOPPER else size

    whole = profile.compute_slices
    return sum(sizes) <= whole and sum(map(room, sizes)) <= room(whole)


def _packed(parts: list[_Wanted], generation: int) -> list[_Wanted]:
    """Pack compute instances into as few GPU instances as will hold them, the large ones first."""
    hosts: list[_Wanted] = []
    for part in sorted(parts, key=lambda each: (each.start is None, -each.part_sizes[0])):
        for position, host in enumerate(hosts):
            sizes = host.part_sizes + part.part_sizes
            is_alike = host.profile == part.profile and part.start in (None, host.start)
            if is_alike and _holds(host.profile, sizes, generation):
                hosts[position] = host._replace(part_sizes=sizes)
                break
        else:
            hosts.append(part)
    return hosts


def _may_fit(wanted: Sequence[_Wanted], profiles: Sequence[MigProfile]) -> bool:
    """Check the limits that placements do not express."""
    counts = Counter(each.profile for each in wanted)
    compute_slices = max((each.compute_slices for each in profiles), default=0)
    return (
        all(count <= profile.most for profile, count in counts.items())
        and sum(each.profile.compute_slices for each in wanted) <= compute_slices
        # There is one set of media engines.
        and sum("+me" in each.profile.name for each in wanted) <= 1
        and not _media_conflict(wanted)
    )


def _media_conflict(wanted: Sequence[_Wanted]) -> str | None:
    """Return a profile that takes all media engines, although another slice needs some."""
    with_media = [each.profile.name for each in wanted if "-me" not in each.profile.name]
    return next((name for name in with_media if "+me.all" in name and len(with_media) > 1), None)


def _broken_rule(wanted: Sequence[_Wanted], generation: int) -> str | None:
    """Explain a broken limit that a list of the profiles would not explain."""
    if name := _media_conflict(wanted):
        return f"only -me profiles fit beside {name}, which takes all media engines"
    for profile in dict.fromkeys(each.profile for each in wanted):
        sizes = [size for each in wanted if each.profile == profile for size in each.part_sizes]
        if _holds(profile, sizes, _HOPPER - 1) and not _holds(profile, sizes, generation):
            return f"on this GPU a 3c takes the room of a 4c, and {profile.name} has room for 8"
    return None


def _layouts(
    wanted: Sequence[_Wanted], done: tuple[Instance, ...]
) -> Iterator[tuple[Instance, ...]]:
    if len(done) == len(wanted):
        yield done
        return
    slice_ = wanted[len(done)]
    profile, parts = slice_.profile, tuple(map(ComputeInstanceSpec, slice_.part_sizes))
    # Equal slices are placed in rising order, or each layout would come many times.
    lowest = done[-1].start if done and wanted[len(done) - 1] == slice_ else -1
    for start in profile.starts:
        is_free = all(start >= e.start + e.size or e.start >= start + profile.size for e in done)
        if is_free and start > lowest and slice_.start in (None, start):
            new = Instance(
                profile.name, profile.id, profile.compute_slices, start, profile.size, parts
            )
            yield from _layouts(wanted, (*done, new))


def _describe(profiles: Sequence[MigProfile]) -> str:
    listed = (
        f"{each.name} (up to {each.most}, at {'/'.join(map(str, each.starts))})"
        for each in profiles
    )
    return f"this GPU has {', '.join(listed)}"
