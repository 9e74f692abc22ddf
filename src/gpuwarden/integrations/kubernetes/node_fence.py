"""Keeps new pods off the whole node, with a taint or a cordon."""

from enum import Enum, auto
from typing import Any

from gpuwarden.integrations.kubernetes.replies import Body, annotations_of

TAINT = {"key": "gpuwarden/fenced", "effect": "NoSchedule"}
TAINT_REASON = "gpuwarden/fenced-for"
# A cordon is the agent's own while the node has this annotation.
CORDON_REASON = "gpuwarden/cordoned-for"


class Mark(Enum):
    TAINT = auto()
    CORDON = auto()


def own_reason(node: Body) -> str | None:
    """Return the reason of the agent's taint or cordon, or None if the node has neither."""
    if is_tainted(node):
        return annotations_of(node).get(TAINT_REASON, "")
    return annotations_of(node).get(CORDON_REASON) if _is_cordoned(node) else None


def is_tainted(node: Body) -> bool:
    return any(map(is_own_taint, _taints(node)))


def is_own_taint(taint: Body) -> bool:
    return TAINT.items() <= taint.items()


def tolerates_taint(pod_spec: Body) -> bool:
    return any(
        (each.get("effect") or TAINT["effect"]) == TAINT["effect"]
        and (each.get("key") or TAINT["key"]) == TAINT["key"]
        and not each.get("value")
        for each in pod_spec.get("tolerations") or ()
    )


def has_foreign_cordon(node: Body) -> bool:
    return _is_cordoned(node) and CORDON_REASON not in annotations_of(node)


def patch_for(node: Body, mark: Mark | None, reason: str) -> Body | None:
    """Return the merge patch that leaves `mark` as the agent's only one. None if it is already."""
    present, spec = annotations_of(node), dict[str, Any]()
    wants_taint, wants_cordon = mark is Mark.TAINT, mark is Mark.CORDON
    wants_cordon &= not has_foreign_cordon(node)
    if wants_taint != is_tainted(node):
        others = [each for each in _taints(node) if not is_own_taint(each)]
        spec["taints"] = [*others, TAINT] if wants_taint else others
    if wants_cordon != _is_cordoned(node) and not has_foreign_cordon(node):
        spec["unschedulable"] = wants_cordon or None
    reasons = {
        TAINT_REASON: reason if wants_taint else None,
        CORDON_REASON: reason if wants_cordon else None,
    }
    annotations = {key: text for key, text in reasons.items() if present.get(key) != text}
    if not (spec or annotations):
        return None
    return {"metadata": {"annotations": annotations} if annotations else {}, "spec": spec}


def _taints(node: Body) -> list[Body]:
    return (node.get("spec") or {}).get("taints") or []


def _is_cordoned(node: Body) -> bool:
    return bool((node.get("spec") or {}).get("unschedulable"))
