"""Wires the agent's parts together: all but the HTTP server."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from gpuwarden.agent.control import ControlConnection, ControlSocket
from gpuwarden.agent.cycle import Cycle
from gpuwarden.agent.outputs import Outputs
from gpuwarden.agent.repairs.monitor import RepairMonitor
from gpuwarden.agent.repairs.schedulers import RepairSchedulers
from gpuwarden.agent.repairs.service import RepairService
from gpuwarden.agent.settings import Settings
from gpuwarden.agent.sources import Sources
from gpuwarden.agent.status import status_of
from gpuwarden.base.errors import ActionError
from gpuwarden.base.gc_tuning import PeriodicGc
from gpuwarden.base.tasks import Tasks
from gpuwarden.base.timeouts import wait_event
from gpuwarden.driver.change_worker import ChangeWorker
from gpuwarden.driver.dcgm_source import DcgmSource, DcgmSupervisor
from gpuwarden.driver.nvml_source import NvmlSupervisor
from gpuwarden.driver.process import Launcher
from gpuwarden.driver.protocol import ReadConfig
from gpuwarden.driver.supervisor import START_LIMIT, Supervisor
from gpuwarden.health.checks import builtin_checks, fields_of
from gpuwarden.model import catalogue
from gpuwarden.model.control import Query, Reply, Request
from gpuwarden.model.health import Check
from gpuwarden.model.sample import Events, Message, Sample
from gpuwarden.model.snapshot import Snapshot
from gpuwarden.model.status import NodeStatus
from gpuwarden.owners.origins import Origins
from gpuwarden.repair.clock import REAL_CLOCK, Clock
from gpuwarden.repair.context import RepairContext
from gpuwarden.repair.journal import Journal

log = logging.getLogger(__name__)

# The most that a slow kubelet may hold back a page.
CONFIRM_TIMEOUT = 0.75
_REFRESH_TIMEOUT = 5.0
_LAST_SAVE_TIMEOUT = 2.0
_START_TIMEOUT, _ONESHOT_START_TIMEOUT = 2.0, 15.0
_START_TRIES, _START_PAUSE = 10, 1.0
_PAGE_TIMEOUT = 30.0


def plan_for(settings: Settings, checks: Sequence[Check]) -> ReadConfig:
    hardware, counters = settings.hardware, settings.counters
    fields = (*hardware.fields(counters), *catalogue.ACCOUNTING, *catalogue.STATUS_FIELDS)
    inherited = hardware.inherited_fields(counters)
    return ReadConfig(
        interval=settings.interval,
        selector=settings.devices,
        fields=tuple(dict.fromkeys((*fields, *fields_of(checks)))),
        inherited_fields=tuple({*inherited, *fields_of(checks), *catalogue.STATUS_FIELDS}),
    )


class Agent:
    """With `is_oneshot`, it is there for one command, and does nothing of its own accord."""

    def __init__(self, settings: Settings, tasks: Tasks, clock: Clock, *, is_oneshot: bool) -> None:
        self.settings = settings
        self.tasks = tasks
        self.is_oneshot = is_oneshot
        self.checks = builtin_checks()
        self.launcher = launcher = Launcher(settings.simulation)
        reading, engine = plan_for(settings, self.checks), settings.dcgm_engine
        self.supervisor: Supervisor = (
            DcgmSupervisor(launcher, reading, engine, self._take, self._look_up_processes)
            if settings.dcgm_only
            else NvmlSupervisor(launcher, reading, self._take, self._look_up_processes)
        )
        self.cycle = Cycle(settings, self.checks, self.supervisor.drop_baseline)
        self.sources = Sources(
            settings, tasks, self._scheduler_spoke, in_host_pids=self.cycle.processes.sees_all
        )
        self._origins: Origins = None
        self.has_heard = False
        # Of a visiting one: whether a command has waited for its first values.
        self.has_settled = False
        self._news = asyncio.Event()
        self._published = asyncio.Event()
        self._has_loaded = asyncio.Event()
        self.cycle.health.changed = tasks.changed = self._news.set
        self.cycle.with_failures = tasks.with_failures
        self.dcgm: DcgmSource | None = None
        may_add_dcgm = not (is_oneshot or settings.dcgm_only or settings.dcgm == "off")
        if may_add_dcgm and (settings.dcgm == "on" or engine is not None or launcher.finds_dcgm()):
            self.dcgm = DcgmSource(launcher, reading, engine, tasks, self._news.set)
            self.cycle.profile = self.dcgm.profile
            self.supervisor.list_processes()  # they tell ghosts from work
        self.outputs = Outputs(
            settings, self.cycle.health, tasks, self._news.set, is_oneshot=is_oneshot
        )
        self.repair_service = self._build_repairs(clock)

    def _build_repairs(self, clock: Clock) -> RepairService:
        settings, cycle = self.settings, self.cycle
        health, progress = cycle.health, cycle.repairs

        async def wait_for_gpus() -> str:
            await self.until_gpus_are_known()
            return cycle.page.not_ready

        def snapshot() -> Snapshot:
            return cycle.snapshot

        parts = RepairSchedulers(settings, self.sources, snapshot, self.refresh)
        monitor = RepairMonitor(
            health, progress, settings.devices, self.supervisor, self.dcgm, snapshot, self.next_page
        )
        context = RepairContext(
            settings.repair,
            settings.host_root,
            settings.simulation,
            clock,
            Journal(settings.state_file("repair"), health.boot_id),
            ChangeWorker(self.launcher),
            monitor,
            owners=parts,
            fences=parts.fences,
            evictors=parts.evictors,
            mig_guards=parts.mig_guards,
            caveats=parts.caveats,
        )
        announce, has_nvml = self.outputs.announce, not settings.dcgm_only
        return RepairService(
            context, (), health, progress, announce, wait_for_gpus, has_nvml=has_nvml
        )

    async def start(self, socket_folder: Path) -> None:
        self.tasks.supervise("state_folder", self._load)
        # Its parts do without their files until those are read, so a stalled disk holds up nothing.
        timeout = _ONESHOT_START_TIMEOUT if self.is_oneshot else _START_TIMEOUT
        await wait_event(timeout, self._has_loaded)
        # Unless something may guard the node page, any user of the node can read the same there.
        is_guarded = self.settings.web_config_file or self.settings.web_systemd_socket
        is_public = not self.is_oneshot and not is_guarded
        await self.sources.start()
        tasks, cycle = self.tasks, self.cycle
        control = ControlSocket(socket_folder, self._answer, is_status_public=is_public)
        tasks.supervise(cycle.driver_name, self.supervisor.run, self.supervisor.report_failure)
        tasks.supervise("cycle", self._publish, self._cycle_failed)
        tasks.supervise("control_socket", control.run)
        tasks.supervise("kernel_log", cycle.health.keep_reading)
        tasks.supervise("health_file", cycle.health.keep_saving)
        tasks.supervise("gpu_list", cycle.known_gpus.keep_saving)
        if not self.is_oneshot:
            tasks.supervise("repair", self.repair_service.run)
        await wait_event(timeout, control.has_tried)

    async def finish(self) -> None:
        """Bring a repair to a safe end, and save. It may be called again."""
        await self.repair_service.close()
        self.cycle.health.read_kernel_log(at_once=True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVE_TIMEOUT):
                await asyncio.gather(
                    self.cycle.health.save(), self.cycle.known_gpus.save(), self.outputs.flush()
                )

    def serve_counters(self, reloaded: Settings) -> None:
        settings = replace(self.settings, counters=reloaded.counters, warnings=reloaded.warnings)
        reading = plan_for(settings, self.checks)
        self.supervisor.change_fields(reading)
        if self.dcgm:
            self.dcgm.change_fields(reading)
        self.cycle.serve_once_read(settings)

    async def next_page(self) -> None:
        await self._published.wait()

    async def until(self, condition: Callable[[], bool], timeout: float) -> None:
        """Looks with each new page, and returns in any case."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self.next_page()

    async def until_gpus_are_known(self) -> None:
        health, supervisor = self.cycle.health, self.supervisor
        await self.until(lambda: health.knows_all_gpus or supervisor.has_given_up, START_LIMIT)

    def status(self) -> NodeStatus:
        return status_of(self.cycle, from_agent=not self.is_oneshot)

    async def refresh(self) -> None:
        """Returns once the snapshot has the claims of this moment, or knows that it cannot.

        Raises ActionError if the cycle has stopped.
        """
        # First a page, so that a fence is in force before the claims are asked for.
        await self._fresh_page()
        if self.sources.slurm:
            await self.sources.slurm.confirm_absence(_REFRESH_TIMEOUT)
        await self.sources.confirm(
            time.monotonic(), _REFRESH_TIMEOUT, file_timeout=_REFRESH_TIMEOUT
        )
        await self._fresh_page()

    async def _load(self) -> None:
        await asyncio.gather(
            self.cycle.load(), *[] if self.is_oneshot else [self.repair_service.load()]
        )
        self._has_loaded.set()
        self._news.set()

    async def _fresh_page(self) -> None:
        try:
            async with asyncio.timeout(_PAGE_TIMEOUT):
                for _ in range(2):  # the first may have been under way
                    self._news.set()
                    await self.next_page()
        except TimeoutError as error:
            raise ActionError("the agent cannot tell who holds the GPUs; see its log") from error

    async def _answer(self, request: Request, conversation: ControlConnection) -> Reply:
        if isinstance(request, Query):
            from gpuwarden.agent import queries

            return await queries.answer(self, request)
        return await self.repair_service.answer(request, conversation)

    async def _look_up_processes(self, sample: Sample) -> None:
        self._origins = await self.cycle.origins.look_up(sample)

    def _take(self, message: Message) -> None:
        self.cycle.take(message, self._origins, self.supervisor.restarts, self.supervisor.abandoned)
        self.supervisor.expected = self.cycle.known_uuids()
        self.has_heard |= not isinstance(message, Events)
        self._news.set()

    def _scheduler_spoke(self) -> None:
        if self.cycle.processes.can_look_up:
            self.supervisor.list_processes()
        self._news.set()

    def _cycle_failed(self, _: str) -> None:
        self.cycle.show_failures()

    async def _publish(self) -> NoReturn:
        sources, review_at, periodic_gc = self.sources, math.inf, PeriodicGc(time.monotonic())
        while True:
            await wait_event(review_at - time.monotonic(), self._news)
            self._news.clear()
            if self.has_heard:
                seen = self.cycle.observe()
                # A part of the GPUs would make the kubelet turn away the pods of the others.
                if self.cycle.health.knows_all_gpus or not seen.driver.up:
                    self.outputs.follow(
                        seen.inventory.devices, knows_fences=self.repair_service.knows_fences
                    )
                # A withdrawal that is nearly due cannot wait for the kubelet as well.
                timeout = min(CONFIRM_TIMEOUT, seen.review_at - time.monotonic())
                await sources.confirm(seen.read_until, timeout)
                statuses = (
                    *sources.statuses(),
                    *self.outputs.statuses(),
                    *self.repair_service.statuses(),
                )
                statuses += self.dcgm.statuses() if self.dcgm else ()
                review_at = self.cycle.publish(seen, sources.said(), statuses)
                self._published.set()
                self._published.clear()
                periodic_gc.collect_if_due(time.monotonic())


async def _create_agent(
    settings: Settings, tasks: Tasks, clock: Clock, *, is_oneshot: bool
) -> Agent:
    """Wait out a brief shortage of descriptors, in which the boot id cannot be read."""
    for _ in range(_START_TRIES - 1):
        try:
            return Agent(settings, tasks, clock, is_oneshot=is_oneshot)
        except OSError as error:
            log.warning("cannot start yet: %s", error)
            await asyncio.sleep(_START_PAUSE)
    return Agent(settings, tasks, clock, is_oneshot=is_oneshot)


class _StoppedError(Exception):
    """Ends every task of the group."""


@contextlib.asynccontextmanager
async def running(
    settings: Settings, socket_folder: Path, *, is_oneshot: bool = False, clock: Clock = REAL_CLOCK
) -> AsyncIterator[Agent]:
    try:
        async with Tasks() as tasks:
            agent = await _create_agent(settings, tasks, clock, is_oneshot=is_oneshot)
            await agent.start(socket_folder)
            yield agent
            await agent.finish()
            raise _StoppedError
    except* _StoppedError:
        log.info("stopped")
