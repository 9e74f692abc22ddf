"""An option of the agent, and the parsers that options share. Each parser raises InputError."""

import os
import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief, quoted

MAX_PORT = 65535
_MAX_COUNT = 256
_MAX_NAME_LENGTH = 512


class Option(NamedTuple):
    """A flag, a variable and a key of the YAML file. One without a `placeholder` is a switch."""

    name: str
    placeholder: str | None
    default: str | None
    parse: Callable[[str], Any]
    help: str

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"GPUWARDEN_{self.key.upper()}"


def one_of(*choices: str) -> Callable[[str], str]:
    """Make a parser that accepts these words, in any case."""

    def parse(given: str) -> str:
        if given.lower() not in choices:
            raise InputError(f"{quoted(given)} is not a choice; use one of {', '.join(choices)}")
        return given.lower()

    return parse


def member_of(choices: type[StrEnum]) -> Callable[[str], StrEnum]:
    return lambda given: choices(one_of(*choices)(given))


def switch(given: str) -> bool:
    yes = ("true", "yes", "on", "1")
    return one_of(*yes, "false", "no", "off", "0")(given) in yes


def count(given: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", given) or not 1 <= int(given) <= _MAX_COUNT:
        raise InputError(f"{quoted(given)} is not a valid count; give 1 to {_MAX_COUNT}")
    return int(given)


def text(given: str) -> str:
    if not given or "\0" in given:
        raise InputError(f"{quoted(given)} is not a value; give one, or leave the option out")
    return given


def name(given: str) -> str:
    """Accept text that is short enough to be repeated on every series."""
    if len(given) > _MAX_NAME_LENGTH:
        raise InputError(f"{quoted(given)} is over {_MAX_NAME_LENGTH} characters long; shorten it")
    return text(given)


def labels(given: str) -> tuple[str, ...]:
    """Split a list of labels at its commas, and drop the repeats."""
    items = tuple(dict.fromkeys(item.strip() for item in given.split(",") if item.strip()))
    if len(items) > _MAX_COUNT:
        raise InputError(f"it lists over {_MAX_COUNT} labels; give fewer")
    return tuple(map(name, items))


def path(given: str) -> Path:
    return Path(text(given))


def host_path(given: str) -> Path:
    if not text(given).startswith("/") or not given.isprintable():
        raise InputError(f"{quoted(given)} is not an absolute path; give the path on the host")
    return Path(given)


def existing_file(given: str) -> Path:
    if not os.path.isfile(text(given)):  # noqa: PTH113 (Path.is_file raises on some errors)
        raise InputError(f"{brief(given, 400)} is not a file; give one that exists")
    return Path(given)


def existing_folder(given: str) -> Path:
    if not os.path.isdir(text(given)):  # noqa: PTH112 (Path.is_dir raises on some errors)
        raise InputError(f"{brief(given, 400)} is not a folder; give one that exists")
    return Path(given)
