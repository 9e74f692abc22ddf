"""Starts and ends faults, in the words of `gpuwarden sim fault`. A refusal raises SimError.

A function that starts a fault returns the messages that the kernel logs for it.
"""

import re
import time

from gpuwarden.sim import SimError, kernel_log, links
from gpuwarden.sim.conditions import CONDITIONS, FABRIC_STATES, UNLISTED, Remedy
from gpuwarden.sim.models import MODELS
from gpuwarden.sim.nvml import FUNCTIONS
from gpuwarden.sim.state import UNAVAILABLE_EVENT, Event, Gpu, Instance, State

MAX_XIDS_AT_ONCE = 20_000
_LINK_XID = 149
_FOREVER = 10**10
# The faults that are a flag of a whole GPU, with the flags that each sets. The first is its own.
_FLAGS = {
    "lost": ("lost",),
    "unlisted": ("unlisted", "lost"),
    "hang": ("hanging",),
    "gpm": ("gpm_fault",),
    "remap-pending": ("remap_pending",),
    "remap-failed": ("remap_failed",),
    "hidden": ("hidden", "unlisted", "lost"),
    "blocked": ("blocked",),
}
GPU_FAULTS = (
    *("xid=N[*TIMES]", "logged-xid=N", "unlogged-xid=N", "recovery=N", "logged-recovery=N"),
    *("fail=CALL[*TIMES]", "stall=CALL", *_FLAGS, "ecc", "ghost", "stuck"),
    *("nvlink-fatal", "nvlink-nonfatal", f"fabric={'|'.join(FABRIC_STATES)}"),
    *(
        name + ("=N" if each.default is None else "[=N]" if each.highest else "")
        for name, each in CONDITIONS.items()
        if "=" not in name
    ),
    "none",
)
_SWITCH_FAULTS = ("sxid-fatal", "sxid-nonfatal", "fabric-manager-dead", "fabric-partitions")
NODE_FAULTS = (
    *_SWITCH_FAULTS,
    *("library-mismatch", "stall[=SECONDS]", "none"),
)


class UnsuitableError(SimError):
    """The GPU lacks the part that the fault hits."""


def start_on_node(state: State, fault: str) -> list[str]:
    if fault in _SWITCH_FAULTS:
        if not links.has_switches(state):
            raise SimError("this machine has no NVSwitch; make one with 'gpuwarden sim new h100'")
        if fault.startswith("sxid"):
            return kernel_log.switch_error(is_fatal=fault == "sxid-fatal")
        state.fabric_manager_dead |= fault == "fabric-manager-dead"
        state.fabric_partitions |= fault == "fabric-partitions"
    elif stall := re.fullmatch(r"stall(?:=([0-9]{1,6}(?:\.[0-9]{1,6})?))?", fault):
        state.stalled_until = time.time() + float(stall[1] or _FOREVER)
    elif fault == "library-mismatch":
        state.library_mismatch = True
    elif fault == "none":
        end_on_node(state)
        state.fabric_partitions = False
    else:
        raise SimError(f"{fault[:100]!r} is not a fault of the node; use {', '.join(NODE_FAULTS)}")
    return []


def end_on_node(state: State) -> None:
    state.library_mismatch, state.fabric_manager_dead, state.stalled_until = False, False, 0.0


def of_node(state: State) -> list[str]:
    present = {
        "fabric-manager-dead": state.fabric_manager_dead,
        "fabric-partitions": state.fabric_partitions,
        "library-mismatch": state.library_mismatch,
        "stall": state.is_stalled,
    }
    return [name for name, is_present in present.items() if is_present]


def start_on_all(state: State, fault: str) -> list[str]:
    """Give a fault to each GPU that can have it."""
    messages, refusals = [], []
    for gpu in state.gpus:
        try:
            messages += start(state, gpu, None, fault)
        except UnsuitableError as refusal:
            refusals.append(refusal)
    if len(refusals) == len(state.gpus):
        raise refusals[0]
    return messages


def start(state: State, gpu: Gpu, instance: Instance | None, fault: str) -> list[str]:
    if xid := re.fullmatch(r"(logged-|unlogged-)?xid=([0-9]{1,4})(?:\*([0-9]{1,18}))?", fault):
        code, times, gi = int(xid[2]), int(xid[3] or 1), instance.gi if instance else None
        if times > MAX_XIDS_AT_ONCE:
            raise SimError(f"the limit is {MAX_XIDS_AT_ONCE} XIDs at once; ask for fewer")
        if xid[1] != "logged-":
            gpu.events += [Event(state.next_serial(), code, gi) for _ in range(times)]
        return [] if xid[1] == "unlogged-" else [kernel_log.xid(gpu, code, instance)] * times
    if call := re.fullmatch(r"(fail|stall)=(nvml\w+)(?:\*([0-9]{1,4}))?", fault):
        if call[2] not in FUNCTIONS:
            raise SimError(
                f"the library has no {call[2][:100]}; name it as nvml.h does, with any _v2"
            )
        if call[1] == "stall":
            gpu.stalling.append(call[2])
        else:
            gpu.failing[call[2]] = int(call[3] or 10**9)
    elif fault == "gpm":
        (instance or gpu).gpm_fault = True
    elif fault in ("ghost", "stuck"):
        (instance or gpu).dcgm_fault = fault
    elif fault == "none" and instance:
        instance.gpm_fault, instance.dcgm_fault = False, ""
    else:
        messages = _start_on_gpu(state, gpu, fault)
        # Checked last, so that a misspelt fault is called that. A refused change is never saved.
        if instance:
            raise SimError(f"'{fault}' hits a whole GPU; name it without ':START'")
        return messages
    return []


