"""Counters files, from their bytes to the headers of a page."""

import re

from fuzz.parser import MIB, Parser, refused, saved
from gpuwarden.agent.registry import entity_fields
from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text_files import read_text
from gpuwarden.metrics.renderer import to_text
from gpuwarden.model import counters_csv
from gpuwarden.model.counters import Naming, apply_naming, default_counters
from gpuwarden.model.counters_csv import parse_counters
from gpuwarden.model.snapshot import Family
from test_counters import PLAIN

# With the whole catalogue to compare, difflib would get most of the fuzzer's time.
counters_csv.did_you_mean = lambda word, known: did_you_mean(word, known[:1])


def counters_file(data: bytes) -> bool:
    try:
        text = read_text(saved("counters.csv", data))
        counters, warnings = parse_counters(text, "file", entity_fields=entity_fields)
    except InputError as error:
        return refused(error)
    assert counters
    assert len(warnings) <= 1000
    for warning in warnings:
        refused(warning)
    assert all(each.name in text and 0 < len(each.help) <= 4096 for each in counters)
    named = apply_naming(counters, Naming.BOTH)
    assert len({each.name for each in named}) == len(named)
    for each in named:
        lines = to_text([Family(each.name, each.kind, each.help, [((), 1)])])
        assert re.fullmatch(rb"# HELP \w+ .+\n# TYPE \w+ (gauge|counter|label)\n\w+{} 1\n", lines)
    try:
        strictly = parse_counters(text, "file", strict=True, entity_fields=entity_fields)
        assert strictly == (counters, [])
    except InputError as error:
        refused(error)
        assert warnings
    return True


_SEEDS = (
    PLAIN,
    "DCGM_FI_DEV_CPU_UTIL_TOTAL,gauge,a\nDCGM_FI_DEV_NVSWITCH_LINK_FATAL_ERRORS,counter,b\n",
    PLAIN.encode("utf-16"),
    "Field;Type;Help\r\n" + PLAIN.replace(",", ";").replace("\n", "\r\n"),
    PLAIN + 'DCGM_FI_DEV_FB_USED,gauge,"Two\nlines, ""quoted"""\nDCGM_FI_DEV_TYPO,gauge\n',
    "".join(f"{each.name},{each.kind},{each.help}\n" for each in default_counters()[:8]),
)
PARSERS = [Parser(counters_file, _SEEDS, MIB)]
