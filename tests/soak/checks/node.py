"""What the agent says of itself: its sources, its fields, its time and its resets."""

import time

from soak import limits
from soak.checks.view import READ_AT, View
from soak.delays import KUBELET, WORKER, CheckCounts, Delays
from soak.node import MARKERS
from soak.page import Page
from soak.truth import Fault, Truth

CHECKS = (
    _SOURCE := "a source without a fault is up",
    DISK := "the health file fails only on a full disk",
    _FIELDS := "the fields are those of the last good counters file",
    _STAMP := "a reading's time is recent, by the node's clock",
    _RESETS := "the resets are counted",
)
RESETS, _UP = "gpuwarden_resets_total", "gpuwarden_source_up"
# With the faults that may bring each down.
_SOURCES = {
    "nvml": (*WORKER, Fault.STALL),
    "dcgm": (*WORKER, Fault.STALL, Fault.DCGM),
    "kubelet": KUBELET,
    "device_plugin": (Fault.KUBELET_RESTART,),
    "slurm": (Fault.NO_CONTROLLER,),
    "kernel_log": (),
}
# Between two clocks that are read one after the other, on a busy machine.
_CLOCK_SLACK = 0.25


def check(page: Page, views: list[View], truth: Truth, delays: Delays, checks: CheckCounts) -> None:
    for source, faults in _SOURCES.items():
        if not delays.periods(limits.NEW_OWNER, Fault.NO_AGENT, Fault.AGENT_FREEZE, *faults):
            checks.expect(_SOURCE, page.node.value(_UP, source=source) == 1, source, page.node[_UP])
    if failing := page.node.find(_UP, source="health_file"):
        checks.expect(DISK, delays.periods(delays.value_delay(), Fault.FULL_DISK), failing)

    resets = truth.resets.during(delays.ago(delays.value_delay()))
    counted = page.node.value(RESETS, result="success")
    holds = any(fewest <= (counted or 0) <= most for fewest, most in resets)
    checks.expect(_RESETS, holds, counted, resets)

    for view in (each for each in views if each.is_up):
        if delays.is_readable(view.gpu, limits.RELOAD):
            wanted = truth.marker.during(delays.ago(limits.FILE_WATCH + view.delay))
            found = [name for name in MARKERS if name in view.gpu_samples]
            # Between two files, the old field is gone before the new one is read.
            holds = set(found) <= set(wanted) and (found or len(wanted) > 1)
            checks.expect(_FIELDS, holds, f"GPU {view.gpu.index} has {found}, of {wanted}")
        stamp = view.gpu_samples[READ_AT][0]
        moments = [monotonic(stamp.value - each) for each in truth.clock_offset.during(view.oldest)]
        holds = any(view.oldest <= each <= delays.received + _CLOCK_SLACK for each in moments)
        checks.expect(_STAMP, holds, stamp, [delays.sent - each for each in moments])


def monotonic(wall: float) -> float:
    return wall - time.time() + time.monotonic()