def _start_on_gpu(state: State, gpu: Gpu, fault: str) -> list[str]:
    if fault == "none":
        end(gpu, Remedy.REPAIR)
    elif fault == "ecc":
        gpu.uncorrectable_errors += 1
    elif fault in _FLAGS:
        for flag in _FLAGS[fault]:
            setattr(gpu, flag, True)
    elif action := re.fullmatch(r"recovery=([0-9]{1,2})", fault):
        gpu.recovery_action = int(action[1])
    elif action := re.fullmatch(r"logged-recovery=([0-9]{1,2})", fault):
        if int(action[1]) > (highest := len(kernel_log.RECOVERY_ACTIONS) - 1):
            raise SimError(f"the driver has no such recovery action; give 0 to {highest}")
        old, gpu.logged_recovery_action = gpu.logged_recovery_action, int(action[1])
        return [kernel_log.recovery_action(gpu, old, gpu.logged_recovery_action)]
    elif fault in ("nvlink-fatal", "nvlink-nonfatal"):
        gpu.events.append(Event(state.next_serial(), _LINK_XID, None))
        return [kernel_log.link_error(gpu, _LINK_XID, is_fatal=fault == "nvlink-fatal")]
    else:
        return _start_condition(state, gpu, *_parse_condition(fault))
    return []


def _parse_condition(fault: str) -> tuple[str, float]:
    name, has_amount, text = (fault, "", "") if fault in CONDITIONS else fault.partition("=")
    if name == "fabric":
        raise SimError(f"write fabric=STATE, with one of {', '.join(FABRIC_STATES)}")
    if not (condition := CONDITIONS.get(name)):
        raise SimError(
            f"{fault[:100]!r} is not a fault of a GPU; use xid=N, or see 'sim fault --help'"
        )
    if not has_amount and condition.default is not None:
        return name, condition.default
    if not condition.highest:
        raise SimError(f"{name} takes no number; leave it out")
    # Only a time can have a fraction.
    pattern = r"[0-9]{1,9}(\.[0-9]{1,6})?" if name == "gsp-timeout" else r"[0-9]{1,9}"
    if not re.fullmatch(pattern, text) or not 0 < float(text) <= condition.highest:
        raise SimError(f"write {name}=N, with N from 1 to {condition.highest}")
    return name, float(text)


def _start_condition(state: State, gpu: Gpu, name: str, amount: float) -> list[str]:
    if lacking := _lacking(state, gpu, name):
        raise UnsuitableError(f"GPU {gpu.index} ({gpu.kind}) has no {lacking}")
    if name.startswith("fabric="):
        gpu.conditions = {k: v for k, v in gpu.conditions.items() if not k.startswith("fabric=")}
    gpu.conditions[name] = amount
    gpu.lost |= gpu.is_unreachable
    gpu.unlisted |= name in UNLISTED
    if name in ("gsp-timeout", "fallen-off"):
        gpu.events.append(Event(state.next_serial(), 0, None, UNAVAILABLE_EVENT))
    match name:
        case "gsp-timeout":
            return [kernel_log.xid(gpu, 119)]
        case "resetting":
            gpu.joules = 0.0
        case "fallen-off":
            return kernel_log.fallen_off(gpu)
        case "init-failed":
            return kernel_log.init_failed(gpu)
        case "off-bus":
            return [kernel_log.probe_failed(gpu)]
    return []


def _lacking(state: State, gpu: Gpu, name: str) -> str | None:
    """Say what the GPU lacks for a fault, and what to do about that."""
    if (need := CONDITIONS[name].need) and not need.is_met(gpu.model):
        suitable = ", ".join(kind for kind, model in MODELS.items() if need.is_met(model))
        return f"{need.feature}; these have: {suitable}"
    if name.startswith("fabric=") and not links.fabric(state, gpu):
        return "fabric; use an h100 or b200 that is not bridged"
    if name == "nvlink-down" and not (links.has_switch(state, gpu) or links.peer(state, gpu)):
        return "link that is connected; make the machine with --nvswitch or --bridged"
    return None


def end(gpu: Gpu, remedy: Remedy) -> None:
    """End the faults that the remedy cures."""
    gpu.conditions = {k: v for k, v in gpu.conditions.items() if CONDITIONS[k].remedy > remedy}
    if remedy >= Remedy.REBOOT:
        gpu.failing, gpu.stalling = {}, []
    if remedy >= Remedy.REPAIR:
        gpu.hidden = gpu.remap_failed = gpu.blocked = False
    gpu.attachment += gpu.lost
    gpu.lost = gpu.hidden or gpu.is_unreachable
    gpu.unlisted = gpu.hidden or not UNLISTED.isdisjoint(gpu.conditions)
    gpu.hanging = gpu.remap_pending = False
    gpu.uncorrectable_errors = gpu.recovery_action = gpu.logged_recovery_action = 0
    for target in (gpu, *gpu.instances):
        target.gpm_fault, target.dcgm_fault = False, ""


def of_gpu(gpu: Gpu) -> list[str]:
    present = {name: getattr(gpu, own) for name, (own, *_) in _FLAGS.items()}
    present |= {"ecc": gpu.uncorrectable_errors > 0, "recovery": gpu.recovery_action > 0}
    present |= {f"fail={call}": left > 0 for call, left in gpu.failing.items()}
    present |= {f"stall={call}": True for call in gpu.stalling}
    for name, amount in gpu.conditions.items():
        present[f"{name}={amount:.10g}" if CONDITIONS[name].highest else name] = True
    return [name for name, is_present in present.items() if is_present]
