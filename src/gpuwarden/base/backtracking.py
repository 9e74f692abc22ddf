"""Bounds the work of Python's regular expressions, whose engine backtracks."""

import math
import re
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple


class _Work(NamedTuple):
    # How many ways it can match from one position. What follows it is tried after each.
    ways: float
    # To try them all.
    steps: float


def most_steps(expression: re.Pattern[str], length: int) -> float:
    """An upper bound for one search in a line of `length` characters. It may be infinite."""
    items = list(_parser.parse(expression.pattern))
    is_anchored = bool(items) and str(items[0][1]) in ("AT_BEGINNING", "AT_BEGINNING_STRING")
    try:
        steps = sum(_of_sequence(items, length))
    except (OverflowError, RecursionError):
        return math.inf
    return steps + length if is_anchored else steps * (length + 1)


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
            least, most, body = argument
            # Past the least count, a round that matches nothing is the last.
            rounds = min(most, least + length + 1)
            once = _of_sequence(body, length)
            ways = (rounds + 1) * once.ways**rounds
            return _Work(1 if kind == "POSSESSIVE_REPEAT" else ways, ways * once.steps)
    return _Work(math.inf, math.inf)
