"""The YAML file of options."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from gpuwarden.agent.options import all_options
from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import quoted
from gpuwarden.base.yaml_files import LONGEST_VALUE, NULL, read_nodes


def read_config(path: Path) -> dict[str, tuple[str, str]]:
    """Return the text and the place of each option in the file. Raises InputError."""
    names = list(all_options())
    found: dict[str, tuple[str, str]] = {}
    for key, value in _entries(path):
        place = f"{path}, line {key.start_mark.line + 1}"
        spelled = str(key.value)[:100] if isinstance(key, yaml.ScalarNode) else "?"
        name = spelled.replace("_", "-")
        if name not in names:
            hint = did_you_mean(name.lower(), names)
            raise InputError(
                f"{place}: {quoted(spelled)} is not an option{hint}; see 'serve --help'"
            )
        if name in found:
            raise InputError(f"{place}: {spelled} is set twice; remove one")
        if value.tag != NULL:
            found[name] = (_text(value, f"{place}: {spelled}"), f"{place}: {spelled}")
    return found


def _entries(path: Path) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    # Nodes, not values: "010" and "no" stay as typed, and aliases are never expanded.
    for document in read_nodes(path):
        if not isinstance(document, yaml.MappingNode):
            raise InputError(f"{path} is not a list of options; write lines such as 'interval: 5s'")
        yield from document.value


def _text(node: yaml.Node, origin: str) -> str:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise InputError(f"{origin}: this is nested; give a single value or a flat list")
    if sum(len(item.value) + 1 for item in items) - 1 > LONGEST_VALUE:
        raise InputError(f"{origin}: the value is longer than 64 KiB; shorten it")
    return ",".join(item.value for item in items)
