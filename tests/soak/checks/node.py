"""What the agent says of itself: its sources, its fields, its time and its resets."""

import time

from soak import promises
from soak.allowance import KUBELET, WORKER, Allowance, Tally
from soak.checks.view import View
from soak.node import MARKERS
from soak.page import Page
from soak.truth import Trouble, Truth

CHECKS = (
    _SOURCE := "a source without a trouble is up",
    _DISK := "the health file fails only on a full disk",
    _FIELDS := "the fields are those of the last good counters file",
    _STAMP := "a reading's time is recent, by the node's clock",
    _RESETS := "the resets are counted",
)
_UP = "gpuwarden_source_up"
# Between two clocks that are read one after the other, on a busy machine.
_CLOCK_SLACK = 0.25


def check(page: Page, views: list[View], truth: Truth, allowance: Allowance, tally: Tally) -> None:
    for source, troubles in (("nvml", WORKER), ("kubelet", KUBELET), ("kernel_log", ())):
        if not allowance.spells(promises.NEW_OWNER, *troubles):
            tally.expect(_SOURCE, page.node.value(_UP, source=source) == 1, source, page.node[_UP])
    if failing := page.node.find(_UP, source="health_file"):
        tally.expect(_DISK, allowance.spells(allowance.value_delay(), Trouble.FULL_DISK), failing)

    resets = truth.resets.during(allowance.ago(allowance.value_delay()))
    counted = page.node.value("gpuwarden_resets_total", result="success")
    tally.expect(_RESETS, resets[0][0] <= (counted or 0) <= resets[-1][1], counted, resets)

    for view in (each for each in views if each.is_up):
        if allowance.is_readable(view.gpu, promises.RELOAD):
            wanted = truth.marker.during(allowance.ago(promises.FILE_WATCH + view.delay))
            found = [name for name in MARKERS if name in view.board]
            # Between two files, the old field is gone before the new one is read.
            holds = set(found) <= set(wanted) and (found or len(wanted) > 1)
            tally.expect(_FIELDS, holds, f"GPU {view.gpu.index} has {found}, of {wanted}")
        stamp = view.board["gpuwarden_device_read_timestamp_seconds"][0]
        moments = [monotonic(stamp.value - each) for each in truth.clock_offset.during(view.oldest)]
        holds = any(view.oldest <= each <= allowance.received + _CLOCK_SLACK for each in moments)
        tally.expect(_STAMP, holds, stamp, [allowance.sent - each for each in moments])


def monotonic(wall: float) -> float:
    return wall - time.time() + time.monotonic()
