"""Mutations that flipping bytes seldom finds."""

import random
import re

_PIECE = re.compile(rb'"[^"\n]*"|[0-9]+|[A-Za-z_]+|.', re.DOTALL)
_NUMBERS = (
    *("0", "-1", "1_0", "1 0", "1e308", "-1e308", "nan", "inf", "0x" + "f" * 4000, "1:1:1"),
    *(str(2**32), str(2**64), "9" * 400, "9" * 5000, "\u0663", "\u00b2", "0-9999", "[1-99999]"),
)
_STRINGS = ('""', r'"\u0000"', r'"\ud800"', r'"a\nb"', '"../x"', '"/x"', "null", "[]", "{}")
_OTHERS = (
    *("\0", "\r", "\n", "\u00a0", "\u2028", "\u0130", "\ufeff", "\udcff", "x" * 2000, "[" * 2000),
    *("&a ", "*a", "<<: ", "!!binary ", "!!set ", "? ", "%c", "/(?a)(?u)/", "no_consume"),
)


def _span(data: bytes, rng: random.Random, max_size: int) -> tuple[int, int]:
    pieces = [each.span() for each in _PIECE.finditer(data)] or [(0, 0)]
    first = rng.randrange(len(pieces))
    return pieces[first][0], pieces[min(first + rng.randrange(max_size), len(pieces) - 1)][1]


def with_edge_case(data: bytes, rng: random.Random) -> bytes:
    """Replace one token with an edge case of its kind, so that JSON mostly stays JSON."""
    start, end = _span(data, rng, 1)
    alike = _NUMBERS if data[start:end].isdigit() else _OTHERS
    alike = _STRINGS if data[start:end].startswith(b'"') else alike
    piece = rng.choice(alike if rng.random() < 0.8 else _NUMBERS + _STRINGS + _OTHERS)
    return data[:start] + piece.encode(errors="surrogateescape") + data[end:]


def split_for_repeating(data: bytes, rng: random.Random) -> tuple[bytes, bytes, bytes]:
    """Split into a head, a part to repeat, and a tail that may make a pattern fail late."""
    if rng.random() < 0.4:
        data = with_edge_case(data, rng)
    start, end = _span(data, rng, rng.choice((1, 1, 2, 4, 8, 32)))
    if rng.random() < 0.25:
        start, end = data.rfind(b"\n", 0, start) + 1, data.find(b"\n", end) + 1 or len(data)
    tail = rng.choice((data[end:], data[end:], b"", b"\n!", b"!" + data[end:]))
    return data[:start], data[start:end] or b" ", tail
