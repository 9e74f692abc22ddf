"""Wires the agent together, and runs it until it is told to stop."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
import time
from functools import partial
from typing import NoReturn

from gpuwarden import __version__
from gpuwarden.agent.commands import clear_health
from gpuwarden.agent.control import ControlSocket
from gpuwarden.agent.cycle import Cycle
from gpuwarden.agent.outlets import Outlets
from gpuwarden.agent.settings import Settings
from gpuwarden.agent.sources import Sources
from gpuwarden.driver.protocol import Plan
from gpuwarden.driver.supervisor import Supervisor
from gpuwarden.model import catalogue
from gpuwarden.model.field import Kind
from gpuwarden.model.sample import Events, Message
from gpuwarden.web.listener import listen, url_of
from gpuwarden.web.routes import Routes

log = logging.getLogger(__name__)

# Early scrapes wait this long in the socket's queue, so that the first page has values.
_FIRST_PAGE_PATIENCE = 1.0
_LAST_SAVE_PATIENCE = 2.0
# The most that a slow kubelet may hold back a page.
CONFIRM_PATIENCE = 0.75


class _StoppedError(Exception):
    """Ends every task of the group."""


def serve(settings: Settings) -> None:
    """Raises InputError."""
    with listen(*settings.listen) as listener:
        log.info("gpuwarden %s serves %s/metrics", __version__, url_of(listener))
        if settings.simulation:
            log.info("the GPUs are simulated, in GPUWARDEN_SIM=%s", settings.simulation)
        for warning in settings.warnings:
            log.warning("%s", warning)
        asyncio.run(_run(settings, listener))


def plan_for(settings: Settings) -> Plan:
    counters = settings.counters
    fields = [*(counter.field.name for counter in counters), *catalogue.ACCOUNTING]
    labels = [counter.field.name for counter in counters if counter.kind is Kind.LABEL]
    return Plan(
        interval=settings.interval,
        selector=settings.devices,
        fields=tuple(dict.fromkeys((*fields, *catalogue.HEALTH))),
        inherited_fields=tuple({*labels, *catalogue.HEALTH}),
        simulation=str(settings.simulation) if settings.simulation else None,
    )


class _Agent:
    def __init__(self, settings: Settings, tasks: asyncio.TaskGroup) -> None:
        self.published = asyncio.Event()
        self._news = asyncio.Event()
        self._heard = False
        self._tasks = tasks
        self._supervisor = Supervisor(plan_for(settings), self._take)
        self.cycle = Cycle(settings, self._supervisor.drop_baseline)
        self._sources = Sources(
            settings, tasks, self._scheduler_spoke, in_host_pids=self.cycle.processes.sees_all
        )
        health = self.cycle.health
        health.changed = self._news.set
        self._outlets = Outlets(settings, health, tasks, self._news.set)
        self._control = ControlSocket(settings.state_dir, partial(clear_health, health))

    async def start(self) -> None:
        await self._sources.start()
        self._tasks.create_task(self._supervisor.run())
        self._tasks.create_task(self._publish())
        self._tasks.create_task(self._control.run())
        self._tasks.create_task(self.cycle.health.keep_reading())
        self._tasks.create_task(self.cycle.health.keep_saving())
        await asyncio.sleep(0)  # lets the supervisor start its worker

    def _take(self, message: Message) -> None:
        self.cycle.take(message, self._supervisor.restarts, self._supervisor.abandoned)
        self._supervisor.expected = self.cycle.known_uuids()
        self._heard |= not isinstance(message, Events)
        self._news.set()

    def _scheduler_spoke(self) -> None:
        if self.cycle.processes.can_look_up:
            self._supervisor.list_processes()
        self._news.set()

    async def _publish(self) -> NoReturn:
        sources, review_at = self._sources, math.inf
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(review_at if review_at < math.inf else None):
                    await self._news.wait()
            self._news.clear()
            if self._heard:
                seen = self.cycle.observe()
                # Until then, a GPU that failed while no agent ran would look healthy.
                if self.cycle.health.is_informed or not seen.nvml.up:
                    self._outlets.follow(seen.inventory.devices)
                # A withdrawal that is nearly due cannot wait for the kubelet as well.
                patience = min(CONFIRM_PATIENCE, seen.review_at - time.monotonic())
                await sources.confirm(seen.read_until, patience)
                review_at = self.cycle.publish(
                    seen, sources.said(), (*sources.statuses(), *self._outlets.statuses())
                )
                self.published.set()


async def _run(settings: Settings, listener: socket.socket) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    try:
        async with asyncio.TaskGroup() as tasks:
            agent = _Agent(settings, tasks)
            await agent.start()
            # Loading aiohttp is the longest step of the start, so the worker starts meanwhile.
            from gpuwarden.web.server import serving

            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(agent.published.wait(), _FIRST_PAGE_PATIENCE)
            async with serving(listener, Routes(lambda: agent.cycle.page)):
                await stop.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(agent.cycle.health.save(), _LAST_SAVE_PATIENCE)
            raise _StoppedError
    except* _StoppedError:
        log.info("stopped")
