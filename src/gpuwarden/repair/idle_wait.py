"""Waits until the targets of a reset have no owner and no process. It kills nothing."""

import math
import time

from gpuwarden.base.errors import ActionError
from gpuwarden.base.timeouts import wait_event
from gpuwarden.model.owners import PodName
from gpuwarden.model.repairs import Result
from gpuwarden.repair.clients import MPS, Users
from gpuwarden.repair.context import RepairContext, Requester
from gpuwarden.repair.preflight import at_work, find_users
from gpuwarden.repair.target_state import TargetState, holders, holding_pods

PERIOD = 0.5
# For what costs the controller, the API server or a look through all processes.
SLOW_PERIOD = 2.0


class StopError(ActionError):
    """Ends a reset before its time."""

    def __init__(self, result: Result, message: str) -> None:
        super().__init__(message)
        self.result = result


class IdleWait:
    def __init__(
        self, context: RepairContext, survey: TargetState, requester: Requester, *, evict: bool
    ) -> None:
        self._context = context
        self._survey = survey
        self._requester = requester
        self._evict = evict
        self._eviction_due: dict[tuple[PodName, str], float] = {}
        self._told: set[str] = set()

    async def until_free(self, timeout: float) -> Users:
        """Returns the clients that are left. Raises ActionError."""
        deadline = time.monotonic() + timeout
        while True:
            await self._context.schedulers.refresh()
            obstacles, pause = holders(self._survey.devices()), PERIOD
            if obstacles and self._evict:
                await self._evict_pods()
            if not obstacles:
                obstacles, users = await self._beyond_owners()
                if not obstacles:
                    return users
                pause = SLOW_PERIOD
            for obstacle in obstacles:
                self._tell(f"waiting: {obstacle}")
            if (rest := deadline - time.monotonic()) <= 0:
                more = "wait longer" if self._evict else "wait longer, or give --evict for pods"
                raise StopError(Result.TIMEOUT, f"after {timeout:g} s, {obstacles[0]}; {more}")
            await wait_event(min(pause, rest), self._requester.gives_up)
            stop_if_given_up(self._requester)

    async def _beyond_owners(self) -> tuple[list[str], Users]:
        context, survey = self._context, self._survey
        if doubts := await context.schedulers.doubts(survey.devices()):
            return list(doubts), Users({}, [])
        processes = await survey.processes()
        users = await find_users(context, survey, processes)
        obstacles = await at_work(survey, users, processes)
        # Stopping the server would end its clients on the other GPUs too.
        if MPS in users.clients and not obstacles:
            anywhere = await survey.computing(context.monitor.gpus())
            obstacles = [
                f"PID {e.pid} is a client of the MPS server" for e in anywhere if e.is_mps_client
            ]
        return obstacles, users

    async def _evict_pods(self) -> None:
        for pod, uid in holding_pods(self._survey.devices()).items():
            if time.monotonic() < self._eviction_due.get((pod, uid), -math.inf):
                continue
            try:
                await self._context.schedulers.evict(pod, uid)
            except ActionError as error:
                self._tell(f"pod {pod.namespace}/{pod.name} is not evicted yet: {error}")
                self._eviction_due[pod, uid] = time.monotonic() + SLOW_PERIOD
            else:
                self._tell(f"evicted pod {pod.namespace}/{pod.name}")
                self._eviction_due[pod, uid] = math.inf

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._requester.say(f"    {text}")


def stop_if_given_up(requester: Requester) -> None:
    if requester.gives_up.is_set():
        raise StopError(Result.CANCELLED, "it was cancelled")
