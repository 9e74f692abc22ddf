"""Reports this node's health to the API server, as events and as a node condition."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.timeouts import wait_event
from gpuwarden.integrations import Context
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.node import path_of
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.model.health import Issue, XidEvent
from gpuwarden.model.output import Output
from gpuwarden.model.rate_limiter import RateLimiter
from gpuwarden.model.snapshot import Device, NodeVerdict, SourceStatus, distinct_issues, next_status
from gpuwarden.model.tracking import timestamp

log = logging.getLogger(__name__)

CONDITION = "GPUUnhealthy"
HEARTBEAT = 60.0
# The shortest time between two writes, however often a GPU's health changes.
PAUSE = 1.0
EVENT_BURST, EVENT_PERIOD = 10, 30.0
_LONGEST_RETRY = 30.0
_MAX_MESSAGE = 1000
_MAX_UNSENT = 100
# How long a new agent may take to judge the node itself, before the condition says Unknown.
_FIRST_VERDICT_TIMEOUT = 10.0
# Statuses that blame the event itself, and those that may: an admission webhook can give either.
_INVALID = (400, 413, 422)
REJECTED = (*_INVALID, api.FORBIDDEN, api.CONFLICT, 500)


class NodeWriter(Output, ABC):
    """Writes to the API server in a task of its own, and calls `changed` when its status does."""

    _rights: str

    def __init__(self, settings: KubernetesSettings, context: Context) -> None:
        self.status: SourceStatus | None = None
        self._node = settings.node
        self._kubeconfig = settings.kubeconfig
        self._context = context
        self._has_work = asyncio.Event()

    def start(self) -> None:
        self._context.tasks.supervise(self.name, self.run)

    def statuses(self) -> Sequence[SourceStatus]:
        return [self.status] if self.status else []

    async def run(self) -> NoReturn:
        backoff, kubeconfig = Backoff(2 * PAUSE, _LONGEST_RETRY), self._kubeconfig
        while True:
            await self._until_due()
            last, problem = self.status, ""
            try:
                async with api.connect(kubeconfig) as client, asyncio.timeout(api.CALL_TIMEOUT):
                    await self._write(client)
            except Exception as error:  # the client, the credentials or an odd object
                problem = api.explain(error, self._rights)
                if api.status_code(error) == api.NOT_FOUND:
                    problem = api.no_such_node(self._node)
            self.status = next_status(last, self.name, problem, time.time())
            if last is None or last.problem != problem:
                self._context.changed()
            if not problem:
                backoff.reset()
            await asyncio.sleep(backoff.next() if problem else PAUSE)

    async def _wait_for_work(self, timeout: float) -> None:
        self._has_work.clear()
        await wait_event(timeout, self._has_work)

    @abstractmethod
    async def _until_due(self) -> None: ...

    @abstractmethod
    async def _write(self, client: api.Client) -> None: ...


@dataclass(eq=False)
class _Event:
    kind: str
    reason: str
    message: str
    timestamp: str
    times: int = 1
    # On the monotonic clock.
    rejected_at: float = -math.inf


class NodeEvents(NodeWriter):
    """Writes events. A rejected one goes behind the others, and is dropped if it is the cause."""

    name, _rights = "node_events", "create on events"

    def __init__(self, settings: KubernetesSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._xids = RateLimiter(EVENT_BURST, EVENT_PERIOD)
        self._unsent: deque[_Event] = deque(maxlen=_MAX_UNSENT)
        self._accepted_at = -math.inf

    def report_xid(self, event: XidEvent) -> None:
        self._xids.put(event)
        self._has_work.set()

    def report_repair(self, reason: str, message: str, *, is_warning: bool) -> None:
        kind = "Warning" if is_warning else "Normal"
        self._unsent.append(_Event(kind, reason, message, _now()))
        self._has_work.set()

    async def flush(self) -> None:
        while self._unsent:  # noqa: ASYNC110 (only while stopping)
            await asyncio.sleep(0.05)

    async def _until_due(self) -> None:
        while len(self._unsent) < _MAX_UNSENT and all(
            each.rejected_at > -math.inf for each in self._unsent
        ):
            if xid := self._xids.take(time.monotonic()):
                event = _Event("Warning", "XIDError", str(xid), _now(), xid.count)
                self._unsent.append(event)
            elif self._unsent:
                return
            else:
                await self._wait_for_work(EVENT_PERIOD)

    async def _write(self, client: api.Client) -> None:
        unsent = min(self._unsent, key=lambda each: each.rejected_at)
        # The kubelet gives the name as the UID too, and kubectl describe looks for that.
        node = {"kind": "Node", "name": self._node, "uid": self._node}
        facts = unsent.kind, unsent.reason, unsent.message, unsent.times, unsent.timestamp
        event = event_body(self._node, node, *facts)
        try:
            await client.create("/api/v1/namespaces/default/events", event)
        except api.ApiError as error:
            if error.code in REJECTED:
                others_pass = -math.inf < unsent.rejected_at < self._accepted_at
                unsent.rejected_at = time.monotonic()
                if others_pass or error.code in _INVALID:
                    text = "a node event (%s) is dropped, because the API server rejects it: %.200s"
                    log.warning(text, unsent.reason, error)
                    self._forget(unsent)
            raise
        self._accepted_at = time.monotonic()
        self._forget(unsent)

    def _forget(self, event: _Event) -> None:
        if event in self._unsent:  # newer ones may have pushed it out meanwhile
            self._unsent.remove(event)


def event_body(
    node: str,
    about: dict[str, str],
    kind: str,
    reason: str,
    message: str,
    times: int,
    at: str = "",
) -> api.Body:
    """Make an event about an object. Without the timestamp `at`, it has happened now."""
    at = at or _now()
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "generateName": f"{about['name']}.",
            "namespace": about.get("namespace", "default"),
        },
        "involvedObject": about,
        "type": kind,
        "reason": reason,
        "message": message[:_MAX_MESSAGE],
        "count": min(times, 2**31 - 1),
        "source": {"component": "gpuwarden", "host": node},
        "firstTimestamp": at,
        "lastTimestamp": at,
    }


class _Condition(NamedTuple):
    status: str
    reason: str
    message: str


_NOT_READ = _Condition("Unknown", "NotRead", "The GPUs cannot be read now; see the agent's log.")
_NODE_UNKNOWN = _NOT_READ._replace(
    message="The health of the node itself is unknown; see the agent's log."
)


class NodeCondition(NodeWriter):
    """Keeps the node's condition GPUUnhealthy up to date."""

    name, _rights = "node_condition", "get and patch on nodes/status"
    _wanted: _Condition | None = None
    _written: _Condition | None = None
    _next_beat = 0.0
    _first_told = math.inf
    _verdict = NodeVerdict()

    def node_changed(self, node: NodeVerdict) -> None:
        self._verdict = node

    def devices_changed(self, devices: Sequence[Device]) -> None:
        wanted, now = _condition_of(devices, self._verdict), self._context.clock()
        self._first_told = min(self._first_told, now)
        # Or every restart of the agent would take the condition through Unknown.
        if wanted == _NODE_UNKNOWN and now < self._first_told + _FIRST_VERDICT_TIMEOUT:
            return
        if wanted != self._wanted:
            self._wanted = wanted
            self._has_work.set()

    async def _until_due(self) -> None:
        while self._wanted is None:
            await self._wait_for_work(HEARTBEAT)
        while self._wanted == self._written and (rest := self._next_beat - time.monotonic()) > 0:
            await self._wait_for_work(rest)

    async def _write(self, client: api.Client) -> None:
        wanted, now = self._wanted, _now()
        assert wanted
        condition = {"type": CONDITION, **wanted._asdict(), "lastHeartbeatTime": now}
        # Asked each time: an earlier agent may have set it, or the node was created again.
        node = await client.get(path := f"{path_of(self._node)}/status")
        present = (node.get("status") or {}).get("conditions") or ()
        if (CONDITION, wanted.status) not in [(each["type"], each["status"]) for each in present]:
            condition["lastTransitionTime"] = now
        # This merges by type, and so leaves the kubelet's conditions alone.
        patch = {"status": {"conditions": [condition]}}
        await client.patch(path, patch, "strategic-merge")
        self._written, self._next_beat = wanted, time.monotonic() + HEARTBEAT


