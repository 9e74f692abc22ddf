"""Wires the agent together, and runs it until it is told to stop."""

import asyncio
import contextlib
import logging
import signal
import socket

from gpuwarden import __version__
from gpuwarden.agent.cycle import Cycle
from gpuwarden.agent.settings import Settings
from gpuwarden.driver.protocol import Plan
from gpuwarden.driver.supervisor import Supervisor
from gpuwarden.model import catalogue
from gpuwarden.model.field import Kind
from gpuwarden.model.sample import Outage, Sample
from gpuwarden.web.listener import listen, url_of
from gpuwarden.web.routes import Routes

log = logging.getLogger(__name__)

# Early scrapes wait this long in the socket's queue, so that the first page has values.
_FIRST_SAMPLE_PATIENCE = 1.0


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
    return Plan(
        interval=settings.interval,
        selector=settings.devices,
        fields=tuple(dict.fromkeys(fields)),
        label_fields=tuple({each.field.name for each in counters if each.kind is Kind.LABEL}),
        simulation=str(settings.simulation) if settings.simulation else None,
    )


async def _run(settings: Settings, listener: socket.socket) -> None:
    stop, heard = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        loop.add_signal_handler(number, stop.set)
    cycle = Cycle(settings)

    def deliver(message: Sample | Outage) -> None:
        cycle.take(message, supervisor.restarts, supervisor.abandoned)
        heard.set()

    supervisor = Supervisor(plan_for(settings), deliver)
    async with asyncio.TaskGroup() as tasks:
        supervising = tasks.create_task(supervisor.run())
        await asyncio.sleep(0)
        # Loading aiohttp is the longest step of the start, so the worker starts meanwhile.
        from gpuwarden.web.server import serving

        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(heard.wait(), _FIRST_SAMPLE_PATIENCE)
        async with serving(listener, Routes(lambda: cycle.page)):
            await stop.wait()
            log.info("stopping")
        supervising.cancel()
