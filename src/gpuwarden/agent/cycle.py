"""One cycle: from the worker's messages and the sources of owners to the metrics."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.agent import notices
from gpuwarden.agent.driver_state import DriverState
from gpuwarden.agent.settings import Settings
from gpuwarden.base.tasks import Tasks
from gpuwarden.driver.gpu_table import GpuTable
from gpuwarden.health.service import HealthService
from gpuwarden.metrics.exposition import to_text
from gpuwarden.metrics.renderer import Renderer
from gpuwarden.model.notices import Notice
from gpuwarden.model.output import Output
from gpuwarden.model.page import Body, Page
from gpuwarden.model.repairs import RepairProgress
from gpuwarden.model.sample import Events, Message, Sample
from gpuwarden.model.snapshot import Device, Snapshot, SourceStatus, with_failures
from gpuwarden.owners.inventory import Inventory
from gpuwarden.owners.origins import Origins, OriginTable
from gpuwarden.owners.resolver import ProcessView
from gpuwarden.owners.service import OwnerService


class Observation(NamedTuple):
    """The hardware at one moment. Later samples do not change it."""

    inventory: Inventory
    processes: ProcessView
    # NVML, or DCGM where that is the only source.
    driver: SourceStatus
    expires: float
    # When to observe again, if no sample comes first.
    review_at: float
    # The UUIDs of the GPUs whose last reading may have missed a slice.
    partly_read: frozenset[str]

    @property
    def read_until(self) -> float:
        return max((device.read_until for device in self.inventory.devices), default=0.0)


class CycleParts(NamedTuple):
    """What a cycle works with."""

    driver: DriverState
    gpu_table: GpuTable
    origins: OriginTable
    health: HealthService
    owners: OwnerService
    outputs: Output
    tasks: Tasks
    clock: Callable[[], float]


class Cycle:
    """`take` each message of the worker, `observe` the hardware, then `publish` it with owners."""

    def __init__(self, settings: Settings, parts: CycleParts) -> None:
        self.repairs = RepairProgress()
        # Adds DCGM's values to the devices, given whether NVML's lists of processes are whole.
        self.profile: Callable[[Sequence[Device], bool], tuple[Device, ...]] | None = None
        # The driver is neither up nor down yet: a source that is starting should page nobody.
        self.snapshot = Snapshot(settings.node_name)
        self._parts = parts
        self._use(settings)
        # Reloaded settings, and when the worker was told of their counters.
        self._reloaded: tuple[Settings, float] | None = None
        self._condition_log = notices.ConditionLog()
        self._empty_pages: dict[str, Body] = {}
        empty = self._empty_page(settings.node_name)
        self.page = Page(empty, empty, parts.driver.expires, "starting")

    def serve_once_read(self, settings: Settings) -> None:
        """Switch to reloaded counters once a sample has their fields, so labels change once."""
        self._reloaded = (settings, self._parts.clock())

    def take(self, message: Message, origins: Origins = None) -> None:
        """Take one message of the worker, and the origins of a sample's processes."""
        parts, now = self._parts, self._parts.clock()
        if isinstance(message, Events):
            parts.health.take_events(message)
            return
        message = parts.driver.check(message, now)
        if isinstance(message, Sample):
            parts.gpu_table.take(message, time.time() - now)
            parts.origins.take(message, origins)
            for report in message.reports:
                if self._reloaded and report.began > self._reloaded[1]:
                    self._use(self._reloaded[0])
                    self._reloaded = None
                if report.setup:
                    parts.health.tracker.note_setup(report.gpu.uuid, report.setup)
        else:
            problem = f"{parts.driver.status.name.upper()} is out of reach"
            parts.gpu_table.withdraw(problem, is_release=message.is_release)
        parts.driver.take(message, dict(parts.gpu_table.dropped), now)

    def observe(self) -> Observation:
        """Return the devices with their present values and health."""
        parts = self._parts
        table, health = parts.gpu_table, parts.health
        review_at = table.expire(parts.clock())
        health.take_gpus(table.states(), complete=table.complete)
        devices = tuple(map(health.tracker.with_health, table.devices()))
        origins = parts.origins.by_pid()
        # A process of a pod shows that NVML's lists reach beyond the agent's own container.
        whole = parts.origins.processes.sees_all or any(each.pod_uid for each in origins.values())
        if self.profile:
            devices = self.profile(devices, whole)
        records = table.records()
        return Observation(
            Inventory(devices, [record.gpu for record in records], self.settings.devices),
            ProcessView(origins, whole and parts.origins.is_complete),
            parts.driver.status,
            parts.driver.expires,
            review_at,
            frozenset(record.gpu.uuid for record in records if record.report.layout_problem),
        )

    def publish(self, seen: Observation, more_statuses: Sequence[SourceStatus] = ()) -> float:
        """Add the owners and render the metrics. Return when to publish again at the latest."""
        parts, now = self._parts, self._parts.clock()
        owned = parts.owners.resolve(seen.inventory, seen.processes, now, seen.partly_read)
        name = owned.node_name or self.settings.node_name
        families = parts.owners.families(name)
        statuses = (*parts.owners.statuses(), *parts.outputs.statuses(), *more_statuses)
        # The driver reports its own failures, and is up again with its next values.
        _, *others = with_failures(
            (seen.driver, *statuses, *parts.health.statuses()), parts.tasks.failures()
        )
        self.snapshot = snapshot = Snapshot(
            name,
            owned.devices,
            seen.driver,
            (seen.driver, *others),
            owned.unresolved(),
            self.repairs,
            families,
        )
        rendered = self._renderer.families(snapshot)
        self.page = Page(
            Body(to_text(rendered)),
            self._empty_page(name),
            seen.expires,
            # A reset must not make Kubernetes take the agent's pod for broken.
            not_ready="" if parts.driver.is_released else seen.driver.problem,
            not_live=self._liveness_problem(seen.driver) or "",
        )
        parts.outputs.publish(snapshot, rendered)
        self._condition_log.announce(self._notices(seen.driver), now, partial=not seen.driver.up)
        return min((seen.review_at, *(each.expires for each in owned.resolvers)))

    def show_failures(self) -> None:
        """Name the failed tasks in the metrics that are served once the last ones have expired."""
        failed = with_failures((), self._parts.tasks.failures())
        families = self._renderer.own_families(Snapshot(self.snapshot.node_name, sources=failed))
        self.page = replace(self.page, fallback=Body(to_text(families)))

    def stall(self) -> str | None:
        """Say why the last snapshot no longer holds, if it does not."""
        return "the last cycle is too old" if self._parts.clock() > self.page.expires else None

    def known_uuids(self) -> set[str]:
        """Return the UUIDs of the watched GPUs, whether they answer or not."""
        gpus = (record.gpu for record in self._parts.gpu_table.records())
        return {gpu.uuid for gpu in gpus if gpu.uuid and self.settings.devices.concerns(gpu)}

    def notices_about_gpus(self) -> Iterator[Notice]:
        table, selector = self._parts.gpu_table, self.settings.devices
        yield from notices.about_gpus(
            table.records(), selector, self._parts.health.tracker.last_xid
        )
        if table.complete:
            yield from notices.about_selection(self.snapshot.devices, selector)

    def _use(self, settings: Settings) -> None:
        self.settings = settings
        self._served = {each.field.name: each.name for each in settings.counters if each.is_field}
        self._renderer = Renderer(settings.hardware, settings.counters, bool(settings.simulation))

    def _empty_page(self, node_name: str) -> Body:
        """Return the metrics without any device or source."""
        if node_name not in self._empty_pages:
            families = self._renderer.own_families(Snapshot(node_name))
            self._empty_pages = {node_name: Body(to_text(families))}
        return self._empty_pages[node_name]

    def _liveness_problem(self, driver: SourceStatus) -> str | None:
        state = self._parts.driver
        if state.is_released or self.repairs.stages:  # a restart would interrupt the repair
            return None
        devices = self.snapshot.devices
        return state.revoked_access or self.settings.hardware.liveness_problem(driver, devices)

    def _notices(self, driver: SourceStatus) -> Iterator[Notice]:
        parts, snapshot = self._parts, self.snapshot
        for source in snapshot.sources:
            yield from notices.about_source(source)
        if parts.driver.revoked_access:
            yield Notice(("device files",), logging.ERROR, parts.driver.revoked_access)
        yield from notices.about_health(snapshot.devices)
        if not driver.up:
            return
        yield from self.notices_about_gpus()
        yield from notices.about_devices(snapshot.devices, self._served)
        if parts.driver.is_local:
            yield from notices.about_rights(snapshot.devices)
        if parts.gpu_table.complete:
            yield from parts.owners.notices(snapshot)
            if snapshot.unresolved and not parts.origins.processes.can_look_up:
                yield notices.NO_HOST_PIDS
