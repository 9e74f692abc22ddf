"""Watches this node's GpuRepair resources, carries them out, and writes their statuses."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import islice
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.errors import ActionError
from gpuwarden.base.timeouts import wait_event
from gpuwarden.integrations import Context
from gpuwarden.integrations.kubernetes import api, rights
from gpuwarden.integrations.kubernetes.connection import Connection
from gpuwarden.integrations.kubernetes.node import NODE_LABEL, short_name
from gpuwarden.integrations.kubernetes.repair_requests import decisions
from gpuwarden.integrations.kubernetes.repair_requests.objects import (
    Request,
    check_spec,
    read_request,
)
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.watch import Watch
from gpuwarden.model.cluster import GROUP, KIND, PATH, PLURAL, VERSION, Phase, RepairStatus
from gpuwarden.model.output import RepairsOutput
from gpuwarden.model.snapshot import SourceStatus, next_status
from gpuwarden.model.tracking import RepairQueue, TrackedRepair, shortened, timestamp

log = logging.getLogger(__name__)

# A round has at most this many writes of each kind, and is followed by this pause.
MAX_WRITES, PAUSE = 10, 0.5
IDLE_PAUSE = 60.0
_LONGEST_RETRY = 30.0
_NO_EVICTION = (
    "nothing was changed: the agent has no right to evict pods; set the chart's repair.evict, or "
    "create the request without 'evict'"
)

_Step = Callable[[], Awaitable[object]]
# Given a request and the API server's time, it returns the status that the request should have.
_Decide = Callable[[Request, float], RepairStatus]


class RepairRequests(RepairsOutput):
    """Compares the objects with the agent's repairs in rounds, and writes what differs.

    Repairs run in the queue, and wait for nothing here. A request is taken by a write of its status
    that names the version which was read, so only one agent can take it.
    """

    name = "repair_requests"
    _queue: RepairQueue

    def __init__(self, settings: KubernetesSettings, context: Context) -> None:
        self._settings, self._context = settings, context
        self._connection = Connection(settings, context.tasks)
        self._has_work = asyncio.Event()
        self._read = partial(read_request, settings.node)
        self._watch: Watch[Request] = Watch(
            PLURAL,
            [PATH],
            f"spec.nodeName={settings.node}",
            self._read,
            self._has_work.set,
            from_cache=True,
            is_selector_optional=True,
            if_missing=rights.NO_DEFINITION,
        )
        # By UID, what puts the requests in order.
        self._places: dict[str, tuple[float, bool, int, str]] = {}
        self._is_queueing = False
        self._round = asyncio.Lock()
        self._status: SourceStatus | None = None

    def connect(self, queue: RepairQueue) -> None:
        self._queue, queue.changed = queue, self._has_work.set

    def start(self) -> None:
        watch, tasks = self._watch, self._context.tasks
        tasks.supervise(self.name, partial(watch.run, self._settings.kubeconfig), watch.mark_down)
        tasks.supervise(self.name, self._run)

    def statuses(self) -> Sequence[SourceStatus]:
        return [self._status] if self._status else []

    async def flush(self) -> None:
        await self._do_round()

    async def _run(self) -> NoReturn:
        backoff = Backoff(2 * PAUSE, _LONGEST_RETRY, jitter=0.5)
        while True:
            self._has_work.clear()
            problem = await self._do_round()
            self._show(problem)
            if not problem:
                backoff.reset()
            await asyncio.sleep(PAUSE)
            # Nothing announces the end of a repair that a command on the node has asked for.
            pause = PAUSE if self._is_queueing else IDLE_PAUSE
            await wait_event(backoff.next() if problem else pause, self._has_work)

    def _show(self, problem: str) -> None:
        last, watching = self._status, self._watch.status()
        if watching:
            problem = watching.problem or self._queue.problem or problem
            self._status = next_status(last, self.name, problem, time.time())
            if last is None or last.problem != problem:
                self._context.changed()

    async def _do_round(self) -> str:
        """Return the first problem. One object that cannot be written holds up no other."""
        problems = []
        async with self._round:
            if self._queue.agent_id and self._watch.true_until == math.inf:
                for steps in (self._deletions, self._creations, self._updates, self._removals):
                    for step in islice(steps(), MAX_WRITES):
                        try:
                            await step()
                        except ActionError as error:
                            problems.append(str(error))
        return next(iter(problems), "")

    def _deletions(self) -> Iterator[_Step]:
        for repair in self._queue.repairs:
            request = self._watch.items.get(repair.record.uid)
            if request and request.is_deleted:
                self._cancel(repair)
            is_ending = repair.has_left.is_set() and not repair.is_finished
            if repair.record.uid and not (request or is_ending):
                yield partial(self._confirm_deletion, repair)

    async def _confirm_deletion(self, repair: TrackedRepair) -> None:
        """Ask for the object itself, since the watch may be behind."""
        async with self._session("get") as client:
            request = await self._get(client, self._name_of(repair))
        if request is None or request.uid != repair.record.uid:
            self._cancel(repair)
            if repair.is_finished:
                self._queue.forget(repair)

    def _cancel(self, repair: TrackedRepair) -> None:
        if not (repair.is_finished or repair.has_left.is_set()):
            log.info("GpuRepair %s was deleted, which cancels it", self._name_of(repair))
            repair.has_left.set()

    def _creations(self) -> Iterator[_Step]:
        return (partial(self._create, each) for each in self._queue.repairs if not each.record.uid)

    async def _create(self, repair: TrackedRepair) -> None:
        """Show an automatic repair. Its name is fixed, so a lost reply makes no second object."""
        node, name = self._settings.node, self._name_of(repair)
        body = {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": KIND,
            "metadata": {"name": name, "labels": {NODE_LABEL: short_name(node)}},
            "spec": msgspec.to_builtins(replace(repair.record.spec, node_name=node)),
        }
        async with self._session("create") as client:
            with api.ignoring(api.CONFLICT):
                await client.create(PATH, body)
            if request := await self._get(client, name):
                repair.record.uid = request.uid
                repair.changed()

    def _updates(self) -> Iterator[_Step]:
        own = {each.record.uid: each for each in self._queue.repairs}
        unshown = {self._name_of(each) for each in self._queue.repairs if not each.record.uid}
        now, agent_id = self._watch.server_time(), self._queue.agent_id
        requests = [each for each in self._in_order() if each.name not in unshown]
        running = (e for e in requests if not (e.is_finished or e.is_automatic))
        ahead = [e.name for e in running if e.uid in own or decisions.is_taken(e, agent_id)]
        self._is_queueing = False
        for request in requests:
            decide: _Decide
            if repair := own.get(request.uid):
                decide = partial(self._own_status, repair)
            elif decisions.settled(request, agent_id, now):
                decide = self._settled_status
            elif len(ahead) > decisions.MAX_QUEUED:
                decide = partial(self._status_unless_settled, decisions.too_many(now))
            else:
                self._is_queueing = True
                obstacle = f"the request {ahead[-1]}" if ahead else self._queue.obstacle()
                ahead.append(request.name)
                if not obstacle:
                    yield partial(self._take, request)
                    continue
                queued = RepairStatus(phase=Phase.QUEUED, waiting_for=shortened(obstacle))
                decide = partial(self._status_unless_settled, queued)
            if self._is_outdated(request, decide(request, now), now):
                yield partial(self._update, request, decide)

    def _in_order(self) -> list[Request]:
        """Sort by the second of creation, and within it by the first version that was seen.

        After a restart that is the version of the status, and statuses are written in order.
        """
        self._places = {
            uid: self._places.get(uid)
            or (each.created_at, each.status.phase is None, len(each.version), each.version)
            for uid, each in self._watch.items.items()
        }
        return sorted(self._watch.items.values(), key=lambda each: self._places[each.uid])

    def _own_status(self, repair: TrackedRepair, request: Request, now: float) -> RepairStatus:
        return replace(repair.record.status, agent_id=self._queue.agent_id)

    def _settled_status(self, request: Request, now: float) -> RepairStatus:
        return self._status_unless_settled(request.status, request, now)

    def _status_unless_settled(
        self, status: RepairStatus, request: Request, now: float
    ) -> RepairStatus:
        return decisions.settled(request, self._queue.agent_id, now) or status

    def _is_outdated(self, request: Request, wanted: RepairStatus, now: float) -> bool:
        if wanted is request.status:
            return False
        is_due = not request.is_finished and now - request.seen_at > decisions.HEARTBEAT
        return is_due or wanted != replace(request.status, seen_at="")

    async def _update(self, seen: Request, decide: _Decide) -> RepairStatus | None:
        """Decide again on the object as it is now. Return its status, unless it has changed."""
        async with self._session("get", "and patch on gpurepairs/status") as client:
            request, now = await self._get(client, seen.name), client.server_time()
            if request is None or request.uid != seen.uid:
                return None
            status = decide(request, now)
            if not self._is_outdated(request, status, now):
                return status
            fields = dict.fromkeys(RepairStatus.__struct_encode_fields__)
            fields |= msgspec.to_builtins(replace(status, seen_at=timestamp(now)))
            patch = {"metadata": {"resourceVersion": request.version}, "status": fields}
            with api.ignoring(api.CONFLICT, api.NOT_FOUND):
                await client.patch(f"{PATH}/{request.name}/status", patch)
                if status.phase in (Phase.REJECTED, Phase.EXPIRED) and not status.agent_id:
                    log.info("GpuRepair %s is %s: %s", request.name, status.phase, status.message)
                return status
        return None

    async def _take(self, request: Request) -> None:
        spec, command = check_spec(request.spec)
        claim = status = RepairStatus(phase=Phase.RUNNING, agent_id=self._queue.agent_id)
        if spec.evict and not await self._may_evict():
            status = decisions.final(Phase.REJECTED, _NO_EVICTION, self._watch.server_time())
        if await self._update(request, partial(self._status_unless_settled, status)) is claim:
            log.info("GpuRepair %s begins: %s", request.name, msgspec.json.encode(spec).decode())
            self._queue.start(TrackedRepair.of(spec, request.name, request.uid), command)

    async def _may_evict(self) -> bool:
        async with self._session("get") as client:
            with api.ignoring(api.FORBIDDEN):  # then only trying can tell
                return not await rights.lacking(client, rights.EVICTION)
        return True

    def _removals(self) -> Iterator[_Step]:
        running = {each.record.uid for each in self._queue.repairs if not each.is_finished}
        requests = [each for each in self._watch.items.values() if each.uid not in running]
        for request in decisions.outdated(requests, self._watch.server_time()):
            yield partial(self._remove, request)

    async def _remove(self, request: Request) -> None:
        async with self._session("delete") as client:
            with api.ignoring(api.NOT_FOUND, api.CONFLICT):
                await client.delete(f"{PATH}/{request.name}", request.uid)

    async def _get(self, client: api.Client, name: str) -> Request | None:
        with api.ignoring(api.NOT_FOUND):
            return self._read(await client.get(f"{PATH}/{name}"))
        return None

    def _name_of(self, repair: TrackedRepair) -> str:
        record = repair.record
        lead = f"auto-{short_name(self._settings.node)}-" if record.spec.automatic else ""
        return lead + record.name

    def _session(self, verb: str, more: str = "") -> AbstractAsyncContextManager[api.Client]:
        return self._connection.session("--repair-requests", f"{verb} on {PLURAL} {more}".strip())
