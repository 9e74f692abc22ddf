"""What XID codes mean, and what to do about them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import quoted
from gpuwarden.model.health import Action

# NVML's own code for an XID that it does not know.
HIGHEST_XID = 999
# It becomes the value of a label.
_LONGEST_MEANING = 256


class XidRule(NamedTuple):
    action: Action
    meaning: str


_NONE, _APP, _RESET = Action.NONE, Action.RESTART_APP, Action.RESET

# Where NVIDIA's advice depends on details that events lack, the driver's recovery action decides.
_ROWS = {
    8: (_APP, "A channel stalled"),
    11: (_APP, "Bad command stream"),
    13: (_APP, "A kernel raised an exception"),
    25: (_APP, "Bad command stream"),
    31: (_APP, "Access to a bad memory address"),
    32: (_APP, "Corrupt command stream"),
    38: (_NONE, "Firmware fault"),
    **dict.fromkeys((39, 40, 41), (_APP, "Copy engine fault")),
    43: (_NONE, "A channel was stopped after a software fault"),
    44: (_NONE, "Fault while switching contexts"),
    45: (_NONE, "Work was torn down after a kill or another error"),
    46: (_RESET, "The GPU timed out"),
    48: (_RESET, "Uncorrectable ECC error"),
    62: (_RESET, "A microcontroller halted"),
    63: (_NONE, "A memory row is marked for remapping"),
    64: (Action.REPLACE, "Remapping a memory row failed"),
    68: (_APP, "Video decoder fault"),
    69: (_APP, "Illegal engine command"),
    74: (_RESET, "NVLink fault"),
    79: (Action.REBOOT, "The GPU is gone from the PCIe bus"),
    80: (_APP, "Corrupt data was sent to the GPU"),
    92: (_NONE, "Many corrected ECC errors"),
    94: (_APP, "Memory error, confined to one application"),
    95: (_RESET, "Memory error, not confined"),
    109: (_APP, "A context switch timed out"),
    110: (_RESET, "Security fault"),
    119: (_RESET, "The GSP firmware timed out"),
    120: (_RESET, "The GSP firmware failed"),
    121: (_NONE, "Error on the link to the CPU"),
    123: (Action.REPLACE, "The power controller failed to write"),
    136: (_RESET, "Link training failed"),
    137: (_NONE, "NVLink access was not permitted"),
    140: (_RESET, "Unrecovered ECC error"),
    143: (_RESET, "The GPU failed to initialise"),
    **dict.fromkeys(range(144, 151), (_NONE, "NVLink 5 fault")),
    154: (_NONE, "The driver's recovery action changed"),
    155: (_RESET, "NVLink software fault"),
    156: (_RESET, "A part of the GPU was retired"),
    158: (_RESET, "Fatal timeout"),
    **dict.fromkeys((171, 172), (_NONE, "Details of an uncorrectable ECC error")),
}
RULES = {code: XidRule(*row) for code, row in _ROWS.items()}

_OVERRIDE = re.compile(r"([0-9]{1,3})(?:-([0-9]{1,3}))?\s*=([^:]*)(?::(.*))?")


def rule_for(code: int, overrides: Mapping[int, XidRule]) -> XidRule:
    """Look up an XID, first in the operator's overrides and then in the built-in table."""
    if code == 0:
        return XidRule(_NONE, "No Error")  # dcgm-exporter's text, which queries filter on
    return overrides.get(code) or RULES.get(code) or XidRule(_NONE, f"XID {code}")


def parse_overrides(text: str) -> dict[int, XidRule]:
    """Parse a text such as "109=reset,144-150=reset:NVLink fault". Raises InputError."""
    given: dict[int, XidRule] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        found = _OVERRIDE.fullmatch(item)
        if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
            raise InputError(
                f"{quoted(item)} is not a rule; write 109=reset or 144-150=reset:its meaning, "
                f"with codes from 1 to {HIGHEST_XID}"
            )
        word = found[3].strip().lower().replace("-", "_")
        if word not in list(Action):
            hint = did_you_mean(word, Action)
            raise InputError(
                f"{quoted(word)} is not an action{hint}; use one of {', '.join(Action)}"
            )
        meaning = " ".join((found[4] or "").split())
        if len(meaning) > _LONGEST_MEANING or not meaning.isprintable():
            raise InputError(
                f"{quoted(meaning)} cannot be a meaning; "
                f"give up to {_LONGEST_MEANING} printable characters"
            )
        codes = range(int(found[1]), int(found[2] or found[1]) + 1)
        given |= dict.fromkeys(codes, XidRule(Action(word), meaning))
    return {
        code: XidRule(action, meaning or rule_for(code, {}).meaning)
        for code, (action, meaning) in given.items()
    }
