"""Finds the keys of dcgm-exporter's YAML file that gpuwarden does not know."""

from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import quoted
from gpuwarden.dcgm_exporter.security import may_be_security_setting
from gpuwarden.dcgm_exporter.yaml_keys import ANY_NAME, EMPTY, known_below

# Each unknown key costs a search for the most similar known one.
_MAX_UNKNOWN = 100
_MAX_NAMES = 1000


def drop_unknown_keys(content: Any, version: str, path: Path) -> tuple[Any, list[str]]:
    """Give the content without its unknown keys, and a message about each.

    Raises InputError for a key that may be a security setting, or contains one.
    """
    complaints: list[str] = []
    names: set[str] = set()
    too_many = InputError(f"{path} has too many unknown keys; check that it is the right file")

    @cache
    def is_sensitive(name: str) -> bool:
        names.add(name)
        if len(names) > _MAX_NAMES:
            raise too_many
        return may_be_security_setting(name)

    def complain(key: str, name: str, value: Any, known: Collection[str]) -> None:
        if len(complaints) == _MAX_UNKNOWN:
            raise too_many
        hint = did_you_mean(name.lower(), known)
        complaint = f"{path}: {quoted(key)} is not a key of version {version}{hint}"
        if suspect := next(filter(is_sensitive, _keys_with_values({name: value})), None):
            subject = "it" if suspect == name else f"its key {quoted(suspect)}"
            raise InputError(
                f"{complaint}, and {subject} may be a security setting; correct or remove it"
            )
        complaints.append(complaint)

    def cleaned(node: Any, prefix: str, shown: str) -> Any:
        known = known_below(version, prefix)
        if known and isinstance(node, list):
            return [cleaned(each, prefix, shown) for each in node]
        if not known or not isinstance(node, dict):
            return node
        kept = {}
        for name, value in node.items():
            if name in known or ANY_NAME in known:
                step = name if name in known else ANY_NAME
                kept[name] = cleaned(value, f"{prefix}{step}.", f"{shown}{name}.")
            else:
                complain(f"{shown}{name}", name, value, known)
        return kept

    return cleaned(content, "", ""), complaints


def _keys_with_values(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for each in node:
            yield from _keys_with_values(each)
    elif isinstance(node, dict):
        for name, value in node.items():
            if value not in EMPTY:
                yield name
                yield from _keys_with_values(value)
