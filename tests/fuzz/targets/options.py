"""Durations, XID rules, the other options' values, and dcgm-exporter's flags."""

import os
import re
from pathlib import Path

from fuzz.parser import ARGUMENT, Parser, refused, typed
from gpuwarden.agent.options import all_options
from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError
from gpuwarden.dcgm_exporter.flags import FLAGS, parse_flags
from gpuwarden.model.xids import parse_overrides

# The options that look at a path are left out, since the path would be one of this machine.
_LOOKING = ("existing_file", "existing_folder")
_PARSES = {
    each.parse: each for each in all_options().values() if each.parse.__name__ not in _LOOKING
}


def duration(data: bytes) -> bool:
    try:
        seconds = parse_duration(typed(data))
    except InputError as error:
        return refused(error)
    assert 0 <= seconds < 1e17
    assert not re.search(rb"[0-9] +[0-9]", data), "two numbers were read as one"
    return True


def xid_actions(data: bytes) -> bool:
    try:
        rules = parse_overrides(typed(data))
    except InputError as error:
        return refused(error)
    for code, rule in rules.items():
        assert 1 <= code <= 999
        assert 0 < len(rule.meaning.encode()) <= 4 * 256
    return True


def any_option(data: bytes) -> bool:
    taken = False
    for parse, option in _PARSES.items():
        try:
            value = parse(typed(data))
        except InputError as error:
            refused(error)
            continue
        taken = True
        if isinstance(value, str | Path):
            assert b"\0" not in os.fsencode(value)
        if option.name == "dcgm-engine" and (port := re.fullmatch(r"[^/]*:([0-9]+)", value)):
            assert int(port[1]) <= 65535
    return taken


def exporter_flags(data: bytes) -> bool:
    try:
        assert parse_flags(typed(data).split("\0"), {}).keys() <= FLAGS.keys()
    except InputError as error:
        return refused(error)
    return True


_VALUES = [each.default for each in _PARSES.values() if each.default]
PARSERS = [
    Parser(duration, ("5s", "500ms", "1h 2m3.5s", "10", ".5"), ARGUMENT),
    Parser(xid_actions, ("109=reset,144-150 = restart-app:NVLink fault", "1-999=none,"), ARGUMENT),
    Parser(any_option, [*_VALUES, "[::1]:9400", "tcp://engine:5555", "team,app.io/*"], ARGUMENT),
    Parser(exporter_flags, ("-c\x001000\0--kubernetes=true\0-d=g:0\0--",), ARGUMENT),
]
