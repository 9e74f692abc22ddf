"""Follows the node's devices with one endpoint for each resource."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from gpuwarden.base.tasks import Tasks
from gpuwarden.integrations.kubernetes.plugin import mps
from gpuwarden.integrations.kubernetes.plugin.endpoint import Endpoint
from gpuwarden.integrations.kubernetes.plugin.offers import offers_for
from gpuwarden.integrations.kubernetes.plugin.settings import PluginSettings, Sharing
from gpuwarden.model.output import Output
from gpuwarden.model.snapshot import Device, SourceStatus, next_status

log = logging.getLogger(__name__)


class DevicePlugin(Output):
    """Offers the healthy devices to the kubelet, and calls `changed` when its statuses do."""

    name = "device_plugin"

    def __init__(self, settings: PluginSettings, tasks: Tasks, changed: Callable[[], None]) -> None:
        self._settings = settings
        self._tasks = tasks
        self._changed = changed
        self._endpoints: dict[str, Endpoint] = {}
        self._layout_problem = ""
        self._status: SourceStatus | None = None
        self._mps: SourceStatus | None = None

    def start(self) -> None:
        if self._settings.sharing is Sharing.MPS:
            self._tasks.supervise("mps", self._watch_mps, self._mark_mps_down)

    def statuses(self) -> list[SourceStatus]:
        found = [self._mps] if self._mps else []
        problems = [each.problem for each in self._endpoints.values() if each.problem is not None]
        if problems:
            self._status = next_status(self._status, self.name, max(problems), time.time())
            found.append(self._status)
        return found

    def devices_changed(self, devices: Sequence[Device]) -> None:
        settings = self._settings
        if settings.sharing is Sharing.MPS and self._mps is None:
            return
        offers, problem = offers_for(devices, settings, self._mps.problem if self._mps else "")
        if problem and problem != self._layout_problem:
            log.warning("%s", problem)
        self._layout_problem = problem
        for resource in offers.keys() - self._endpoints.keys():
            self._endpoints[resource] = Endpoint(resource, settings, self._changed)
            self._tasks.supervise(self.name, self._endpoints[resource].run)
        # A resource that is gone stays, empty: the kubelet would keep a closed one for minutes.
        for resource, endpoint in self._endpoints.items():
            endpoint.offer(offers.get(resource, {}))

    def _mark_mps_down(self, problem: str) -> None:
        self._mps = next_status(self._mps, "mps", problem, time.time())

    async def _watch_mps(self) -> NoReturn:
        while True:
            problem, last = await mps.mps_problem(self._settings), self._mps
            self._mps = next_status(last, "mps", problem, time.time())
            if last is None or last.problem != problem:
                self._changed()
            await asyncio.sleep(mps.PERIOD)
