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


_NONE, _APP, _INSPECT, _RESET = Action.NONE, Action.RESTART_APP, Action.INSPECT, Action.RESET

# Where NVIDIA's advice depends on details that events lack, the line in the kernel log decides,
# or the driver's recovery action.
_ROWS = {
    8: (_APP, "A channel stalled"),
    11: (_APP, "Bad command stream"),
    13: (_APP, "A kernel raised an exception"),
    25: (_APP, "Bad command stream"),
    31: (_APP, "Access to a bad memory address"),
    32: (_APP, "Corrupt command stream"),
    37: (_NONE, "Firmware error"),
    38: (_NONE, "Firmware fault"),
    **dict.fromkeys((39, 40, 41, 70, 71, 72, 75, 76, 77, 85), (_APP, "Copy engine fault")),
    43: (_NONE, "A channel was stopped after a software fault"),
    44: (_NONE, "Fault while switching contexts"),
    45: (_NONE, "Work was torn down after a kill or another error"),
    46: (_RESET, "The GPU timed out"),
    48: (_RESET, "Uncorrectable ECC error"),
    54: (_INSPECT, "The auxiliary power cable is not connected"),
    60: (_APP, "Video processor fault"),
    62: (_RESET, "A microcontroller halted"),
    63: (_NONE, "A memory row is marked for remapping"),
    64: (Action.REPLACE, "Remapping a memory row failed"),
    **dict.fromkeys((66, 67), (_NONE, "The driver made an illegal access")),
    **dict.fromkeys((68, 83, 84, 88, 89, 96, 97, 98), (_APP, "Video decoder fault")),
    69: (_APP, "Illegal engine command"),
    74: (_RESET, "NVLink fault"),
    78: (_NONE, "A vGPU failed to start"),
    79: (Action.REBOOT, "The GPU is gone from the PCIe bus"),
    80: (_APP, "Corrupt data was sent to the GPU"),
    **dict.fromkeys((82, *range(99, 106)), (_APP, "JPEG engine fault")),
    **dict.fromkeys((86, 139), (_APP, "Optical flow engine fault")),
    92: (_NONE, "Many corrected ECC errors"),
    93: (_NONE, "The InfoROM is written too often"),
    94: (_APP, "Memory error, confined to one application"),
    95: (_RESET, "Memory error, not confined"),
    **dict.fromkeys((106, 107), (_NONE, "Test message on the management bus")),
    109: (_APP, "A context switch timed out"),
    110: (_RESET, "Security fault"),
    119: (_RESET, "The GSP firmware timed out"),
    120: (_RESET, "The GSP firmware failed"),
    121: (_NONE, "Error on the link to the CPU"),
    123: (Action.REPLACE, "The power controller failed to write"),
    **dict.fromkeys(range(126, 136), (_APP, "Copy engine fault")),
    136: (_RESET, "Link training failed"),
    137: (_NONE, "NVLink access was not permitted"),
    140: (_RESET, "Unrecovered ECC error"),
    141: (_NONE, "Error on CUDA's fast path"),
    142: (_INSPECT, "Video encoder fault"),
    143: (_RESET, "The GPU failed to initialise"),
    **dict.fromkeys(range(144, 151), (_NONE, "NVLink 5 fault")),
    151: (Action.REBOOT, "Rotating the keys of confidential computing failed"),
    **dict.fromkeys((152, 153), (_NONE, "Deep learning accelerator fault")),
    154: (_NONE, "The driver's recovery action changed"),
    155: (_RESET, "NVLink software fault"),
    156: (_RESET, "A part of the GPU was retired"),
    157: (_NONE, "A part of the GPU could not be retired"),
    158: (_RESET, "Fatal timeout"),
    159: (_INSPECT, "Error on the coherent link to the CPU"),
    160: (_NONE, "A memory channel is marked for retirement"),
    161: (_NONE, "A memory channel could not be retired"),
    **dict.fromkeys(range(162, 166), (_NONE, "Notice about power smoothing")),
    166: (_NONE, "Link traffic before confidential computing was set up"),
    167: (_INSPECT, "Fatal PCIe timeout"),
    168: (_INSPECT, "Errors in protected memory"),
    169: (_INSPECT, "A microcontroller halted"),
    170: (_NONE, "Interrupt under confidential computing"),
    **dict.fromkeys((171, 172), (_NONE, "Details of an uncorrectable ECC error")),
}
RULES = {code: XidRule(*row) for code, row in _ROWS.items()}
RECOVERY_XID = 154
# By nvmlDeviceGpuRecoveryAction_t. 5 concerns the IMEX domain, and codes above 7 are unknown.
_RECOVERY_ACTIONS = dict.fromkeys((1, 3, 4, 6), _RESET) | dict.fromkeys((2, 7), Action.REBOOT)

_OVERRIDE = re.compile(r"([0-9]{1,3})(?:-([0-9]{1,3}))?\s*=([^:]*)(?::(.*))?")


def rule_for(code: int, overrides: Mapping[int, XidRule]) -> XidRule:
    """Look up an XID, first in the operator's overrides and then in the built-in table."""
    if code == 0:
        return XidRule(_NONE, "No Error")  # dcgm-exporter's text, which queries filter on
    return overrides.get(code) or RULES.get(code) or XidRule(_NONE, f"XID {code}")


def action_for_recovery(code: int) -> Action:
    """Return the action that is nearest to one of the driver's recovery actions."""
    return _RECOVERY_ACTIONS.get(code, _NONE)


def parse_action(text: str) -> Action:
    """Parse the name of an action. Raises InputError."""
    word = text.strip().lower().replace("-", "_")
    if word not in list(Action):
        hint = did_you_mean(word, Action)
        raise InputError(f"{quoted(word)} is not an action{hint}; use one of {', '.join(Action)}")
    return Action(word)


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
        action = parse_action(found[3])
        meaning = " ".join((found[4] or "").split())
        if len(meaning) > _LONGEST_MEANING or not meaning.isprintable():
            raise InputError(
                f"{quoted(meaning)} cannot be a meaning; "
                f"give up to {_LONGEST_MEANING} printable characters"
            )
        codes = range(int(found[1]), int(found[2] or found[1]) + 1)
        given |= dict.fromkeys(codes, XidRule(action, meaning))
    return {
        code: XidRule(action, meaning or rule_for(code, {}).meaning)
        for code, (action, meaning) in given.items()
    }
