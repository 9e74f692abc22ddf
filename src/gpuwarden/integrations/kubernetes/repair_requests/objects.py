"""Reads a GpuRepair, and turns its spec into a command."""

from datetime import datetime

import msgspec

from gpuwarden.base.errors import InputError, located
from gpuwarden.base.text import quoted
from gpuwarden.integrations.kubernetes import api
from gpuwarden.model import control
from gpuwarden.model.cluster import Phase, RepairAction, RepairSpec, RepairStatus
from gpuwarden.repair.layout_requests import parse_layout_or_mode

_UPGRADE = "upgrade the agent, or correct the request"
# Velero puts it on each object that it restores.
_RESTORED_LABEL = "velero.io/restore-name"
# The actions that take each of these fields.
_FIELDS = {
    "layout": (RepairAction.MIG_LAYOUT,),
    "evict": (RepairAction.RESET,),
    "waitSeconds": (RepairAction.RESET,),
    "dryRun": (RepairAction.RESET, RepairAction.MIG_LAYOUT),
}


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """One GpuRepair. Its times are by the API server's clock."""

    name: str
    uid: str
    version: str
    created_at: float
    # When an agent last wrote its status, or else when it was created.
    seen_at: float
    # Only a finalizer still keeps it.
    is_deleted: bool
    is_automatic: bool
    # It is a copy from a backup, which has lost its status.
    is_restored: bool
    spec: api.Body
    status: RepairStatus

    @property
    def is_finished(self) -> bool:
        return self.status.is_final


def read_request(node: str, body: api.Body) -> Request | None:
    """Read a GpuRepair. None is that of another node."""
    metadata, spec = body["metadata"], body.get("spec") or {}
    if spec.get("nodeName") != node:
        return None
    created_at = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
    try:
        status = msgspec.convert(body.get("status") or {}, RepairStatus)
        seen_at = datetime.fromisoformat(status.seen_at).timestamp() if status.seen_at else None
    except ValueError:  # a later release has written it, so this one must not run it
        status, seen_at = RepairStatus(phase=Phase.FAILED), None
    return Request(
        name=metadata["name"],
        uid=metadata["uid"],
        version=metadata["resourceVersion"],
        created_at=created_at,
        seen_at=seen_at or created_at,
        is_deleted="deletionTimestamp" in metadata,
        is_automatic=bool(spec.get("automatic")),
        is_restored=_RESTORED_LABEL in (metadata.get("labels") or ()),
        spec=spec,
        status=status,
    )


def check_spec(given: api.Body) -> tuple[RepairSpec, control.Command]:
    """Return a request's spec, and the command that carries it out. Raises InputError."""
    # A field of a later release may be one that makes the repair gentler.
    if unknown := given.keys() - RepairSpec.__struct_encode_fields__:
        raise InputError(f"this agent does not know the field {quoted(min(unknown))}; {_UPGRADE}")
    try:
        spec = msgspec.convert(given, RepairSpec)
    except ValueError as error:
        raise InputError(f"this agent cannot read the spec ({error}); {_UPGRADE}") from error
    if spec.automatic:
        raise InputError("only the agent sets 'automatic'; create the request without it")
    if unprintable := [each for each in (*spec.gpus, spec.layout) if not each.isprintable()]:
        raise InputError(f"{quoted(unprintable[0])} has a control character; remove it")
    for name in msgspec.to_builtins(spec).keys() & _FIELDS.keys():
        if spec.action not in _FIELDS[name]:
            raise InputError(f"{spec.action} takes no '{name}'; create the request without it")
    return spec, _command_for(spec)


def _command_for(spec: RepairSpec) -> control.Command:
    if spec.action is RepairAction.MIG_LAYOUT:
        if not spec.layout:
            raise InputError("MigLayout needs a 'layout'; give one such as '1g.10gb*7', or 'off'")
        with located("layout"):
            layout = parse_layout_or_mode(spec.layout)
        return control.ApplyLayouts((layout,), spec.gpus, spec.dry_run)
    if not spec.gpus:
        raise InputError(f"{spec.action} needs 'gpus'; give each one's index, UUID or PCI bus id")
    if spec.action is RepairAction.CLEAR_HEALTH:
        return control.ClearHealth(spec.gpus)
    return control.ResetRequest(spec.gpus, spec.dry_run, spec.evict, spec.wait_seconds)
