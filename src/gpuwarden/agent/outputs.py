"""Whoever acts on the verdicts, besides Prometheus. Each is loaded only if it is turned on."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuwarden.agent.settings import Settings
from gpuwarden.base.tasks import Tasks
from gpuwarden.health.service import HealthService
from gpuwarden.model.snapshot import Device, SourceStatus

if TYPE_CHECKING:
    from gpuwarden.integrations.kubernetes.node_reports import NodeCondition, NodeEvents
    from gpuwarden.integrations.kubernetes.plugin.plugin import DevicePlugin


class Outputs:
    """Its tasks belong to `tasks`. It calls `changed` whenever its statuses have."""

    def __init__(
        self,
        settings: Settings,
        health: HealthService,
        tasks: Tasks,
        changed: Callable[[], None],
        *,
        is_oneshot: bool = False,
    ) -> None:
        self._plugin: DevicePlugin | None = None
        self._events: NodeEvents | None = None
        self._condition: NodeCondition | None = None
        if settings.device_plugin and not is_oneshot:
            from gpuwarden.integrations.kubernetes.plugin import plugin

            self._plugin = plugin.DevicePlugin(settings.device_plugin, tasks, changed)
        if settings.node_events or settings.node_condition:
            from gpuwarden.integrations.kubernetes import node_reports

            if settings.node_events and not settings.read_only:
                self._events = node_reports.NodeEvents(settings.kubernetes, changed)
                health.listeners.append(self._events.put)
                tasks.supervise("node_events", self._events.run)
            if settings.node_condition and not is_oneshot:
                self._condition = node_reports.NodeCondition(settings.kubernetes, changed)
                tasks.supervise("node_condition", self._condition.run)

    def follow(self, devices: Sequence[Device], *, knows_fences: bool = True) -> None:
        if self._plugin:
            self._plugin.offer(
                devices if knows_fences else [replace(e, fenced=True) for e in devices]
            )
        if self._condition:
            self._condition.follow(devices)

    def announce(self, reason: str, message: str, *, is_warning: bool) -> None:
        if self._events:
            self._events.announce(reason, message, is_warning=is_warning)

    async def flush(self) -> None:
        while self._events and self._events.has_unsent:  # noqa: ASYNC110 (only while stopping)
            await asyncio.sleep(0.05)

    def statuses(self) -> list[SourceStatus]:
        writers = [each.status for each in (self._events, self._condition) if each and each.status]
        return writers + (self._plugin.statuses() if self._plugin else [])
