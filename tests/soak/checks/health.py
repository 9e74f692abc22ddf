"""Every XID is counted once, and a GPU has the issues that it has a cause for, and no others."""

from soak import limits
from soak.checks.view import View
from soak.delays import CheckCounts
from soak.node import LAST_XID
from soak.page import Page
from soak.truth import Fault
from soak.workload import GPU_XIDS, SLICE_XIDS

CHECKS = (
    _COUNTED := "a GPU's XIDs are counted, each once",
    _SLICE_COUNTED := "a slice's XIDs are counted, each once",
    _LAST := "the last XID is the last",
    UNHEALTHY := "a fatal fault makes the GPU and its slices unhealthy",
    _HEALTHY_WITHOUT_CAUSE := "a GPU without a cause is healthy",
    _CAUSE := "an issue has a cause",
    _NODE := "the node itself has no issue",
    SHOWS_IN_TIME := "a lasting bad state becomes an issue",
)
XIDS, _HEALTHY = "gpuwarden_xid_errors_total", "gpuwarden_device_healthy"
ISSUE = "gpuwarden_health_issue"
RESET_XID, REPLACE_XID, _TIMEOUT_XID = 62, 123, 119
# A fault has to come back twice.
_REPEATS = 3


def check(view: View, checks: CheckCounts) -> None:
    gpu, delays = view.gpu, view.delays
    oldest = delays.ago(delays.value_delay())
    for code in (*GPU_XIDS, RESET_XID, REPLACE_XID, _TIMEOUT_XID):
        counts = gpu.xids[None, code].during(oldest)
        if (found := view.gpu_samples.value(XIDS, xid=str(code)) or 0) or counts[0]:
            evidence = f"XID {code} on GPU {gpu.index}: {found:g} shown", counts
            checks.expect(_COUNTED, counts[0] <= found <= counts[-1], *evidence)
    _check_slices(view, checks)
    if (last := view.gpu_samples.find(LAST_XID)) and last.value not in SLICE_XIDS:
        codes = gpu.last_xid.during(oldest)
        checks.expect(_LAST, last.value in codes, last, codes)

    _check_issues(view, {each.issue for each in view.since(oldest)}, checks)


def check_node(page: Page, checks: CheckCounts) -> None:
    issues = page.node.get("gpuwarden_node_issue")
    checks.expect(_NODE, not issues, issues)


def may_be_condemned(view: View, delay: float = 0.0) -> bool:
    """Whether the GPU was lost, or silent for long enough that it can count as hanging."""
    delays, gpu, delay = view.delays, view.gpu, delay + limits.PAGE_LIFETIME
    hangs = delays.periods(delay, Fault.HANG, gpu=gpu)
    is_long = any(min(e.ended, delays.received) - e.began >= limits.SILENT_ALONE for e in hangs)
    return is_long or bool(delays.periods(delay, Fault.LOSS, gpu=gpu))


def _check_issues(view: View, true: set[str | None], checks: CheckCounts) -> None:
    gpu, delays = view.gpu, view.delays
    shown = {each.series.labels["reason"] for each in view.gpu_samples.get(ISSUE, ())}
    healthy = [each.samples.value(_HEALTHY) for each in view.shown.values()]
    is_readable = delays.is_readable(gpu, limits.VALUE)
    if true == {""}:
        if is_readable:
            checks.expect(_HEALTHY_WITHOUT_CAUSE, set(healthy) == {1}, view.gpu_samples, healthy)
        elif not may_be_condemned(view):
            checks.expect(_HEALTHY_WITHOUT_CAUSE, 0 not in healthy, view.gpu_samples, healthy)
    # Only an XID is noticed without a reading.
    elif len(true) == 1 and (reason := next(iter(true))) and (is_readable or "xid" in reason):
        holds = reason in shown and set(healthy) == {0}
        checks.expect(UNHEALTHY, holds, view.gpu_samples, healthy)
    causes = true | {each.reason for each in delays.periods(0, Fault.BAD_STATE, gpu=gpu)}
    causes |= {gpu.last_issue} if None in true else set()
    causes |= {"lost", "hung"} if may_be_condemned(view) else set()
    causes |= {"hung"} if "xid_119" in causes else set()
    causes |= {"repeat_offender"} if gpu.failures >= _REPEATS else set()
    if shown:
        checks.expect(_CAUSE, shown <= causes, causes, view.gpu_samples[ISSUE])


def _check_slices(view: View, checks: CheckCounts) -> None:
    gpu = view.gpu
    # The kernel log names a slice by its id alone, which the agent must have read by then.
    known, due = view.delays.ago(2 * view.delay), view.delays.ago(view.delay)
    for history, samples in view.lasting(3 * view.delay):
        for code in SLICE_XIDS if history[0].gi is not None else ():
            counts = gpu.xids[history[0].serial, code]
            fewest = counts.during(due)[0] - counts.during(known)[0]
            most = gpu.xids_by_id[history[0].gi, code]
            if (found := samples.value(XIDS, xid=str(code)) or 0) or fewest > 0:
                evidence = f"XID {code} on GPU {gpu.index}: {fewest} to {most}", history[0], samples
                checks.expect(_SLICE_COUNTED, fewest <= found <= most, *evidence)
