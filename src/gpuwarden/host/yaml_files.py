"""Reading the YAML and JSON files that people write."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gpuwarden.host.text_files import read_text
from gpuwarden.model.errors import InputError

_MOST_NODES = 100_000
NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Keys stay as they are written: something may be called off, or 1."""
        self.flatten_mapping(node)
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def read_nodes(path: Path) -> list[yaml.Node]:
    """Each document that is not empty, with its aliases unexpanded. Raises InputError."""
    text = read_text(path)
    if text.lstrip().startswith("{"):  # YAML forbids the tabs that JSON allows
        text = text.expandtabs()
    with _explained(path):
        return [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.tag != NULL]


def read_yaml(path: Path) -> Any:
    """The file's one document, or None. Raises InputError."""
    documents = read_nodes(path)
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise InputError(f"{path}, line {line}: a second document begins; keep one")
    with _explained(path):
        for document in documents:
            # Merging expands aliases, of which a few lines can make billions.
            if _weigh(document, {}) > _MOST_NODES:
                raise ValueError("its aliases make it too large")
            return _Loader("").construct_document(document)
    return None


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    # PyYAML's own message quotes the line, which may hold a secret.
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}; correct the YAML") from error
    except Exception as error:  # a wrong tag, as in '!!int x', raises anything
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is not usable YAML ({cause}); correct it") from error


def _weigh(node: yaml.Node, known: dict[int, int]) -> int:
    if id(node) not in known:
        known[id(node)] = _MOST_NODES  # should it contain itself
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in children])
            children = [part for pair in children for part in pair]
        known[id(node)] = 1 + sum(_weigh(child, known) for child in children)
    return known[id(node)]


def _refuse_repeats(keys: list[yaml.Node]) -> None:
    seen: set[str] = set()
    for key in keys:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                problem = f"{key.value[:100]!r} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
