"""MIG layouts, as they are typed and in other tools' files, and placing them on an H100."""

import json
import re
from collections.abc import Sequence

import msgspec

from fuzz.parser import ARGUMENT, MIB, Parser, refused, saved, typed
from gpuwarden.base.errors import InputError
from gpuwarden.cli.mig_files import read_layouts
from gpuwarden.model.control import SliceRequest
from gpuwarden.repair.layout_requests import parse_layout
from gpuwarden.repair.placing import place
from test_mig_layouts import H100, PARTED


def _place(terms: Sequence[SliceRequest]) -> None:
    placed = place(terms, H100, (), (), 9)
    slots = [slot for each in placed for slot in range(each.start, each.start + each.size)]
    assert len(set(slots)) == len(slots)
    assert set(slots) <= set(range(8))


def layout(data: bytes) -> bool:
    try:
        _place(parse_layout(typed(data)))
    except InputError as error:
        return refused(error)
    assert not re.search(rb"[0-9] +[0-9]", data), "two numbers were read as one"
    return True


def layout_file(data: bytes) -> bool:
    try:
        layouts = read_layouts(saved("layout.yaml", data), "mixed")
        msgspec.json.encode(layouts)
        for layout in layouts:
            assert layout.mig or not layout.slices
            _place(layout.slices)
    except InputError as error:
        return refused(error)
    return True


_IN_CONFIG_MAP = f"kind: Role\n---\nkind: ConfigMap\ndata:\n  config.yaml: {json.dumps(PARTED)}\n"
PARSERS = [
    Parser(layout, ("1g.10gb*2@4, 4G.40GB", "1c.3g.40gb*2,2c.3g.40gb", "1g.10gb+me"), ARGUMENT),
    Parser(layout_file, (PARTED, _IN_CONFIG_MAP, '{\n\t"GPUPartitionSize": "1g.10gb"\n}'), MIB),
]
