"""Work is kept off an unhealthy GPU and no other, and only a GPU that needs it is reset."""

from soak import limits
from soak.checks.health import may_be_condemned
from soak.checks.view import View
from soak.delays import WORKER, CheckCounts, Delays
from soak.node import Node
from soak.truth import Fault

CHECKS = (
    WITHDRAWN := "the device plugin withdraws an unhealthy GPU",
    _OFFERED := "the device plugin offers a healthy device",
    FENCED := "an unhealthy GPU is quarantined, and its node drained and tainted",
    _NOT_FENCED := "a healthy GPU is not quarantined",
    NOT_DRAINED := "a healthy node is neither drained nor tainted",
    RESET_WAITS := "an automatic reset waits for the GPU's work",
    ONLY_DUE_RESETS := "only the GPU that is due is reset, and it comes back as it was",
)
_QUARANTINED = "gpuwarden_device_quarantined"


def check(node: Node, views: list[View], delays: Delays, checks: CheckCounts) -> None:
    offered, fences = node.kubelet.offered(), node.fences
    for view in views:
        _check_plugin(view, offered, checks)
    if delays.periods(limits.QUARANTINE, Fault.NO_AGENT, Fault.NO_CONTROLLER):
        return
    oldest = delays.ago(limits.QUARANTINE)
    for view in views:
        is_quarantined = view.gpu_samples.value(_QUARANTINED)
        if all(each.issue for each in view.gpu.states.during(oldest)):
            checks.expect(FENCED, is_quarantined and all(fences), fences, view.gpu_samples)
        elif not _has_cause(view, limits.QUARANTINE):
            checks.expect(_NOT_FENCED, not is_quarantined, view.gpu_samples)
    if not any(_has_cause(each, limits.QUARANTINE) for each in views):
        checks.expect(NOT_DRAINED, not any(fences), fences)


def expect_no_other_reset(node: Node, checks: CheckCounts) -> None:
    found = [each["resets"] for each in node.machine.describe()["gpus"]]
    due = [each.resets for each in node.truth.gpus]
    checks.expect(ONLY_DUE_RESETS, found == due, f"the GPUs had {found} resets, not {due}")


def _check_plugin(view: View, offered: set[str], checks: CheckCounts) -> None:
    gpu, delays = view.gpu, view.delays
    states = gpu.states.during(delays.ago(delays.value_delay()))
    if all(each.issue for each in states):
        ids = {gpu.uuid, *(device.uuid for each in states for device in each.devices.values())}
        checks.expect(WITHDRAWN, not ids & offered, f"GPU {gpu.index}", ids & offered)
    if _has_cause(view, limits.OFFER) or delays.periods(limits.OFFER, Fault.KUBELET_RESTART):
        return
    settled = [history[-1] for history, _ in view.lasting(limits.OFFER)]
    # Slurm's GPUs never change, so they show whether a stall withdraws a device.
    faults = Fault.HANG, Fault.LOSS, *WORKER
    if gpu.is_slurms and not delays.periods(limits.PAGE_LIFETIME, *faults, gpu=gpu):
        settled = [*gpu.devices.values()]
    for device in settled:
        if any(each.serial == device.serial for each in gpu.devices.values()):
            is_offered = (device.uuid or gpu.uuid) in offered
            checks.expect(_OFFERED, is_offered, f"GPU {gpu.index}", device, sorted(offered))


def _has_cause(view: View, delay: float) -> bool:
    """Whether the GPU may have been unhealthy or under repair within the delay."""
    states = view.gpu.states.during(view.delays.ago(delay + view.delays.value_delay()))
    return any(e.issue != "" or e.is_in_repair for e in states) or may_be_condemned(view, delay)
