"""Builds the agent from its parts and those of the integrations, and runs it."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from gpuwarden.agent.control import ControlSocket
from gpuwarden.agent.cycle import Cycle, Observation, Outputs
from gpuwarden.agent.driver_state import VALUE_LIFETIME, DriverState
from gpuwarden.agent.entities import Entities
from gpuwarden.agent.recent_values import RecentValues
from gpuwarden.agent.repairs.service import RepairService
from gpuwarden.agent.settings import Settings
from gpuwarden.agent.status import status_of
from gpuwarden.base import gc_tuning
from gpuwarden.base.tasks import Tasks
from gpuwarden.base.timeouts import up_to, wait_event
from gpuwarden.driver.dcgm_source import DcgmSource, DcgmSupervisor
from gpuwarden.driver.gpu_table import GpuTable
from gpuwarden.driver.known_gpus import KnownGpus
from gpuwarden.driver.nvml_source import NvmlSupervisor
from gpuwarden.driver.process import Launcher
from gpuwarden.driver.protocol import DcgmConfig, NvmlConfig, ReadConfig
from gpuwarden.driver.supervisor import Supervisor
from gpuwarden.health.checks import builtin_checks, builtin_node_checks
from gpuwarden.health.checks.repeat_offender import RepeatOffenderCheck
from gpuwarden.health.history_service import HistoryService
from gpuwarden.health.interconnect import Interconnect
from gpuwarden.health.service import Checks, HealthService, HealthSettings
from gpuwarden.host import procfs
from gpuwarden.host.device_files import DeviceFiles
from gpuwarden.host.processes import HostProcesses
from gpuwarden.integrations import Context, Parts
from gpuwarden.model import catalogue
from gpuwarden.model.checks import Expectation
from gpuwarden.model.counters import periods_of
from gpuwarden.model.page import Page
from gpuwarden.model.sample import Events, Message
from gpuwarden.model.snapshot import DeviceKey, Snapshot
from gpuwarden.model.status import NodeStatus
from gpuwarden.owners.origins import OriginTable
from gpuwarden.owners.service import Allocations, OwnerService
from gpuwarden.repair.context import Clock
from gpuwarden.repair.target_state import read_processes

if TYPE_CHECKING:
    from gpuwarden.usage.service import UsageService

log = logging.getLogger(__name__)

# The longest that a slow source of owners may hold back the metrics.
CONFIRM_TIMEOUT = 0.75
_FIRST_CONFIRM_TIMEOUT = 0.25
_LAST_SAVE_TIMEOUT = 2.0
_START_TRIES, _START_PAUSE = 10, 1.0


class _StoppedError(Exception):
    """Ends every task of the group."""


class Agent:
    """What every agent has, whether it keeps running or serves one command.

    `serve.py` and `oneshot.py` each add what their mode needs, and then call `running`. A test may
    pass clocks of its own, for the cycle and for repairs.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        repair_clock: Clock | None = None,
    ) -> None:
        self.settings = settings
        self.tasks = tasks = Tasks()
        self.outputs = outputs = Outputs(tasks)
        self.processes = HostProcesses(settings.host_root, simulated=bool(settings.simulation))
        self._changed = asyncio.Event()
        self._has_message = False
        self.context = Context(
            self.tasks,
            self._changed.set,
            clock,
            self.processes.sees_all,
            partial(read_processes, settings.host_root, settings.simulation),
            lambda: self.page,
            self.status,
            contextlib.ExitStack(),
        )
        for_owners = self.context._replace(changed=self._owners_changed)
        self.parts = Parts.join(each.build(for_owners) for each in settings.integrations)
        files = DeviceFiles((settings.simulation or Path("/")) / "dev")
        of_health, path = _health_settings(settings, files), settings.state_file("history")
        self.history = HistoryService(path, of_health.boot_id, read_only=settings.read_only)
        self._checks = checks = _checks(settings, self.parts, self.history)
        self.health = health = HealthService(of_health, checks, clock)
        self.history.knows_issues = lambda: health.tracker.is_restored
        self._recent_values = RecentValues(clock)
        outputs.all += (self.history, self._recent_values)
        health.xids.listeners.append(lambda xid: outputs.tell(lambda each: each.report_xid(xid)))
        health.changed = tasks.changed = self._changed.set
        self.known_gpus = _known_gpus(settings)
        self._launcher = Launcher(settings.simulation)
        origins = OriginTable(self.processes)
        self.supervisor = supervisor = self._choose_supervisor(origins)
        health.node.missing.search = supervisor.search_for_gpus
        needed_files, expires = None if settings.dcgm_only else files, clock() + VALUE_LIFETIME
        driver = DriverState(supervisor, needed_files, settings.repair.reset_timeout, expires)
        self._boot_id, self._drop_baseline = of_health.boot_id, supervisor.drop_baseline
        allocations = Allocations(self._report_new_owner)
        self.owners = owners = OwnerService(self.parts.owner_sources, tasks, allocations)
        table = GpuTable(settings.devices, self.known_gpus, files, of_health.host_root)
        entities = Entities(settings, self._launcher, tasks, self._changed.set, clock)
        outputs.all.append(entities)
        self.cycle = Cycle(
            settings, driver, table, origins, health, owners, outputs, tasks, clock, entities
        )
        self.repairs = RepairService(
            self.cycle, self.parts, self.history, self._launcher, repair_clock or Clock()
        )

    @property
    def snapshot(self) -> Snapshot:
        return self.cycle.snapshot

    @property
    def page(self) -> Page:
        return self.cycle.page

    def status(self, *, with_history: bool = False) -> NodeStatus:
        return status_of(self.cycle, self._recent_values if with_history else None)

    def read_config(self, settings: Settings) -> ReadConfig:
        """Work out which fields the worker must read for the counters and the checks."""
        hardware, counters = settings.hardware, settings.counters
        checked = [name for check in self._checks.all for name in check.fields]
        always = (*catalogue.STATUS_FIELDS, *checked)
        asked = (*hardware.fields(counters), *catalogue.ACCOUNTING)
        served = (*asked, *catalogue.STATUS_FIELDS)
        # The power limit is a setting, which `status` need not show within one cycle.
        unserved = ({*checked} - {*served}) | ({catalogue.POWER_LIMIT} - {*asked})
        return ReadConfig(
            interval=settings.interval,
            selector=settings.devices,
            fields=tuple(dict.fromkeys((*served, *checked))),
            inherited_fields=tuple({*hardware.inherited_fields(counters), *always}),
            unserved_fields=frozenset(unserved),
            periods=periods_of(counters, hardware.fields, checked),
            meminfo=str((settings.simulation or Path("/")) / "proc/meminfo"),
        )

    def add_dcgm(self) -> None:
        """Let DCGM profile the GPUs that NVML cannot, if the settings and the node allow that."""
        settings, engine = self.settings, self.settings.dcgm_engine
        if settings.dcgm_only or settings.dcgm == "off":
            return
        if settings.dcgm == "on" or engine or self._launcher.finds_dcgm():
            config, changed = self.read_config(settings), self._changed.set
            self.cycle.dcgm = DcgmSource(self._launcher, config, engine, self.tasks, changed)
            # Without them, DCGM's false activity on an idle slice could not be told from work.
            self.supervisor.list_processes()

    def add_usage(self) -> "UsageService":
        """Count usage, as only an agent that keeps running does."""
        from gpuwarden.usage.service import Host, UsageService
        from gpuwarden.usage.store import UsageStore, store_path

        settings, clock = self.settings, self.context.clock
        path = store_path(settings.state_dir, is_simulated=bool(settings.simulation))
        host = Host(
            schedulers=self.owners.sources,
            read_soon=None if settings.dcgm_only else self.supervisor.read_soon,
            changed=self._changed.set,
            clock=clock,
            wall=self.health.wall,
            interval=settings.interval,
            boot_id=self._boot_id,
            node_name=settings.node_name,
        )
        usage = UsageService(UsageStore(path, settings.usage, clock), settings.usage, host)
        self.context.resources.callback(usage.store.close)
        self.outputs.all.append(usage)
        return usage

    def serve_counters(self, reloaded: Settings) -> None:
        self.settings = replace(self.settings, counters=reloaded.counters)
        config = self.read_config(self.settings)
        self.supervisor.change_fields(config)
        if self.cycle.dcgm:
            self.cycle.dcgm.supervisor.change_fields(config)
        self.cycle.entities.choose(reloaded.counters)
        self.cycle.serve_once_read(replace(self.settings, warnings=reloaded.warnings))

    @contextlib.asynccontextmanager
    async def running(
        self, control: ControlSocket, timeout: float, *loads: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Run the agent's tasks during the block. Then bring a repair to a safe end, and save.

        `loads` read more of the state folder first. A stalled disk delays the start by twice
        `timeout` at most, since each part does without its file until that is read.
        """
        try:
            async with self.tasks:
                await self._start(control, timeout, loads)
                yield
                await self._finish()
                raise _StoppedError
        except* _StoppedError:
            log.info("stopped")
        finally:
            self.context.resources.close()

    def take(self, message: Message) -> None:
        self.cycle.take(message)
        self.supervisor.expected = self.cycle.known_uuids()
        self._has_message |= not isinstance(message, Events)
        self._changed.set()

    def publish(self, seen: Observation) -> float:
        """Publish an observation. Return when to publish again at the latest."""
        with gc_tuning.paused():
            return self.cycle.publish(seen, self.repairs.statuses())

    def observe(self) -> Observation:
        """Observe the devices, and show them to the outputs that do not need their owners."""
        seen = self.cycle.observe()
        # With only a part of the GPUs, a scheduler would turn away the work of the others.
        if self.health.knows_all_gpus or not seen.driver.up:
            devices = seen.inventory.devices
            if not self.repairs.knows_fences:
                devices = [replace(each, fenced=True) for each in devices]
            self.outputs.tell(lambda each: each.node_changed(seen.node))
            self.outputs.tell(lambda each: each.devices_changed(devices))
        return seen

    def _choose_supervisor(self, origins: OriginTable) -> Supervisor:
        launcher, config = self._launcher, self.read_config(self.settings)
        if self.settings.dcgm_only:
            dcgm = DcgmConfig(config, self.settings.dcgm_engine)
            return DcgmSupervisor(launcher, dcgm, self.take, origins.look_up)
        return NvmlSupervisor(launcher, NvmlConfig(config), self.take, origins.look_up)

    async def _start(
        self, control: ControlSocket, timeout: float, loads: Sequence[Callable[[], Awaitable[None]]]
    ) -> None:
        tasks, supervisor, has_loaded = self.tasks, self.supervisor, asyncio.Event()

        async def load() -> None:
            await asyncio.gather(*(e() for e in (self.health.load, self.known_gpus.load, *loads)))
            has_loaded.set()
            self._changed.set()

        tasks.supervise("state_folder", load)
        await wait_event(timeout, has_loaded)
        for source in self.owners.sources:
            source.start()
        # An allocation counts for a reading only if it was known before that reading.
        await self.owners.confirm(time.monotonic(), _FIRST_CONFIRM_TIMEOUT)
        tasks.supervise(supervisor.name, supervisor.run, supervisor.report_failure)
        tasks.supervise("cycle", self._keep_publishing, lambda _: self.cycle.show_failures())
        tasks.supervise("control_socket", control.run)
        tasks.supervise("kernel_log", self.health.keep_reading)
        tasks.supervise("health_checks", self.health.keep_reading_host)
        tasks.supervise("health_file", self.health.keep_saving)
        tasks.supervise(self.history.name, self.history.keep_saving)
        tasks.supervise("gpu_list", self.known_gpus.keep_saving)
        await wait_event(timeout, control.has_tried)
        for output in self.outputs.all:
            output.start()

    async def _finish(self) -> None:
        await self.repairs.close()
        self.health.read_kernel_log(at_once=True)
        async with up_to(_LAST_SAVE_TIMEOUT):
            await asyncio.gather(self.health.save(), self.known_gpus.save(), self.outputs.flush())

    async def _keep_publishing(self) -> NoReturn:
        review_at, periodic_gc = math.inf, gc_tuning.PeriodicGc(time.monotonic())
        while True:
            await wait_event(review_at - time.monotonic(), self._changed)
            self._changed.clear()
            if self._has_message:
                seen = self.observe()
                # A withdrawal of values that is nearly due cannot wait for the owners as well.
                timeout = min(CONFIRM_TIMEOUT, seen.review_at - time.monotonic())
                await self.owners.confirm(seen.read_until, timeout)
                review_at = self.publish(seen)
                periodic_gc.collect_if_due(time.monotonic())

    def _report_new_owner(self, device: DeviceKey) -> None:
        self.outputs.tell(lambda each: each.report_new_owner(device))
        if not any(each.reads_for_new_owner for each in self.outputs.all):
            self._drop_baseline(*device)

    def _owners_changed(self) -> None:
        # Processes matter only once a scheduler has been found.
        if self.processes.can_look_up:
            self.supervisor.list_processes()
        self._changed.set()


def create_agent(settings: Settings, repair_clock: Clock | None = None) -> Agent:
    """Build an agent, and wait out a brief shortage of descriptors that hides the boot id."""
    for _ in range(_START_TRIES - 1):
        try:
            return Agent(settings, repair_clock=repair_clock)
        except OSError as error:
            log.warning("cannot start yet: %s", error)
            time.sleep(_START_PAUSE)
    return Agent(settings, repair_clock=repair_clock)


def _checks(settings: Settings, parts: Parts, history: HistoryService) -> Checks:
    count = settings.expect_gpus
    given = Expectation(count, "--expect-gpus") if count else None
    interconnect = Interconnect()
    return Checks(
        (*builtin_checks(interconnect), RepeatOffenderCheck(history.history), *parts.checks),
        (*builtin_node_checks(interconnect), *parts.node_checks),
        (lambda: given, *parts.expectations),
    )


def _boot_id(settings: Settings) -> str | None:
    return procfs.boot_id(settings.driver_root) or procfs.boot_id(settings.host_root)


def _health_settings(settings: Settings, files: DeviceFiles) -> HealthSettings:
    def is_hidden(minor: int | None) -> bool:
        return settings.has_some_gpus or (minor is not None and files.is_withheld(minor))

    # The boot id is the same in every container.
    boot_id = _boot_id(settings) or procfs.boot_id(Path("/")) or ""
    return HealthSettings(
        file=settings.state_file("health"),
        boot_id=f"{boot_id} {settings.simulation}" if settings.simulation else boot_id,
        overrides=settings.overrides,
        selector=settings.devices,
        # Under --dcgm-only, the engine's GPUs may be another node's.
        host_root=None if settings.dcgm_only else settings.driver_root,
        reads_kernel_log=settings.kernel_log,
        is_hidden=is_hidden,
        wants_all_gpus=settings.wants_all_gpus,
        read_only=settings.read_only,
    )


def _known_gpus(settings: Settings) -> KnownGpus:
    # A simulated node must not overwrite what a real agent remembers.
    folder = settings.state_dir / "simulated" if settings.simulation else settings.state_dir
    return KnownGpus(folder, _boot_id(settings), settings.driver_root, read_only=settings.read_only)
