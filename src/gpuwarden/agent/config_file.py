"""The YAML file of options."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from gpuwarden.agent.options import OPTIONS
from gpuwarden.host.text_files import read_text
from gpuwarden.model.errors import InputError, did_you_mean

_NULL = "tag:yaml.org,2002:null"


def read_config(path: Path) -> dict[str, tuple[str, str]]:
    """For each option in the file, its text and where that stands. Raises InputError."""
    names = [option.name for option in OPTIONS]
    found: dict[str, tuple[str, str]] = {}
    for key, value in _entries(path):
        place = f"{path}, line {key.start_mark.line + 1}"
        spelled = str(key.value)[:100] if isinstance(key, yaml.ScalarNode) else "?"
        name = spelled.replace("_", "-")
        if name not in names:
            hint = did_you_mean(name.lower(), names)
            raise InputError(f"{place}: {spelled!r} is no option{hint}; see 'serve --help'")
        if name in found:
            raise InputError(f"{place}: {spelled} is set twice; remove one")
        if value.tag != _NULL:
            found[name] = (_text(value, f"{place}: {spelled}"), f"{place}: {spelled}")
    return found


def _entries(path: Path) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    # Nodes, not values: "010" and "no" stay as typed, and aliases are never expanded.
    try:
        documents = list(yaml.compose_all(read_text(path), yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}; correct the YAML") from error
    except (yaml.YAMLError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is not usable YAML ({cause}); correct it") from error
    for document in documents:
        if isinstance(document, yaml.MappingNode):
            yield from document.value
        elif document.tag != _NULL:
            raise InputError(f"{path} is not a list of options; write lines such as 'interval: 5s'")


def _text(node: yaml.Node, origin: str) -> str:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise InputError(f"{origin}: this is nested; give a single value or a flat list")
    if sum(len(item.value) for item in items) > 2**16:
        raise InputError(f"{origin}: the value is longer than 64 KiB; shorten it")
    return ",".join(item.value for item in items)
