"""Writes an event on each pod that an XID or a health issue hits."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.integrations import Context
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.node import NODE_LABEL, short_name
from gpuwarden.integrations.kubernetes.node_reports import REJECTED, NodeWriter, event_body
from gpuwarden.integrations.kubernetes.replies import annotations_of
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.model.health import Action, XidEvent
from gpuwarden.model.owners import KUBELET, PodName
from gpuwarden.model.snapshot import Device, DeviceKey, Family, Snapshot, SourceStatus
from gpuwarden.model.usage import RecordedIssue, RecordedXid
from gpuwarden.reports.findings import DeviceFacts, findings_of

log = logging.getLogger(__name__)

# Repeats of one XID or issue on one pod are added up for so long.
REPEAT_PERIOD = 300.0
# How much later than it happened an XID may be matched to a pod.
_LONGEST_DELAY = 60.0
# For one pod on one device. Twice as many are allowed if they make the device unhealthy.
_MAX_REASONS = 10
_MAX_RECENT, _MAX_UNSENT = 20, 200


class _Fault(NamedTuple):
    """An XID or the beginning of an issue. `at` is on the wall clock."""

    reason: str
    action: Action
    meaning: str
    at: float
    xid: int | None = None
    times: int = 1


class _HeldDevice(NamedTuple):
    """What an event needs of a device. A whole `Device` would keep its readings in memory."""

    key: DeviceKey
    gpu_index: int
    is_shared: bool

    @classmethod
    def of(cls, device: Device) -> "_HeldDevice":
        owners = [each for each in device.owners if each.source == KUBELET]
        is_shared = len(owners) > 1 and any(each.title != owners[0].title for each in owners[1:])
        return cls(device.key, device.gpu.index, is_shared)


@dataclass(eq=False)
class _Hold:
    """A pod on a device. The times are those of the snapshots that show it come and go."""

    pod: PodName
    uid: str
    device: _HeldDevice
    first_seen: float
    gone_at: float = math.inf
    # For each fault that it was told of, when it may be told again, on the monotonic clock.
    quiet_until: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False)
class _Hit:
    hold: _Hold
    fault: _Fault
    times: int
    # The hold's UID at that time, if it was known.
    uid: str
    # On the monotonic clock.
    due: float


class PodEvents(NodeWriter):
    """Matches each fault to the pods that held its device at that moment, and tells them."""

    name, _rights = "pod_events", "create on events in all namespaces"

    def __init__(self, settings: KubernetesSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._started = time.time()
        self._holds: dict[tuple[DeviceKey, PodName], _Hold] = {}
        self._past_holds: deque[_Hold] = deque(maxlen=_MAX_UNSENT)
        # For a pod that the agent has not seen yet, as after a restart.
        self._recent_xids: deque[XidEvent] = deque(maxlen=_MAX_RECENT)
        self._unsent: dict[tuple[_Hold, str], _Hit] = {}
        self._is_forbidden = False

    def statuses(self) -> Sequence[SourceStatus]:
        # A role may allow the node's events alone, which must not page anybody.
        return [replace(each, declined=self._is_forbidden) for each in super().statuses()]

    def report_xid(self, event: XidEvent) -> None:
        self._recent_xids.append(event)
        for hold in (*self._past_holds, *self._holds.values()):
            self._take_xid(hold, event)

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        now, before, self._holds = time.time(), self._holds, {}
        for device in snapshot.devices:
            held = _HeldDevice.of(device)
            for owner in device.owners:
                if owner.source == KUBELET and owner.is_allocation:
                    self._follow(held, dict(owner.labels), before, now)
        for key, hold in before.items():
            if self._holds.get(key) is not hold:
                hold.gone_at = now
                self._past_holds.append(hold)
        while self._past_holds and self._past_holds[0].gone_at < now - _LONGEST_DELAY:
            self._past_holds.popleft()
        self._take_issues(snapshot.devices)

    async def flush(self) -> None:
        while self._until_next() <= 0:  # noqa: ASYNC110 (only while stopping)
            await asyncio.sleep(0.05)

    def _follow(
        self,
        device: _HeldDevice,
        labels: dict[str, str],
        before: dict[tuple[DeviceKey, PodName], _Hold],
        now: float,
    ) -> None:
        pod, uid = PodName(labels["namespace"], labels["pod"]), labels.get("pod_uid", "")
        hold = self._holds.get((device.key, pod)) or before.get((device.key, pod))
        if hold is None or (uid and hold.uid and uid != hold.uid):
            hold = _Hold(pod, uid, device, now)
            for event in self._recent_xids:
                if event.at > now - _LONGEST_DELAY:
                    self._take_xid(hold, event)
        hold.uid, hold.device = uid or hold.uid, device
        self._holds[device.key, pod] = hold

    def _take_xid(self, hold: _Hold, event: XidEvent) -> None:
        uuid, instance_id = hold.device.key
        # A program's error whose slice is unknown is no news for the pods on all slices.
        is_of_all = event.instance_id is None and event.action.needs_operator
        if event.gpu_uuid == uuid and (event.instance_id == instance_id or is_of_all):
            facts = event.action, event.meaning, event.at, event.code, event.count
            self._take(hold, _Fault(f"xid_{event.code}", *facts))

    def _take_issues(self, devices: Sequence[Device]) -> None:
        issues = {each.key: each.issues for each in devices if each.issues}
        for hold in (*self._past_holds, *self._holds.values()) if issues else ():
            for issue in issues.get(hold.device.key, ()):
                # An older one was told by an earlier agent.
                if issue.since >= self._started and issue.reason not in hold.quiet_until:
                    facts = issue.action, issue.meaning, issue.since, issue.xid
                    self._take(hold, _Fault(issue.reason, *facts))

    def _take(self, hold: _Hold, fault: _Fault) -> None:
        if fault.at >= hold.gone_at or fault.at < hold.first_seen - _LONGEST_DELAY:
            return
        if waiting := self._unsent.get((hold, fault.reason)):
            waiting.times += fault.times
            if waiting.fault.at < hold.first_seen <= fault.at:  # the first may not be its own
                waiting.fault, waiting.times, waiting.uid = fault, fault.times, hold.uid
            return
        room = 2 if fault.action.is_fatal else 1
        is_known = fault.reason in hold.quiet_until
        has_room = is_known or len(hold.quiet_until) < _MAX_REASONS * room
        if has_room and len(self._unsent) < _MAX_UNSENT * room:
            due = hold.quiet_until.setdefault(fault.reason, -math.inf)
            self._unsent[hold, fault.reason] = _Hit(hold, fault, fault.times, hold.uid, due)
            self._has_work.set()

    def _until_next(self) -> float:
        due = min((each.due for each in self._unsent.values()), default=math.inf)
        return due - time.monotonic()

    async def _until_due(self) -> None:
        while (rest := self._until_next()) > 0:
            await self._wait_for_work(rest)

    async def _write(self, client: api.Client) -> None:
        due = [each for each in self._unsent.values() if each.due <= time.monotonic()]
        hit = min(due, key=lambda each: not each.fault.action.is_fatal)
        hold, reason = hit.hold, hit.fault.reason
        self._is_forbidden = False
        uid = await self._uid_of(client, hit)
        written = hit.times
        try:
            if uid is not None:
                path = f"/api/v1/namespaces/{hold.pod.namespace}/events"
                await client.create(path, self._event(hit, uid))
                hold.quiet_until[reason] = time.monotonic() + REPEAT_PERIOD
        except api.ApiError as error:
            if error.code not in (*REJECTED, api.NOT_FOUND):
                raise
            # One namespace's policy, or its deletion, must not hold up the others' events.
            del self._unsent[hold, reason]
            hold.quiet_until[reason] = time.monotonic() + REPEAT_PERIOD
            if error.code == api.FORBIDDEN:
                self._is_forbidden = True
                raise
            log.warning("the API server rejects an event about a pod: %.200s", error)
            return
        hit.times, hit.due = hit.times - written, hold.quiet_until[reason]
        if hit.times <= 0:  # else more came meanwhile
            del self._unsent[hold, reason]

    async def _uid_of(self, client: api.Client, hit: _Hit) -> str | None:
        """Return the UID for the event, if known. None means that the pod may have come later."""
        hold, at = hit.hold, hit.fault.at
        was_seen = hold.first_seen <= at
        try:
            pod = await client.get(f"/api/v1/namespaces/{hold.pod.namespace}/pods/{hold.pod.name}")
        except api.ApiError as error:
            if error.code not in (api.FORBIDDEN, api.NOT_FOUND):
                raise
            is_there = error.code == api.FORBIDDEN and hold.gone_at == math.inf
            return hit.uid if was_seen and (hit.uid or is_there) else None
        metadata = pod["metadata"]
        if hit.uid not in ("", metadata["uid"]):
            return hit.uid if was_seen else None
        if pod["spec"].get("nodeName") != self._node:
            return None
        # The kubelet gives a pod its devices before it sets this time, in whole seconds.
        start = (pod.get("status") or {}).get("startTime") or metadata["creationTimestamp"]
        if datetime.fromisoformat(start).timestamp() + (0 if was_seen and hit.uid else 1) > at:
            return None
        # kubectl describe looks for the events of a static pod under this hash.
        mirror = annotations_of(pod).get("kubernetes.io/config.mirror")
        return str(mirror or metadata["uid"])

    def _event(self, hit: _Hit, uid: str) -> api.Body:
        pod, device, fault = hit.hold.pod, hit.hold.device, hit.fault
        involved = {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name}
        reason = "GPUIssue" if fault.xid is None else "XIDError"
        message = _message(fault, device, self._node)
        about = involved | ({"uid": uid} if uid else {})
        event = event_body(self._node, about, "Warning", reason, message, hit.times)
        # The chart's admission policy needs the label.
        event["metadata"]["labels"] = {NODE_LABEL: short_name(self._node)}
        return event


def _message(fault: _Fault, device: _HeldDevice, node: str) -> str:
    """Word it for the pod's user, as `gpuwarden usage` does."""
    xids, issues, at, meaning, action = [], [], fault.at, fault.meaning, fault.action
    if fault.xid is None:
        issues.append(RecordedIssue(reason=fault.reason, at=at, meaning=meaning, action=action))
    else:
        xids.append(RecordedXid(code=fault.xid, count=1, at=at, meaning=meaning, action=action))
    _, instance_id = device.key
    facts = DeviceFacts(
        node_name=node,
        gpu=f"{device.gpu_index}" + ("" if instance_id is None else f".{instance_id}"),
        held_seconds=0,
        is_shared=device.is_shared,
        xids=xids,
        issues=issues,
    )
    return findings_of([facts])[0].text
