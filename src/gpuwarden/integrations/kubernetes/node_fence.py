"""Keeps new pods off the whole node, with a taint or a cordon."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING, Any

# `gpuwarden cluster` reads fences too, and starts sooner without the agent's client.
if TYPE_CHECKING:
    from gpuwarden.integrations.kubernetes import api

TAINT = {"key": "gpuwarden/fenced", "effect": "NoSchedule"}
TAINT_REASON = "gpuwarden/fenced-for"
# A cordon is the agent's own while the node has this annotation.
CORDON_REASON = "gpuwarden/cordoned-for"


class Mark(Enum):
    TAINT = auto()
    CORDON = auto()


def own_reason(node: api.Body) -> str | None:
    """Return the reason of the agent's taint or cordon, or None if the node has neither."""
    if is_tainted(node):
        return _annotations(node).get(TAINT_REASON, "")
    return _annotations(node).get(CORDON_REASON) if _is_cordoned(node) else None


def is_tainted(node: api.Body) -> bool:
    return any(map(is_own_taint, _taints(node)))


def is_own_taint(taint: api.Body) -> bool:
    return TAINT.items() <= taint.items()


def tolerates_taint(pod_spec: api.Body) -> bool:
    return any(
        (each.get("effect") or TAINT["effect"]) == TAINT["effect"]
        and (each.get("key") or TAINT["key"]) == TAINT["key"]
        and not each.get("value")
        for each in pod_spec.get("tolerations") or ()
    )


def has_foreign_cordon(node: api.Body) -> bool:
    return _is_cordoned(node) and CORDON_REASON not in _annotations(node)


async def set_mark(
    client: api.Client, node: api.Body, mark: Mark | None, reason: str = ""
) -> api.Body:
    """Leave `mark` as the agent's only one. Returns the node as it was just before."""
    from gpuwarden.integrations.kubernetes.node import patch_node

    return await patch_node(client, node, lambda latest: _patch(latest, mark, reason))


def _patch(node: api.Body, mark: Mark | None, reason: str) -> api.Body | None:
    """Return the merge patch that swaps the marks in one step, or None if nothing differs."""
    present, spec = _annotations(node), dict[str, Any]()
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


def _annotations(node: api.Body) -> dict[str, str]:
    return node["metadata"].get("annotations") or {}


def _taints(node: api.Body) -> list[api.Body]:
    return (node.get("spec") or {}).get("taints") or []


def _is_cordoned(node: api.Body) -> bool:
    return bool((node.get("spec") or {}).get("unschedulable"))