def _condition_of(devices: Sequence[Device], node: NodeVerdict) -> _Condition:
    found = [("", each) for each in (*node.issues, *node.issues_of_missing)]
    # An issue's sentence names only the GPU.
    found += [
        (f"{device.title}: " if device.slice and not issue.inherited else "", issue)
        for device, issue in distinct_issues(devices)
    ]
    found.sort(key=lambda each: each[1].since)
    if faults := [each for each in found if each[1].action.is_fatal]:
        return _Condition("True", faults[0][1].reason.title().replace("_", ""), _message(faults))
    if not devices or not all(each.healthy or each.is_passed_on for each in devices):
        return _NOT_READ
    if not node.healthy:
        return _NODE_UNKNOWN
    if warnings := [
        e for e in found if e[1].action.needs_operator or e[1] in node.issues_of_missing
    ]:
        return _Condition("False", "NeedsInspection", _message(warnings))
    return _Condition("False", "Healthy", "No GPU has a known fault.")


def _message(issues: Sequence[tuple[str, Issue]]) -> str:
    """Join as many whole sentences as fit, each after its prefix, and count the others."""
    first, *rest = (prefix + issue.message for prefix, issue in issues)
    text = first[:_MAX_MESSAGE]
    while rest and len(text) + len(rest[0]) < _MAX_MESSAGE:
        text += f" {rest.pop(0)}"
    return f"{text} Run 'gpuwarden status' for {len(rest)} more." if rest else text


def _now() -> str:
    return timestamp(time.time())
