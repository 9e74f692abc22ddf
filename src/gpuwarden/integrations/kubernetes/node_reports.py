"""Tells the API server about this node's health: events about XIDs and repairs, and a condition."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, NoReturn

from gpuwarden.base.tasks import Tasks
from gpuwarden.base.timeouts import wait_event
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.model.health import XidEvent
from gpuwarden.model.output import Output
from gpuwarden.model.rate_limiter import RateLimiter
from gpuwarden.model.snapshot import Device, SourceStatus, distinct_issues, next_status

log = logging.getLogger(__name__)

CONDITION = "GPUUnhealthy"
HEARTBEAT = 60.0
# Between two patches, however much a GPU flaps.
PACE = 1.0
EVENT_BURST, EVENT_PERIOD = 10, 30.0
_LONGEST_RETRY = 30.0
_LONGEST_MESSAGE = 1000
_MAX_UNSENT = 100
# Statuses that blame the event itself, and those that may: an admission webhook can give either.
_INVALID = (400, 413, 422)
_REJECTED = (*_INVALID, api.FORBIDDEN, api.CONFLICT, 500)


class _Writer(Output, ABC):
    """Writes to the API server in a task of its own, and calls `changed` when its status does."""

    _rights: str

    def __init__(
        self, settings: KubernetesSettings, tasks: Tasks, changed: Callable[[], None]
    ) -> None:
        self.status: SourceStatus | None = None
        self._node = settings.node
        self._kubeconfig = settings.kubeconfig
        self._tasks = tasks
        self._changed = changed
        self._news = asyncio.Event()

    def start(self) -> None:
        self._tasks.supervise(self.name, self.run)

    def statuses(self) -> Sequence[SourceStatus]:
        return [self.status] if self.status else []

    async def run(self) -> NoReturn:
        delay = PACE
        while True:
            await self._until_due()
            last, problem = self.status, ""
            try:
                async with (
                    asyncio.timeout(api.CALL_TIMEOUT),
                    api.connect(self._kubeconfig) as client,
                ):
                    await self._write(client)
            # Whatever the client, the credentials or an odd object raise must stay in here.
            except Exception as error:
                problem = api.explain(error, self._rights)
                if api.status_code(error) == api.NOT_FOUND:
                    problem = api.no_such_node(self._node)
            self.status = next_status(last, self.name, problem, time.time())
            if last is None or last.problem != problem:
                self._changed()
            delay = min(2 * delay, _LONGEST_RETRY) if problem else PACE
            await asyncio.sleep(delay)

    async def _await_news(self, timeout: float) -> None:
        self._news.clear()
        await wait_event(timeout, self._news)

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


class NodeEvents(_Writer):
    """An event that is rejected goes behind the others, and is dropped if the fault is its own."""

    name, _rights = "node_events", "create on events"

    def __init__(
        self, settings: KubernetesSettings, tasks: Tasks, changed: Callable[[], None]
    ) -> None:
        super().__init__(settings, tasks, changed)
        self._ration = RateLimiter(EVENT_BURST, EVENT_PERIOD)
        self._unsent: deque[_Event] = deque(maxlen=_MAX_UNSENT)
        self._accepted_at = -math.inf

    def report_xid(self, event: XidEvent) -> None:
        self._ration.put(event)
        self._news.set()

    def report_repair(self, reason: str, message: str, *, is_warning: bool) -> None:
        kind = "Warning" if is_warning else "Normal"
        self._unsent.append(_Event(kind, reason, message, _timestamp()))
        self._news.set()

    async def flush(self) -> None:
        while self._unsent:  # noqa: ASYNC110 (only while stopping)
            await asyncio.sleep(0.05)

    async def _until_due(self) -> None:
        while len(self._unsent) < _MAX_UNSENT and all(
            each.rejected_at > -math.inf for each in self._unsent
        ):
            if news := self._ration.take(time.monotonic()):
                self._unsent.append(
                    _Event("Warning", "XIDError", str(news), _timestamp(), news.count)
                )
            elif self._unsent:
                return
            else:
                await self._await_news(EVENT_PERIOD)

    async def _write(self, client: api.Client) -> None:
        unsent = min(self._unsent, key=lambda each: each.rejected_at)
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{self._node}.", "namespace": "default"},
            # The kubelet gives the name as the UID too, and kubectl describe looks for that.
            "involvedObject": {"kind": "Node", "name": self._node, "uid": self._node},
            "type": unsent.kind,
            "reason": unsent.reason,
            "message": unsent.message[:_LONGEST_MESSAGE],
            "count": min(unsent.times, 2**31 - 1),
            "source": {"component": "gpuwarden", "host": self._node},
            "firstTimestamp": unsent.timestamp,
            "lastTimestamp": unsent.timestamp,
        }
        try:
            await client.create("/api/v1/namespaces/default/events", event)
        except api.ApiError as error:
            if error.code in _REJECTED:
                self._note_rejection(unsent, error)
            raise
        self._accepted_at = time.monotonic()
        self._forget(unsent)

    def _note_rejection(self, event: _Event, error: api.ApiError) -> None:
        others_pass = -math.inf < event.rejected_at < self._accepted_at
        event.rejected_at = time.monotonic()
        if others_pass or error.code in _INVALID:
            log.warning(
                "a node event (%s) is dropped, since the API server rejects it: %.200s",
                event.reason,
                error,
            )
            self._forget(event)

    def _forget(self, event: _Event) -> None:
        if event in self._unsent:  # newer ones may have pushed it out meanwhile
            self._unsent.remove(event)


class _Verdict(NamedTuple):
    status: str
    reason: str
    message: str


class NodeCondition(_Writer):
    name, _rights = "node_condition", "get and patch on nodes/status"

    def __init__(
        self, settings: KubernetesSettings, tasks: Tasks, changed: Callable[[], None]
    ) -> None:
        super().__init__(settings, tasks, changed)
        self._wanted: _Verdict | None = None
        self._written: _Verdict | None = None
        self._next_beat = 0.0

    def devices_changed(self, devices: Sequence[Device]) -> None:
        if (verdict := _verdict(devices)) != self._wanted:
            self._wanted = verdict
            self._news.set()

    async def _until_due(self) -> None:
        while self._wanted is None:
            await self._await_news(HEARTBEAT)
        while self._wanted == self._written and (rest := self._next_beat - time.monotonic()) > 0:
            await self._await_news(rest)

    async def _write(self, client: api.Client) -> None:
        verdict, now = self._wanted, _timestamp()
        assert verdict
        condition = {"type": CONDITION, **verdict._asdict(), "lastHeartbeatTime": now}
        # Asked each time: an earlier agent may have set it, or the node was made anew.
        node = await client.get(path := f"/api/v1/nodes/{self._node}/status")
        present = (node.get("status") or {}).get("conditions") or ()
        if (CONDITION, verdict.status) not in [(each["type"], each["status"]) for each in present]:
            condition["lastTransitionTime"] = now
        # This merges by type, and so leaves the kubelet's conditions alone.
        patch = {"status": {"conditions": [condition]}}
        await client.patch(path, patch, "strategic-merge")
        self._written, self._next_beat = verdict, time.monotonic() + HEARTBEAT


def _verdict(devices: Sequence[Device]) -> _Verdict:
    faults = [
        (device, issue) for device, issue in distinct_issues(devices) if issue.action.is_fatal
    ]
    if faults:
        faults.sort(key=lambda fault: fault[1].since)
        message = "; ".join(f"{d.title}: {i.reason} (action: {i.action})" for d, i in faults)
        reason = faults[0][1].reason.title().replace("_", "")
        return _Verdict("True", reason, message[:_LONGEST_MESSAGE])
    if devices and all(device.healthy for device in devices):
        return _Verdict("False", "Healthy", "No GPU has a known fault.")
    return _Verdict("Unknown", "NotRead", "The GPUs cannot be read now; see the agent's log.")


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
