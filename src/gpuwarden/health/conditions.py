"""The faults that the driver reports for as long as they last."""

from gpuwarden.model import catalogue
from gpuwarden.model.devices import Status
from gpuwarden.model.health import Action, Board

LOST, HUNG, RESET_REQUIRED = "lost", "hung", "reset_required"
RECOVERY_ACTION, UNCORRECTABLE_ECC = "recovery_action", "uncorrectable_ecc"

MEANINGS = {
    LOST: "The GPU is lost",
    HUNG: "The GPU does not answer",
    RESET_REQUIRED: "The driver will not use the GPU until it is reset",
    RECOVERY_ACTION: "The driver asks for a recovery action",
    UNCORRECTABLE_ECC: "Uncorrectable ECC errors since the last reset",
    "row_remap_pending": "A memory row waits for a reset to be replaced",
    "row_remap_failed": "A memory row could not be replaced",
    "page_retirement_pending": "A memory page waits for a reset to be taken out of use",
}

_FLAGS = {
    catalogue.REMAP_PENDING: ("row_remap_pending", Action.RESET),
    catalogue.REMAP_FAILED: ("row_remap_failed", Action.REPLACE),
    catalogue.RETIREMENT_PENDING: ("page_retirement_pending", Action.RESET),
}
_DOWN = {
    Status.LOST: (LOST, Action.REBOOT),
    Status.HUNG: (HUNG, Action.RESET),
    Status.AWAITING_RESET: (RESET_REQUIRED, Action.RESET),
}
# By nvmlDeviceGpuRecoveryAction_t. 5 is about the IMEX domain, and later ones we do not know.
_RECOVERY = dict.fromkeys((1, 3, 4, 6), Action.RESET) | dict.fromkeys((2, 7), Action.REBOOT)


def conditions(board: Board, accepted_ecc_errors: int) -> dict[str, Action | None]:
    """By reason. None is one that has ended; one that cannot be read now is left out."""
    found: dict[str, Action | None] = {}
    if board.status is Status.UP or board.status in _DOWN:
        found = {why: how if board.status is down else None for down, (why, how) in _DOWN.items()}
    values = board.values
    if isinstance(asked := values.get(catalogue.RECOVERY_ACTION), int):
        found[RECOVERY_ACTION] = _RECOVERY.get(asked, Action.NONE) if asked else None
    if isinstance(errors := values.get(catalogue.UNCORRECTABLE_ECC), int):
        found[UNCORRECTABLE_ECC] = Action.RESET if errors > accepted_ecc_errors else None
    for name, (reason, action) in _FLAGS.items():
        if name in values:
            found[reason] = action if values[name] else None
    return found
