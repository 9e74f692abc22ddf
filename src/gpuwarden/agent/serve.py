"""Runs the agent until a signal stops it."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator
from functools import partial

from gpuwarden.agent import logs
from gpuwarden.agent.commands import Commands, Examine
from gpuwarden.agent.control import ControlSocket
from gpuwarden.agent.core import Agent, create_agent
from gpuwarden.agent.reloads import CountersReload
from gpuwarden.agent.settings import Settings, SettingsSource
from gpuwarden.base import gc_tuning

log = logging.getLogger(__name__)

# The longest that a stalled disk may delay each part of the start.
_START_TIMEOUT = 2.0
_FIRST_CYCLE_TIMEOUT = 1.0
_FIRST_ANSWER_TIMEOUT = 3.0


def serve(settings: Settings, source: SettingsSource, examine: Examine) -> None:
    """Run the agent. Raises InputError, but only before it has started."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    with logs.written_in_a_thread(), asyncio.Runner() as runner:
        stop, loop, counters = asyncio.Event(), runner.get_loop(), CountersReload(source)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            loop.add_signal_handler(number, stop.set)
        # Building reads files and loads libraries, so it comes before the event loop runs.
        agent = create_agent(settings)
        running = serving(agent, examine)

        def reload() -> None:
            agent.outputs.reload()
            counters.watch.ask()

        async def run() -> None:
            async with running:
                agent.tasks.supervise("reload", partial(counters.run, agent.serve_counters))
                await agent.until(lambda: agent.snapshot.driver is not None, _FIRST_CYCLE_TIMEOUT)
                gc_tuning.tune_gc()
                await stop.wait()

        loop.add_signal_handler(signal.SIGHUP, reload)
        runner.run(run())


def serving(agent: Agent, examine: Examine) -> contextlib.AbstractAsyncContextManager[None]:
    """Add all that acts of its own accord: outputs, DCGM and automatic repairs. Enter to run."""
    settings = agent.settings

    async def until_ready() -> None:
        await agent.until(lambda: agent.snapshot.driver is not None, _FIRST_ANSWER_TIMEOUT)

    for integration in settings.integrations:
        agent.outputs.add(integration.outputs(agent.context))
    if settings.simulation:
        log.info("the GPUs are simulated, in GPUWARDEN_SIM=%s", settings.simulation)
    if settings.simulation and not settings.demo:
        log.info("this host's schedulers are used only if an option names them")
    for warning in settings.warnings:
        log.warning("%s", warning)
    agent.add_dcgm()
    commands = Commands(agent, examine, until_ready, agent.status)
    # Unless an output restricts access, any user of the node can read the same there.
    is_public = not agent.outputs.restricts_access
    control = ControlSocket(settings.state_dir, commands.answer, is_status_public=is_public)

    @contextlib.asynccontextmanager
    async def running() -> AsyncIterator[None]:
        async with agent.running(control, _START_TIMEOUT, agent.repairs.load):
            agent.tasks.supervise("repair", agent.repairs.run)
            yield

    return running()
