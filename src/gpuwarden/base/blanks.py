"""Blanks in what people type."""

import re

_IDLE = re.compile(r"(?<![0-9]) | (?![0-9])")


def without_blanks(text: str) -> str:
    """One between two digits stays, so that "1 2" is refused and not taken for 12."""
    return _IDLE.sub("", " ".join(text.split()))
