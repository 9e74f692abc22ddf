"""Finds places for slices. The driver's own choice depends on their order, and can fail."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpuwarden.model.control import Term
from gpuwarden.model.errors import InputError, did_you_mean
from gpuwarden.model.setups import Instance, MigProfile, Part

_SPLIT = re.compile(r"([1-9])c\.(.+)")
_PART_SIZES = (1, 2, 3, 4, 7)


class _Wanted(NamedTuple):
    profile: MigProfile
    start: int | None
    part_sizes: tuple[int, ...]


def place(
    terms: Sequence[Term],
    profiles: Sequence[MigProfile],
    present: Sequence[Instance],
    in_use: Collection[int],
) -> tuple[Instance, ...]:
    """Of all layouts, one that keeps the most slices, first those whose starts are `in_use`.

    Raises InputError when there is none.
    """
    wanted = _instances_for(terms, profiles)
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
        raise InputError(f"these slices do not fit together; {_describe(profiles)}")
    return tuple(sorted(best, key=lambda each: each.start))


def _is_spread_over(wanted: Sequence[_Wanted], present: Sequence[Instance]) -> bool:
    """Whether the same compute instances exist, however they are shared out."""
    asked = Counter((each.profile.id, size) for each in wanted for size in each.part_sizes)
    found = Counter((each.profile_id, part.size) for each in present for part in each.parts)
    is_free = all(each.start is None for each in wanted)
    return is_free and asked == found and all(each.parts for each in present)


def _instances_for(terms: Sequence[Term], profiles: Sequence[MigProfile]) -> list[_Wanted]:
    by_name = {profile.name.lower(): profile for profile in profiles}
    wanted: list[_Wanted] = []
    parts: list[_Wanted] = []
    for term in terms:
        split = _SPLIT.fullmatch(term.profile)
        name = split[2] if split else term.profile
        if not (profile := by_name.get(name)):
            hint = did_you_mean(name, by_name)
            raise InputError(f"there is no profile {name}{hint}; {_describe(profiles)}")
        size = int(split[1]) if split else profile.compute_slices
        if split and (size > profile.compute_slices or size not in _PART_SIZES):
            raise InputError(f"{name} has no compute instance of {size} slices; ask for another")
        count = (
            profile.most * (profile.compute_slices // size) if term.count is None else term.count
        )
        if size < profile.compute_slices:
            parts += [_Wanted(profile, term.start, (size,))] * count
            continue
        for position in range(count):  # several follow each other from their start
            start = None if term.start is None else term.start + position * profile.size
            wanted.append(_Wanted(profile, start, (size,)))
    return wanted + _packed(parts)


def _packed(parts: list[_Wanted]) -> list[_Wanted]:
    """Compute instances go into as few GPU instances as will hold them, the large ones first."""
    hosts: list[_Wanted] = []
    for part in sorted(parts, key=lambda each: (each.start is None, -each.part_sizes[0])):
        for position, host in enumerate(hosts):
            sizes = host.part_sizes + part.part_sizes
            is_alike = host.profile == part.profile and part.start in (None, host.start)
            if is_alike and sum(sizes) <= host.profile.compute_slices:
                hosts[position] = host._replace(part_sizes=sizes)
                break
        else:
            hosts.append(part)
    return hosts


def _may_fit(wanted: Sequence[_Wanted], profiles: Sequence[MigProfile]) -> bool:
    """The limits that placements do not express."""
    counts = Counter(each.profile for each in wanted)
    compute_slices = max((each.compute_slices for each in profiles), default=0)
    return (
        all(count <= profile.most for profile, count in counts.items())
        and sum(each.profile.compute_slices for each in wanted) <= compute_slices
        # There is one set of media engines.
        and sum("+me" in each.profile.name for each in wanted) <= 1
    )


def _layouts(
    wanted: Sequence[_Wanted], done: tuple[Instance, ...]
) -> Iterator[tuple[Instance, ...]]:
    if len(done) == len(wanted):
        yield done
        return
    next_up = wanted[len(done)]
    profile, parts = next_up.profile, tuple(map(Part, next_up.part_sizes))
    # Equal slices are placed in rising order, or each layout would come many times.
    lowest = done[-1].start if done and wanted[len(done) - 1] == next_up else -1
    for start in profile.starts:
        is_free = all(start >= e.start + e.size or e.start >= start + profile.size for e in done)
        if is_free and start > lowest and next_up.start in (None, start):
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
