"""Nodes with their summaries, and GpuRepair objects. Users of the API server can write both."""

import click
import msgspec

from fuzz.parser import KIB, MIB, Parser, printed, refused, stored
from gpuwarden.base.errors import InputError
from gpuwarden.cli import cluster_status
from gpuwarden.cli.json_output import to_json
from gpuwarden.integrations.kubernetes.cluster.nodes import NodeObject, judge, rank
from gpuwarden.integrations.kubernetes.repair_requests.objects import check_spec, read_request
from gpuwarden.integrations.kubernetes.settings import SUMMARY, SUMMARY_MANAGER
from gpuwarden.model.fleet import FleetNodeState

_SUMMARY = stored("node-summary-1.json")
_NOW = msgspec.json.decode(_SUMMARY)["time"]
_TIME = "2026-03-01T03:00:00Z"


def _node(summary: str) -> bytes:
    metadata = {"name": "gpu1", "annotations": {SUMMARY: summary}}
    metadata["managedFields"] = [{"manager": SUMMARY_MANAGER}, {"manager": "a", "time": _TIME}]
    status = {"capacity": {"nvidia.com/gpu": 8}, "conditions": [{"type": "Ready", "status": ""}]}
    spec = {"unschedulable": True, "taints": [{"key": "a", "effect": "NoSchedule"}]}
    return msgspec.json.encode({"metadata": metadata, "spec": spec, "status": status})


def node_summary(data: bytes) -> bool:
    node = judge(msgspec.json.decode(_node(printed(data)), type=NodeObject), _NOW)
    rank(node)
    to_json(node).encode()
    _, row = cluster_status._table([node])
    assert len(row) < 4 * KIB
    assert click.unstyle(row).isprintable()
    if node.state is FleetNodeState.HEALTHY:
        assert node.gpus
        assert node.gpus.unhealthy == node.gpus.fenced == node.gpus.repairing == 0
    return refused(node.problem) if node.state is FleetNodeState.UNREADABLE else True


def _object(data: bytes) -> dict[str, object] | None:
    """The API server stores nothing but an object in a spec or status."""
    try:
        return msgspec.json.decode(data, type=dict)
    except (ValueError, RecursionError):
        return None


def _request(spec: object, status: object):
    metadata = {"name": "a", "uid": "1", "resourceVersion": "1", "creationTimestamp": _TIME}
    return read_request("gpu1", {"metadata": metadata, "spec": spec, "status": status})


def repair_spec(data: bytes) -> bool:
    if not (request := _request(_object(data), None)):
        return False
    try:
        spec, command = check_spec(request.spec)
    except InputError as error:
        return refused(error)
    assert not spec.automatic
    assert getattr(command, "dry_run", False) == spec.dry_run, "a dry run would change a GPU"
    msgspec.json.encode(command)
    return True


def repair_status(data: bytes) -> bool:
    status = _object(data)
    request = _request({"nodeName": "gpu1"}, status)
    assert abs(request.seen_at) < 1e12
    if status and status.get("phase") not in (None, "Queued", "Waiting", "Running"):
        assert request.is_finished, "a request that may have ended would run again"
    return bool(status)


_SPECS = (
    '{"nodeName":"gpu1","action":"Reset","gpus":["0"],"evict":true,"waitSeconds":5,"dryRun":true}',
    '{"nodeName":"gpu1","action":"MigLayout","layout":"3g.40gb@4,1g.10gb*4"}',
    '{"nodeName":"gpu1","action":"ClearHealth","gpus":["0","00000000:2B:00.0"]}',
)
_STATUS = f'{{"phase":"Running","progress":["a"],"progressSkipped":1,"seenAt":"{_TIME}"}}'
# The API server takes 256 KiB of annotations, and objects of 3 MiB.
PARSERS = [
    Parser(node_summary, [_SUMMARY], 256 * KIB),
    Parser(repair_spec, _SPECS, 3 * MIB),
    Parser(repair_status, [_STATUS], 3 * MIB),
]
