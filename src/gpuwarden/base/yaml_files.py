"""Reads the YAML and JSON files that people write, within the limits of docs/limits.md."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief, quoted
from gpuwarden.base.text_files import read_text

NULL = "tag:yaml.org,2002:null"
# The limit on the value of one option.
LONGEST_VALUE = 2**16

_MAX_ITEMS, _MAX_DEPTH = 20_000, 32
_TOO_DEEP = f"it is nested over {_MAX_DEPTH} levels deep"
_FORBIDDEN = {each: f"no key or value may begin with '{each}'" for each in "`@%"}
_FORBIDDEN["\t"] = "a tab stands where YAML needs spaces"
_MAX_EXPANDED_ITEMS, _MAX_EXPANDED_CHARACTERS = 100_000, 4 * 2**20
# Converting 1:1:1:… takes quadratic time, and Python refuses to print a huge number.
_MAX_NUMBER_LENGTH = 100
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
# Text that is copied from a web page has these spaces. YAML takes them for letters.
_ODD_SPACES = "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"
_ODD_AS_SYNTAX = re.compile("(?:^-|:){0}|^{0}++ *+(?:-|$)|{0}#".format(f"[{_ODD_SPACES}]"))
_SURROGATE_PAIR = re.compile(r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w")


class _Composer(yaml.composer.Composer, yaml.resolver.Resolver):
    """Builds the nodes of a text, and stops as soon as it passes a limit."""

    def __init__(self, text: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.Resolver.__init__(self)
        # libyaml is in all of PyYAML's wheels. Like Go's parser, it allows tabs between values.
        parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
        self.check_event, self.get_event = parser.check_event, parser.get_event
        self.peek_event, self.dispose = parser.peek_event, parser.dispose
        self._items = self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._items, self._depth = self._items + 1, self._depth + 1
        if self._items > _MAX_ITEMS:
            raise ValueError(f"it has over {_MAX_ITEMS} items")
        if self._depth > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        event = self.peek_event()
        if isinstance(event, yaml.ScalarEvent) and not event.style and not event.value.isascii():
            is_key = isinstance(parent, yaml.MappingNode) and index is None
            if (is_key and event.value[0] in _ODD_SPACES) or _ODD_AS_SYNTAX.search(event.value):
                raise _error("a plain space is needed", event)
            event.value = event.value.strip(f" {_ODD_SPACES}")
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.ScalarEvent) and re.search(r"[\0\ud800-\udfff]", node.value):
            raise _error("an escape stands for NUL, or for half a character", node)
        if node.tag in _NUMBERS and len(node.value) > _MAX_NUMBER_LENGTH:
            raise _error(f"a number is over {_MAX_NUMBER_LENGTH} characters long", node)
        self._depth -= 1
        return node


class _Constructor(yaml.constructor.SafeConstructor):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Keep keys as text, since a user or a layout may be called off, or 1."""
        self.flatten_mapping(node)
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


class _TextConstructor(_Constructor):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag != NULL:
            return node.value
        return super().construct_object(node, deep)


def read_nodes(path: Path) -> list[yaml.Node]:
    """Return each document that is not empty, with its aliases unexpanded. Raises InputError."""
    return _compose(read_text(path), path)


def read_yaml(path: Path, *, as_text: bool = False) -> Any:
    """Return the file's one document, or None. Raises InputError.

    With `as_text`, values such as no, 010 and 12:30 stay as they are written.
    """
    documents = read_nodes(path)
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise InputError(f"{path}, line {line}: a second document begins; keep only one")
    constructor = _TextConstructor if as_text else _Constructor
    return _construct(documents[0], path, constructor) if documents else None


def parse_documents(text: str, origin: str) -> list[Any]:
    """Return each document that is not empty. Errors name `origin`. Raises InputError."""
    # As one list, so that the limits hold for all of them together.
    documents = yaml.SequenceNode("tag:yaml.org,2002:seq", _compose(text, origin))
    return list(_construct(documents, origin, _Constructor))


def _compose(text: str, origin: Path | str) -> list[yaml.Node]:
    with _as_input_error(origin, text):
        if text.lstrip().startswith("{"):  # YAML lacks JSON's tabs and its pairs of escapes
            text = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text.expandtabs())
        nodes = yaml.compose_all(text, _Composer)  # type: ignore[arg-type]
        return [node for node in nodes if node.tag != NULL]


def _construct(node: yaml.Node, origin: Path | str, constructor: type[_Constructor]) -> Any:
    with _as_input_error(origin):
        _check(node, {})  # first, since a few lines of aliases can expand to billions of items
        return constructor().construct_document(node)


def _check(node: yaml.Node, sizes: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Refuse repeated keys and too large aliases. Return the expanded items and characters."""
    if id(node) not in sizes:
        sizes[id(node)] = _MAX_EXPANDED_ITEMS, 0  # in case it contains itself
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            first: dict[str, int] = {}
            for place, (key, _) in enumerate(children):
                is_name = isinstance(key, yaml.ScalarNode) and key.value != "<<"
                if is_name and first.setdefault(key.value, place) != place:
                    raise _error(f"{quoted(key.value)} is set twice", key)
            children = [part for pair in children for part in pair]
        parts = [_check(child, sizes) for child in children]
        items = 1 + sum(each for each, _ in parts)
        characters = sum(each for _, each in parts) if children else len(node.value)
        if items > _MAX_EXPANDED_ITEMS or characters > _MAX_EXPANDED_CHARACTERS:
            raise ValueError("its aliases make it too large")
        sizes[id(node)] = items, characters
    return sizes[id(node)]


def _error(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


@contextlib.contextmanager
def _as_input_error(origin: Path | str, text: str = "") -> Iterator[None]:
    # PyYAML's own message quotes the line, which may hold a secret.
    try:
        yield
    except yaml.MarkedYAMLError as error:
        lines, problem = text.splitlines(), brief(error.problem, 200)
        if problem == "exceeded maximum nesting depth":  # libyaml looks ahead, to its own limit
            raise InputError(f"{origin} is not usable YAML ({_TOO_DEEP}); correct it") from error
        if "cannot start any token" in problem and (at := error.problem_mark):
            found = "".join(lines[at.line : at.line + 1])[at.column : at.column + 1]
            problem = _FORBIDDEN.get(found, problem)
        numbers = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        # libyaml puts the end of a text on a line of its own.
        number = min(numbers[-1], len(lines) or numbers[-1]) if numbers else None
        for each in numbers:
            if odd := re.search(f"[{_ODD_SPACES}]", "".join(lines[each - 1 : each])):
                name = f"{unicodedata.name(odd[0]).lower()} (U+{ord(odd[0]):04X})"
                number, problem = each, f"{problem}, and this line has the character {name}"
                break
        place = f"{origin}, line {number}" if number else origin
        raise InputError(f"{place}: {problem}; correct the YAML") from error
    except Exception as error:  # a wrong tag, as in '!!int x', can raise anything
        cause = brief(str(error).partition("\n")[0], 200)
        raise InputError(f"{origin} is not usable YAML ({cause}); correct it") from error
