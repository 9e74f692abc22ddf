"""Parses the notation for layouts on the command line."""

import re

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted, without_blanks
from gpuwarden.model.control import LayoutRequest, SliceRequest

PROFILE = r"(?:[1-9]c\.)?[1-9]g\.[0-9]{1,4}gb(?:[+-][a-z][a-z0-9.]{0,15}){0,4}"
MAX_SLICES = 64

_SLICES = re.compile(rf"({PROFILE})(?:\*([0-9]{{1,2}}))?(?:@([0-9]{{1,2}}))?")


def parse_layout(text: str) -> tuple[SliceRequest, ...]:
    """Parse PROFILE[*N][@START],... Raises InputError."""
    requests = []
    for item in without_blanks(text.lower()).split(","):
        found = _SLICES.fullmatch(item)
        if not found or int(found[2] or 1) == 0:
            raise InputError(
                f"{quoted(item)} is not a slice; "
                "write PROFILE[*N][@START], as in '3g.40gb@4,1g.10gb*4'"
            )
        requests.append(
            SliceRequest(found[1], int(found[2] or 1), int(found[3]) if found[3] else None)
        )
        if sum(each.count or 1 for each in requests) > MAX_SLICES:
            raise InputError(f"the layout has over {MAX_SLICES} slices; give those of one GPU")
    return tuple(requests)


def parse_layout_or_mode(text: str) -> LayoutRequest:
    """Parse a layout for every GPU, or "on" or "off" for MIG without slices. Raises InputError."""
    if (mode := text.strip().lower()) in ("on", "off"):
        return LayoutRequest(None, mode == "on")
    return LayoutRequest(None, True, parse_layout(text))
