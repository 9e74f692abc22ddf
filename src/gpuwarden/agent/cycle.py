"""One cycle: from the worker's messages and the sources of owners to the metrics."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from gpuwarden.agent import notices
from gpuwarden.agent.driver_state import DriverState
from gpuwarden.agent.entities import Entities
from gpuwarden.agent.settings import Settings
from gpuwarden.base.tasks import Tasks
from gpuwarden.base.timeouts import up_to
from gpuwarden.driver.dcgm_source import DcgmSource
from gpuwarden.driver.gpu_table import GpuRecord, GpuTable
from gpuwarden.driver.pauses import had_firmware_timeout
from gpuwarden.driver.process import START_LIMIT
from gpuwarden.health.service import HealthService
from gpuwarden.metrics.renderer import Renderer, TextWriter, to_text
from gpuwarden.model.checks import NodeState
from gpuwarden.model.devices import Status
from gpuwarden.model.diagnosis import Notice
from gpuwarden.model.output import Output
from gpuwarden.model.page import Body, Page
from gpuwarden.model.repairs import RepairProgress
from gpuwarden.model.sample import HIDDEN, Events, Message, Sample
from gpuwarden.model.snapshot import NodeVerdict, Snapshot, SourceStatus, with_failures
from gpuwarden.owners.inventory import Inventory
from gpuwarden.owners.origins import OriginTable
from gpuwarden.owners.resolver import ProcessView
from gpuwarden.owners.service import OwnerService

_Item = TypeVar("_Item")


class Outputs:
    """Passes each call on to every output. One that raises an exception stops no other."""

    def __init__(self, tasks: Tasks) -> None:
        self.all: list[Output] = []
        self._tasks = tasks

    def tell(self, call: Callable[[Output], None]) -> None:
        for output in self.all:
            with self._tasks.isolated(output.name, "output"):
                call(output)

    def collect(self, ask: Callable[[Output], Iterable[_Item]]) -> list[_Item]:
        found: list[_Item] = []
        self.tell(lambda each: found.extend(ask(each)))
        return found

    async def flush(self) -> None:
        async def flush(output: Output) -> None:
            with self._tasks.isolated(output.name, "flush"):
                await output.flush()

        await asyncio.gather(*map(flush, self.all))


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
    node: NodeVerdict
    # DCGM's values can be newer than NVML's, and so be those of a slice that was made again.
    profiled_at: float

    @property
    def read_until(self) -> float:
        return max([self.profiled_at, *(device.read_until for device in self.inventory.devices)])


@dataclass
class Cycle:
    """`take` each message of the worker, `observe` the hardware, then `publish` it with owners."""

    settings: Settings
    driver: DriverState
    gpu_table: GpuTable
    origins: OriginTable
    health: HealthService
    owners: OwnerService
    outputs: Outputs
    tasks: Tasks
    clock: Callable[[], float]
    # Switches and CPUs.
    entities: Entities
    # Profiles the GPUs that NVML cannot.
    dcgm: DcgmSource | None = None

    def __post_init__(self) -> None:
        self.repairs = RepairProgress()
        # The driver is neither up nor down yet: a source that is starting should page nobody.
        self.snapshot = Snapshot(self.settings.node_name)
        self._use(self.settings)
        # Reloaded settings, and when the worker was told of their counters.
        self._reloaded: tuple[Settings, float] | None = None
        self._condition_log = notices.ConditionLog()
        self._writer = TextWriter()
        self._published = asyncio.Event()
        self._empty_pages: dict[str, Body] = {}
        empty = self._empty_page(self.settings.node_name)
        self.page = Page(empty, empty, self.driver.expires, "starting")

    def serve_once_read(self, settings: Settings) -> None:
        """Switch to reloaded counters once a sample has their fields, so labels change once."""
        self._reloaded = (settings, self.clock())

    def take(self, message: Message) -> None:
        now = self.clock()
        if isinstance(message, Events):
            self.health.take_events(message)
            return
        message = self.driver.check(message, now)
        if isinstance(message, Sample):
            self.gpu_table.take(message, time.time() - now)
            for report in message.reports:
                if self._reloaded and report.began > self._reloaded[1]:
                    self._use(self._reloaded[0])
                    self._reloaded = None
                if report.setup:
                    self.health.tracker.health_of(report.gpu.uuid).setup = report.setup
        else:
            problem = f"{self.driver.status.name.upper()} is out of reach"
            self.gpu_table.withdraw(problem, message, now)
        self.driver.take(message, dict(self.gpu_table.dropped), now)

    def observe(self) -> Observation:
        """Return the devices with their present values and health."""
        table, health = self.gpu_table, self.health
        review_at = table.expire(self.clock())
        self._review_pauses()
        records = table.records()
        health.take_node(self._node_state(records))
        devices = tuple(map(health.tracker.with_health, table.devices()))
        origins = self.origins.by_pid()
        # A process of a pod shows that NVML's lists reach beyond the agent's own container.
        whole = self.origins.processes.sees_all or any(each.pod_uid for each in origins.values())
        if self.dcgm:
            devices = self.dcgm.profile(devices, whole)
        return Observation(
            Inventory(devices, [record.gpu for record in records], self.settings.devices),
            ProcessView(origins, whole and self.origins.is_complete),
            self.driver.status,
            self.driver.expires,
            review_at,
            frozenset(record.gpu.uuid for record in records if record.report.layout_problem),
            health.node_verdict(),
            self.dcgm.slices_read_at if self.dcgm else 0.0,
        )

    def publish(self, seen: Observation, of_repairs: Sequence[SourceStatus]) -> float:
        """Add the owners and render the metrics. Return when to publish again at the latest."""
        now, owners, outputs = self.clock(), self.owners, self.outputs
        devices = owners.resolve(seen.inventory, seen.processes, now, seen.partly_read)
        name = owners.node_name or self.settings.node_name
        families = (*owners.families(name), *outputs.collect(lambda each: each.own_families()))
        statuses = [*owners.statuses(), *outputs.collect(lambda each: each.statuses()), *of_repairs]
        statuses += self.dcgm.statuses() if self.dcgm else ()
        statuses += self.health.statuses()
        # The driver reports its own failures, and is up again with its next values.
        _, *others = with_failures((seen.driver, *statuses), self.tasks.failures())
        sources = (seen.driver, *others)
        unresolved = owners.unresolved()
        self.snapshot = snapshot = Snapshot(
            name, devices, seen.driver, sources, unresolved, self.repairs, families, seen.node
        )
        rendered = self._renderer.families(snapshot) + self.entities.families(snapshot)
        self.page = Page(
            Body(self._writer.write(rendered)),
            self._empty_page(name),
            seen.expires,
            # A reset must not make Kubernetes take the agent's pod for broken.
            not_ready="" if self.driver.is_released else seen.driver.problem,
            not_live=self._liveness_problem(seen.driver) or "",
        )
        outputs.tell(lambda each: each.publish(snapshot, rendered))
        self._condition_log.announce(self._notices(seen.driver), now, partial=not seen.driver.up)
        self._published.set()
        self._published.clear()
        # A time that has passed would make the agent publish without a pause.
        return min((seen.review_at, *(e.expires for e in owners.resolvers if e.expires > now)))

    async def next_snapshot(self) -> None:
        await self._published.wait()

    async def until(self, condition: Callable[[], object], timeout: float) -> None:
        """Wait until the condition holds after a cycle, but for `timeout` at most."""
        async with up_to(timeout):
            while not condition():
                await self.next_snapshot()

    async def until_gpus_are_known(self) -> None:
        """Wait until the GPUs are listed, or cannot be."""
        health, supervisor = self.health, self.driver.supervisor
        await self.until(lambda: health.knows_all_gpus or supervisor.has_given_up, START_LIMIT)

    def show_failures(self) -> None:
        """Name the failed tasks in the metrics that are served once the last ones have expired."""
        failed = with_failures((), self.tasks.failures())
        families = self._renderer.own_families(Snapshot(self.snapshot.node_name, sources=failed))
        self.page = replace(self.page, fallback=Body(to_text(families)))

    def stall(self) -> str | None:
        """Say why the last snapshot no longer holds, if it does not."""
        return "the last cycle is too old" if self.clock() > self.page.expires else None

    def call_again(self, gpu_uuid: str) -> bool:
        """End the pause of a GPU that may have been repaired. Returns whether it had one."""
        table = self.gpu_table
        for gpu in (record.gpu for record in table.records()):
            if gpu.uuid == gpu_uuid and gpu.index in table.pauses:
                table.pauses.end(gpu.index)
                self.driver.supervisor.pause_gpus(table.pauses.gpus, table.gpu_count)
                return True
        return False

    def known_uuids(self) -> set[str]:
        """Return the UUIDs of the watched GPUs that should answer, whether they do or not."""
        gpus = (record.gpu for record in self.gpu_table.records() if not record.other_driver)
        return {gpu.uuid for gpu in gpus if gpu.uuid and self.settings.devices.concerns(gpu)}

    def notices_about_gpus(self) -> Iterator[Notice]:
        table, selector = self.gpu_table, self.settings.devices
        yield from notices.about_gpus(table.records(), selector, self.health.tracker.last_xid)
        if table.complete:
            yield from notices.about_selection(self.snapshot.devices, selector)

    def _node_state(self, records: Sequence[GpuRecord]) -> NodeState:
        table, driver = self.gpu_table, self.driver
        listed_count = 0 if driver.lists_no_gpu else None
        if table.complete and driver.status.up:
            listed_count = sum(each.is_listed for each in records)
        return NodeState(
            gpus=table.states(),
            known=[e.gpu for e in records if e.is_listed or e.status is not Status.PASSED_ON],
            listed_count=listed_count,
            hidden_count=sum(HIDDEN in e.problem for e in records if not e.is_listed),
            driver_problem=driver.status.problem,
            is_released=driver.is_released,
            # DCGM's engine can be silent for reasons of its own.
            stalled_seconds=table.stalls.stalled_seconds if driver.is_local else None,
            has_library_mismatch=driver.supervisor.has_library_mismatch,
        )

    def _review_pauses(self) -> None:
        table, health, now = self.gpu_table, self.health, self.clock()

        def has_timed_out(gpu_uuid: str) -> bool:
            return had_firmware_timeout(health.tracker.health_of(gpu_uuid), health.wall())

        table.pause_silent(has_timed_out, now)
        if not self.repairs.stages:  # trying it again would stall the repair
            table.pauses.retry_due(now)
        self.driver.supervisor.pause_gpus(table.pauses.gpus, table.gpu_count)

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
        if self.driver.is_released or self.repairs.stages:  # a restart would interrupt the repair
            return None
        hardware, devices = self.settings.hardware, self.snapshot.devices
        return self.driver.revoked_access or hardware.liveness_problem(driver, devices)

    def _notices(self, driver: SourceStatus) -> Iterator[Notice]:
        snapshot = self.snapshot
        for source in snapshot.sources:
            yield from notices.about_source(source)
        if self.driver.revoked_access:
            yield Notice(("device files",), logging.ERROR, self.driver.revoked_access)
        yield from notices.about_health(snapshot.devices)
        yield from notices.about_node(snapshot.node)
        if not driver.up:
            return
        yield from self.notices_about_gpus()
        yield from notices.about_devices(snapshot.devices, self._served)
        if self.driver.is_local:
            yield from notices.about_rights(snapshot.devices)
        if self.gpu_table.complete:
            yield from self.owners.notices(snapshot)
            if snapshot.unresolved and not self.origins.processes.can_look_up:
                yield notices.NO_HOST_PIDS
