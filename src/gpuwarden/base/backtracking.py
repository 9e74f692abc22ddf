"""Bounds the work of Python's regular expressions, whose engine backtracks."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple


class _Work(NamedTuple):
    # In how many ways an item can match from one position. What follows is tried after each.
    ways: float
    # The steps that it takes to try all these ways.
    steps: float


def max_steps(expression: re.Pattern[str], length: int) -> float:
    """Return an upper bound for one search in `length` characters. It may be infinite."""
    try:
        items = _parse(expression.pattern)
        steps = sum(_of_sequence(items, length))
    except (AttributeError, OverflowError, RecursionError):
        return math.inf
    is_anchored = bool(items) and str(items[0][1]) in ("AT_BEGINNING", "AT_BEGINNING_STRING")
    return steps + length if is_anchored else steps * (length + 1)


def _parse(pattern: str) -> list[tuple[Any, Any]]:
    """Return a pattern's syntax tree, for which Python has no public API.

    Raises AttributeError on a Python that has moved its private parser.
    """
    return list(re._parser.parse(pattern))  # type: ignore[attr-defined]


def _of_sequence(items: Iterable[tuple[Any, Any]], length: int) -> _Work:
    ways = steps = 1.0
    for kind, argument in items:
        work = _of_item(str(kind), argument, length)
        ways, steps = ways * work.ways, steps + ways * work.steps
    return _Work(ways, steps)


def _of_item(kind: str, argument: Any, length: int) -> _Work:
    match kind:
        case "LITERAL" | "NOT_LITERAL" | "ANY" | "AT" | "FAILURE":
            return _Work(1, 1)
        case "IN":
            return _Work(1, len(argument))
        case "GROUPREF":
            return _Work(1, length)
        case "SUBPATTERN":
            return _of_sequence(argument[-1], length)
        case "ASSERT" | "ASSERT_NOT":
            return _Work(1, _of_sequence(argument[-1], length).steps)
        case "ATOMIC_GROUP":
            return _Work(1, _of_sequence(argument, length).steps)
        case "BRANCH":
            branches = [_of_sequence(each, length) for each in argument[-1]]
            return _Work(sum(each.ways for each in branches), sum(each.steps for each in branches))
        case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
            fewest, most, body = argument
            # Past the minimum count, a round that matches nothing is the last.
            rounds = min(most, fewest + length + 1)
            once = _of_sequence(body, length)
            ways = (rounds + 1) * once.ways**rounds
            return _Work(1 if kind == "POSSESSIVE_REPEAT" else ways, ways * once.steps)
    return _Work(math.inf, math.inf)
