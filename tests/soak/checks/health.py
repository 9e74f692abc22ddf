"""Every XID is counted once, and a verdict lasts from its cause to its cure."""

from soak import promises
from soak.allowance import Tally
from soak.checks.view import View
from soak.node import LAST_XID
from soak.truth import Trouble
from soak.workload import FATAL_XID, GPU_XIDS, SLICE_XIDS

CHECKS = (
    _COUNTED := "a GPU's XIDs are counted, each once",
    _SLICE_COUNTED := "a slice's XIDs are counted, each once",
    _LAST := "the last XID is the last",
    _CONDEMNED := "a fatal XID condemns the GPU and its slices",
    _INNOCENT := "a GPU without a cause is healthy",
)
_XIDS, _HEALTHY = "gpuwarden_xid_errors_total", "gpuwarden_device_healthy"


def check(view: View, tally: Tally) -> None:
    gpu, allowance = view.gpu, view.allowance
    oldest = allowance.ago(allowance.value_delay())
    for code in (*GPU_XIDS, FATAL_XID):
        counts = gpu.xids[None, code].during(oldest)
        if (found := view.board.value(_XIDS, xid=str(code)) or 0) or counts[0]:
            evidence = f"XID {code} on GPU {gpu.index}: {found:g} shown", counts
            tally.expect(_COUNTED, counts[0] <= found <= counts[-1], *evidence)
    _check_slices(view, tally)
    if (last := view.board.find(LAST_XID)) and last.value not in SLICE_XIDS:
        codes = gpu.last_xid.during(oldest)
        tally.expect(_LAST, last.value in codes, last, codes)

    verdicts = {each.is_condemned for each in view.since(oldest)}
    issue = view.board.find("gpuwarden_health_issue", reason=f"xid_{FATAL_XID}")
    healthy = [each.samples.value(_HEALTHY) for each in view.shown.values()]
    if verdicts == {True}:
        tally.expect(_CONDEMNED, issue and set(healthy) == {0}, view.board, healthy)
    elif verdicts == {False}:
        holds = not issue
        if allowance.is_readable(gpu, promises.VALUE):
            holds &= set(healthy) == {1}
        elif not allowance.spells(promises.PAGE_LIFETIME, Trouble.HANG, Trouble.LOSS, gpu=gpu):
            holds &= 0 not in healthy
        tally.expect(_INNOCENT, holds, view.board, healthy)


def _check_slices(view: View, tally: Tally) -> None:
    gpu = view.gpu
    # The kernel log names a slice by its id alone, which the agent must have read by then.
    known, due = view.allowance.ago(2 * view.delay), view.allowance.ago(view.delay)
    for life, samples in view.lasting(3 * view.delay):
        for code in SLICE_XIDS if life[0].gi is not None else ():
            counts = gpu.xids[life[0].serial, code]
            fewest = counts.during(due)[0] - counts.during(known)[0]
            most = gpu.xids_by_id[life[0].gi, code]
            if (found := samples.value(_XIDS, xid=str(code)) or 0) or fewest > 0:
                evidence = f"XID {code} on GPU {gpu.index}: {fewest} to {most}", life[0], samples
                tally.expect(_SLICE_COUNTED, fewest <= found <= most, *evidence)
