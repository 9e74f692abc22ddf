"""Reading the YAML and JSON files that people write."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief, quoted
from gpuwarden.base.text_files import read_text

_MAX_WRITTEN = 20_000
# With its aliases expanded.
_MAX_NODES = 100_000
_MAX_CHARACTERS = 4 * 2**20

_DEEPEST = 32
# Converting 1:1:1:… takes quadratic time, and Python refuses to print a huge number.
_LONGEST_NUMBER = 100
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
# Of an option.
LONGEST_VALUE = 2**16
NULL = "tag:yaml.org,2002:null"

# They come with text that is copied from a web page. To YAML they are letters.
_ODD_BLANKS = "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"
_ODD = f"[{_ODD_BLANKS}]"
_ODD_AS_SYNTAX = re.compile(rf"(?:^-|:){_ODD}|^{_ODD}++ *+(?:-|$)|{_ODD}#")


class _Composer(yaml.SafeLoader):
    """Refuses early, since PyYAML takes many seconds for a megabyte of small items."""

    _nodes = _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes, self._depth = self._nodes + 1, self._depth + 1
        if self._nodes > _MAX_WRITTEN:
            raise ValueError(f"it has over {_MAX_WRITTEN} items")
        if self._depth > _DEEPEST:
            raise ValueError(f"it is nested over {_DEEPEST} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        # JSON writes a character beyond U+FFFF as two escapes, which PyYAML leaves apart.
        halves = node.value.encode("utf-16", "surrogatepass")
        node.value = halves.decode("utf-16", "surrogatepass")
        if re.search(r"[\0\ud800-\udfff]", node.value):
            raise _fault("an escape stands for NUL, or for half a character", node.start_mark)
        if node.tag in _NUMBERS and len(node.value) > _LONGEST_NUMBER:
            raise _fault(f"a number is over {_LONGEST_NUMBER} characters long", node.start_mark)
        return node

    def scan_to_next_token(self) -> None:
        """YAML allows a tab wherever it does not indent. PyYAML allows none."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()

    def scan_plain(self) -> yaml.ScalarToken:
        token: yaml.ScalarToken = super().scan_plain()
        if odd := re.search(_ODD, token.value):
            is_indent = odd.start() == 0 and self.peek() == ":"
            if is_indent or _ODD_AS_SYNTAX.search(token.value):
                name = f"{unicodedata.name(odd[0]).lower()} (U+{ord(odd[0]):04X})"
                raise _fault(f"a plain space is needed in place of the {name}", token.start_mark)
            token.value = token.value.strip(f" {_ODD_BLANKS}")
        return token


def _fault(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Keys stay as they are written: something may be called off, or 1."""
        self.flatten_mapping(node)
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag != NULL:
            return node.value
        return super().construct_object(node, deep)


def read_nodes(path: Path) -> list[yaml.Node]:
    """Each document that is not empty, with its aliases unexpanded. Raises InputError."""
    return _compose(read_text(path), path)


def parse_documents(text: str, origin: str) -> list[Any]:
    """Each document that is not empty. `origin` names the text in errors. Raises InputError."""
    # As one list, so that the limits hold for all of them together.
    documents = yaml.SequenceNode("tag:yaml.org,2002:seq", _compose(text, origin))
    with _explained(origin):
        _weigh(documents, {})
        return list(_Loader("").construct_document(documents))


def _compose(text: str, origin: Path | str) -> list[yaml.Node]:
    if text.lstrip().startswith("{"):  # YAML forbids the tabs that JSON allows
        text = text.expandtabs()
    with _explained(origin):
        return [node for node in yaml.compose_all(text, _Composer) if node.tag != NULL]


def read_yaml(path: Path, *, as_text: bool = False) -> Any:
    """The file's one document, or None. Raises InputError.

    With `as_text`, values such as no, 010 and 12:30 stay as they are written.
    """
    documents = read_nodes(path)
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise InputError(f"{path}, line {line}: a second document begins; keep one")
    with _explained(path):
        for document in documents:
            # Merging expands aliases, of which a few lines can make billions.
            _weigh(document, {})
            return (_TextLoader if as_text else _Loader)("").construct_document(document)
    return None


@contextlib.contextmanager
def _explained(origin: Path | str) -> Iterator[None]:
    # PyYAML's own message quotes the line, which may hold a secret.
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{origin}{line}: {brief(error.problem, 200)}; correct the YAML"
        ) from error
    except Exception as error:  # a wrong tag, as in '!!int x', raises anything
        cause = brief(str(error).partition("\n")[0], 200)
        raise InputError(f"{origin} is not usable YAML ({cause}); correct it") from error


def _weigh(node: yaml.Node, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Its items and characters once aliases are expanded. Raises ValueError for too many."""
    if id(node) not in known:
        known[id(node)] = _MAX_NODES, 0  # should it contain itself
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in children])
            children = [part for pair in children for part in pair]
        weights = [_weigh(child, known) for child in children]
        items = 1 + sum(each for each, _ in weights)
        characters = sum(each for _, each in weights) if children else len(node.value)
        if items > _MAX_NODES or characters > _MAX_CHARACTERS:
            raise ValueError("its aliases make it too large")
        known[id(node)] = items, characters
    return known[id(node)]


def _refuse_repeats(keys: list[yaml.Node]) -> None:
    seen: set[str] = set()
    for key in keys:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                raise _fault(f"{quoted(key.value)} is set twice", key.start_mark)
            seen.add(key.value)
