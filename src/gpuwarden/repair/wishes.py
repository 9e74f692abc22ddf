"""Layouts as people write them."""

import re

from gpuwarden.model.control import Term
from gpuwarden.model.errors import InputError

PROFILE = r"(?:[1-9]c\.)?[1-9]g\.[0-9]{1,4}gb(?:[+-][a-z][a-z0-9.]{0,15})*"
MOST_SLICES = 64

_TERM = re.compile(rf"({PROFILE})(?:\*([0-9]{{1,2}}))?(?:@([0-9]{{1,2}}))?")


def parse_layout(text: str) -> tuple[Term, ...]:
    """From PROFILE[*N][@START],... Raises InputError."""
    terms = []
    for item in text.lower().replace(" ", "").split(","):
        found = _TERM.fullmatch(item)
        if not found or int(found[2] or 1) == 0:
            raise InputError(
                f"{item[:80]!r} is no slice; write PROFILE[*N][@START], as in '3g.40gb@4,1g.10gb*4'"
            )
        terms.append(Term(found[1], int(found[2] or 1), int(found[3]) if found[3] else None))
    return tuple(terms)
