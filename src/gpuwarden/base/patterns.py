"""Matches names against users' patterns, in bounded time.

RE2 is loaded only where there is a pattern. Python's engine takes the syntax that RE2 lacks, such
as a lookahead, if the pattern cannot backtrack much.
"""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, cast

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief, quoted

# The limit on RE2's instructions for all the patterns of one setting. A plain character takes one.
MAX_INSTRUCTIONS = 20_000
# RE2's ceiling for a program and its cache of states. It takes only what it needs.
_MEMORY = 2 * 2**20
_MEMORY_PER_INSTRUCTION = 128
# The longest label key that Kubernetes allows.
_LONGEST_NAME = 317
_TOO_LARGE = "pattern too large"
_WILDCARD = re.compile(r"[*?\[\\]")
_WILDCARD_PART = re.compile(r"\*+|\[(?:\\.|[^\\\]])++\]|\\.|.", re.DOTALL)
_CLASS_PART = re.compile(r"\\.|.", re.DOTALL)


class Regex(NamedTuple):
    """A regular expression, for the whole of a name or for any part of it."""

    pattern: str
    is_whole: bool = False


# A plain string is a shell pattern in Go's syntax, which must match the whole name.
Pattern = str | Regex


class PatternError(InputError):
    """A pattern's syntax is wrong."""


class _Work(NamedTuple):
    # In how many ways an item can match from one position. What follows is tried after each.
    ways: float
    # The steps that it takes to try all these ways.
    steps: float


class _PythonProgram(NamedTuple):
    """An expression that only Python's engine reads."""

    expression: re.Pattern[str]
    is_whole: bool
    # Named as in RE2: the most steps for each character of a name.
    programsize: int

    def matches(self, name: str) -> bool:
        find = self.expression.fullmatch if self.is_whole else self.expression.search
        return len(name) <= _LONGEST_NAME and bool(find(name))


class Matcher:
    """Tells whether any of the patterns matches a name. Raises PatternError."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        unique = dict.fromkeys(patterns)
        self._names = frozenset(filter(_is_plain, unique))
        compiled = [_compile(each) for each in unique if not _is_plain(each)]
        # Matching takes at most this many steps for each character of a name.
        self.size: int = sum(each.programsize for each in compiled)
        self._of_python = [each for each in compiled if isinstance(each, _PythonProgram)]
        of_re2 = [each.pattern for each in compiled if not isinstance(each, _PythonProgram)]
        self._set = _as_set(of_re2, self.size) if of_re2 else None
        # Most pods have the same few keys.
        self.matches = lru_cache(maxsize=1024)(self._matches)

    def _matches(self, name: str) -> bool:
        return (
            name in self._names
            or bool(self._set and self._set.Match(_encoded(name)))
            or any(each.matches(name) for each in self._of_python)
        )


def check_patterns(patterns: Iterable[Pattern]) -> dict[Pattern, str]:
    """Return the error of each invalid pattern. Raises InputError if all are too large together."""
    wrong, size = {}, 0
    for each in dict.fromkeys(patterns):
        size += _cost_of_classes(each)
        try:
            if size <= MAX_INSTRUCTIONS and not _is_plain(each):
                size += _compile(each).programsize
        except PatternError as error:
            wrong[each] = str(error)
            size += MAX_INSTRUCTIONS + 1 if _TOO_LARGE in str(error) else 1
        if size > MAX_INSTRUCTIONS:
            raise InputError(
                f"the patterns are too many or too complex (over {MAX_INSTRUCTIONS} of RE2's "
                "instructions); use fewer, with smaller counts in {...} and without \\p classes"
            )
    return wrong


def _cost_of_classes(pattern: Pattern) -> int:
    """Estimate the cost of Unicode classes up front: under (?i), RE2 needs up to 40 ms for each."""
    text = pattern.pattern if isinstance(pattern, Regex) else ""
    ignores_case = re.search(r"\(\?[msU]*+i", text)
    return text.lower().count("\\p") * (4000 if ignores_case else 100)


def _is_plain(pattern: Pattern) -> bool:
    return isinstance(pattern, str) and not _WILDCARD.search(pattern)


def _compile(pattern: Pattern) -> Any:
    import re2

    if isinstance(pattern, Regex):
        text = f"^(?:{pattern.pattern})$" if pattern.is_whole else pattern.pattern
    else:
        text = _wildcard_as_regex(pattern)
    try:
        return re2.compile(_encoded(text), _options(_MEMORY))
    except re2.error as error:
        cause = brief(error.args[0].decode("latin-1"))
        may_be_pythons = isinstance(pattern, Regex) and _TOO_LARGE not in cause
        if may_be_pythons and (program := _compile_for_python(cast(Regex, pattern))):
            return program
        shown = quoted(pattern.pattern if isinstance(pattern, Regex) else pattern)
        raise PatternError(f"{shown} is not a valid pattern ({cause})") from error
    finally:
        re2.purge()  # its cache would keep 128 programs


def _compile_for_python(pattern: Regex) -> _PythonProgram | None:
    """Compile for Python's engine, or return None. Raises PatternError if it could stall."""
    if "[:" in pattern.pattern:  # Python would read such a class as something else
        return None
    try:
        expression = re.compile(pattern.pattern)
        size = max_steps(expression, _LONGEST_NAME) / _LONGEST_NAME
    except (re.error, ValueError, OverflowError, RecursionError):
        return None
    if size > MAX_INSTRUCTIONS:
        raise PatternError(
            f"{quoted(pattern.pattern)} is not in RE2's syntax, and could take too long on "
            "Python's engine"
        )
    return _PythonProgram(expression, pattern.is_whole, math.ceil(size))


def _as_set(expressions: list[bytes], size: int) -> Any:
    """Compile all expressions into one automaton, so that they share one bounded cache."""
    import re2

    found = re2.Set.SearchSet(_options(_MEMORY + size * _MEMORY_PER_INSTRUCTION))
    for each in expressions:
        found.Add(each)
    found.Compile()
    return found


def _options(memory: int) -> Any:
    import re2

    options = re2.Options()
    options.max_mem, options.log_errors, options.never_capture = memory, False, True
    # Label keys and field names are ASCII. In UTF-8, \pL alone takes over 1,000 instructions.
    options.encoding = re2.Options.Encoding.LATIN1
    return options


def _encoded(text: str) -> bytes:
    return re.sub(r"[^\0-\x7f]", "\xff", text).encode("latin-1")


def _wildcard_as_regex(pattern: str) -> str:
    parts = []
    for part in (found[0] for found in _WILDCARD_PART.finditer(pattern)):
        if part in ("[", "\\"):
            raise PatternError(
                f"{quoted(pattern)} is not a valid pattern (its {part} is incomplete)"
            )
        if part[0] == "[":
            is_negated = part[1] in "^!"
            items = _CLASS_PART.findall(part[1 + is_negated : -1])
            members = "".join(each if each == "-" else _literal(each[-1]) for each in items)
            parts.append(f"[{'^' if is_negated else ''}{members}]")
        else:
            parts.append({"*": ".*", "?": "."}.get(part[0]) or _literal(part[-1]))
    return rf"(?s)\A{''.join(parts)}\z"


def _literal(character: str) -> str:
    return rf"\x{_encoded(character).hex()}"


def max_steps(expression: re.Pattern[str], length: int) -> float:
    """Bound the steps of Python's backtracking engine for one search in `length` characters."""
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
