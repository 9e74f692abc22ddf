"""--devices, --switch-devices and --cpu-devices."""

import re

from msgspec.structs import astuple

from fuzz.parser import ARGUMENT, Parser, cases, refused, typed
from gpuwarden.base.errors import InputError
from gpuwarden.model.devices import DEVICE_UUID
from gpuwarden.model.entities import parse_entity_selector
from gpuwarden.model.selector import Selector, parse_selector
from test_selector import test_what_is_watched
from test_use import UID


def selector(data: bytes) -> bool:
    text = typed(data)
    try:
        found = parse_selector(text)
    except InputError as error:
        return refused(error)
    assert found != Selector()
    assert not re.search(r"[0-9]\s+[0-9]", text), "two numbers were read as one"
    for each in found.boards | found.whole_gpus | found.slice_uuids | found.slice_numbers:
        assert 0 <= each <= 9999 if isinstance(each, int) else re.fullmatch(DEVICE_UUID, each)
    assert all(each.startswith("MIG-") for each in found.slice_uuids)
    terms = ["g"] * found.all_boards + ["i"] * found.all_slices + [*found.whole_gpus]
    terms += [f"g:{each}" for each in found.boards]
    terms += [f"i:{each}" for each in found.slice_uuids | found.slice_numbers]
    if len(terms) <= 100:
        assert parse_selector("+".join(terms)) == found
    return True


def entity_selector(data: bytes) -> bool:
    try:
        found = parse_entity_selector(typed(data))
    except InputError as error:
        return refused(error)
    assert all(0 <= each <= 9999 for some in astuple(found) for each in some or ())
    return True


_NAMES = {"gpu0": f"GPU-{UID}", "gpu1": f"GPU-{UID}", "slice": f"MIG-{UID}"}
_SEEDS = [
    each.format(**_NAMES, shouted_slice=f"MIG-{UID}".upper())
    for each in cases(test_what_is_watched)
]
PARSERS = [
    Parser(selector, _SEEDS, ARGUMENT),
    Parser(entity_selector, ("f", "off", "g:0,2-3", "g:1+i:0-17"), ARGUMENT),
]
