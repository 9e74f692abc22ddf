"""Every XID is counted once, and a GPU is unhealthy from a fatal XID until that is cleared."""

from soak import limits
from soak.checks.view import View
from soak.delays import CheckCounts
from soak.node import LAST_XID
from soak.truth import Fault
from soak.workload import FATAL_XID, GPU_XIDS, SLICE_XIDS

CHECKS = (
    _COUNTED := "a GPU's XIDs are counted, each once",
    _SLICE_COUNTED := "a slice's XIDs are counted, each once",
    _LAST := "the last XID is the last",
    _UNHEALTHY := "a fatal XID makes the GPU and its slices unhealthy",
    _HEALTHY_WITHOUT_CAUSE := "a GPU without a cause is healthy",
)
_XIDS, _HEALTHY = "gpuwarden_xid_errors_total", "gpuwarden_device_healthy"


def check(view: View, checks: CheckCounts) -> None:
    gpu, delays = view.gpu, view.delays
    oldest = delays.ago(delays.value_delay())
    for code in (*GPU_XIDS, FATAL_XID):
        counts = gpu.xids[None, code].during(oldest)
        if (found := view.gpu_samples.value(_XIDS, xid=str(code)) or 0) or counts[0]:
            evidence = f"XID {code} on GPU {gpu.index}: {found:g} shown", counts
            checks.expect(_COUNTED, counts[0] <= found <= counts[-1], *evidence)
    _check_slices(view, checks)
    if (last := view.gpu_samples.find(LAST_XID)) and last.value not in SLICE_XIDS:
        codes = gpu.last_xid.during(oldest)
        checks.expect(_LAST, last.value in codes, last, codes)

    health_states = {each.is_unhealthy for each in view.since(oldest)}
    issue = view.gpu_samples.find("gpuwarden_health_issue", reason=f"xid_{FATAL_XID}")
    healthy = [each.samples.value(_HEALTHY) for each in view.shown.values()]
    if health_states == {True}:
        checks.expect(_UNHEALTHY, issue and set(healthy) == {0}, view.gpu_samples, healthy)
    elif health_states == {False}:
        holds = not issue
        if delays.is_readable(gpu, limits.VALUE):
            holds &= set(healthy) == {1}
        elif not _may_be_condemned(view):
            holds &= 0 not in healthy
        checks.expect(_HEALTHY_WITHOUT_CAUSE, holds, view.gpu_samples, healthy)


def _may_be_condemned(view: View) -> bool:
    """Whether the GPU was lost, or silent for long enough that it can count as hanging."""
    delays, gpu = view.delays, view.gpu
    hangs = delays.periods(limits.PAGE_LIFETIME, Fault.HANG, gpu=gpu)
    is_long = any(min(e.ended, delays.received) - e.began >= limits.SILENT_ALONE for e in hangs)
    return is_long or bool(delays.periods(limits.PAGE_LIFETIME, Fault.LOSS, gpu=gpu))


def _check_slices(view: View, checks: CheckCounts) -> None:
    gpu = view.gpu
    # The kernel log names a slice by its id alone, which the agent must have read by then.
    known, due = view.delays.ago(2 * view.delay), view.delays.ago(view.delay)
    for history, samples in view.lasting(3 * view.delay):
        for code in SLICE_XIDS if history[0].gi is not None else ():
            counts = gpu.xids[history[0].serial, code]
            fewest = counts.during(due)[0] - counts.during(known)[0]
            most = gpu.xids_by_id[history[0].gi, code]
            if (found := samples.value(_XIDS, xid=str(code)) or 0) or fewest > 0:
                evidence = f"XID {code} on GPU {gpu.index}: {fewest} to {most}", history[0], samples
                checks.expect(_SLICE_COUNTED, fewest <= found <= most, *evidence)
