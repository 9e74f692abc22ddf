"""Runs the agent until a signal stops it, and reloads its counters meanwhile."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from gpuwarden.agent import logs
from gpuwarden.agent.commands import Commands, Examine
from gpuwarden.agent.control import ControlSocket
from gpuwarden.agent.core import Agent, create_agent
from gpuwarden.agent.settings import Settings, SettingsSource
from gpuwarden.base import gc_tuning, malloc_tuning, systemd
from gpuwarden.base.errors import InputError
from gpuwarden.base.file_watch import FileWatch
from gpuwarden.base.threads import SerialIO

log = logging.getLogger(__name__)

# The longest that a stalled disk may delay each part of the start.
_START_TIMEOUT = 2.0
_FIRST_CYCLE_TIMEOUT = 1.0
_FIRST_ANSWER_TIMEOUT = 3.0
_RELOAD_TIMEOUT = 30.0


def serve(settings: Settings, source: SettingsSource, examine: Examine) -> None:
    """Run the agent. Raises InputError, but only before it has started."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    malloc_tuning.use_one_arena()
    with logs.written_in_a_thread(), asyncio.Runner() as runner:
        stop, loop, watch = asyncio.Event(), runner.get_loop(), FileWatch(lambda: source.paths)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            loop.add_signal_handler(number, stop.set)
        # Building reads files and loads libraries, so it comes before the event loop runs.
        agent = create_agent(settings)
        running = serving(agent, examine)

        def reload() -> None:
            agent.outputs.tell(lambda each: each.reload())
            watch.ask()

        async def run() -> None:
            async with running:
                agent.tasks.supervise("reload", partial(_keep_reloading, source, watch, agent))
                await agent.cycle.until(lambda: agent.snapshot.driver, _FIRST_CYCLE_TIMEOUT)
                gc_tuning.tune_gc()
                systemd.notify_ready()
                await stop.wait()

        loop.add_signal_handler(signal.SIGHUP, reload)
        runner.run(run())


def serving(agent: Agent, examine: Examine) -> contextlib.AbstractAsyncContextManager[None]:
    """Add all that acts of its own accord: outputs, DCGM and automatic repairs. Enter to run."""
    settings = agent.settings
    for integration in settings.integrations:
        agent.outputs.all += integration.outputs(agent.context)
    if settings.simulation:
        log.info("the GPUs are simulated, in GPUWARDEN_SIM=%s", settings.simulation)
    if settings.simulation and not settings.demo:
        log.info("this host's schedulers are used only if an option names them")
    for warning in settings.warnings:
        log.warning("%s", warning)
    agent.add_dcgm()
    usage = agent.add_usage() if settings.usage.usage else None
    loads = (agent.repairs.load, *([usage.settle] if usage else []))
    until_ready = partial(agent.cycle.until, partial(_has_all_gpus, agent), _FIRST_ANSWER_TIMEOUT)
    commands = Commands(agent, examine, until_ready, agent.status)
    # Unless an output restricts access, any user of the node can read the same there.
    is_public = not any(each.restricts_access for each in agent.outputs.all)
    answer_usage = None
    if usage:
        from gpuwarden.agent.usage_socket import UsageAnswers

        answer_usage = UsageAnswers(usage.store, usage.running).handle
    control = ControlSocket(
        settings.socket_dir or settings.state_dir,
        commands.answer,
        is_status_public=is_public,
        answer_usage=answer_usage,
    )

    @contextlib.asynccontextmanager
    async def running() -> AsyncIterator[None]:
        async with agent.running(control, _START_TIMEOUT, *loads):
            if usage:
                agent.tasks.supervise(usage.name, usage.keep_counting)
            agent.cycle.entities.keep_reading()
            agent.tasks.supervise("repair", agent.repairs.run)
            keep_fences = partial(agent.repairs.keep_fences, lambda: control.is_taken)
            agent.tasks.supervise("fence", keep_fences)
            yield

    return running()


def _has_all_gpus(agent: Agent) -> bool:
    """Whether every GPU has been reported, or the driver is down. A first sample may lack some."""
    driver = agent.snapshot.driver
    return driver is not None and (agent.health.knows_all_gpus or not driver.up)


async def _keep_reloading(source: SettingsSource, watch: FileWatch, agent: Agent) -> NoReturn:
    """Reload the counters when a file changes, or on `watch.ask()`. A bad file changes nothing."""
    io, last = SerialIO(_RELOAD_TIMEOUT), source.first
    while True:
        was_asked = await watch.changed()
        try:
            new = await io.run(source.read)
        except (InputError, OSError) as error:
            log.error("the counters stay as they were: %s", error)
            watch.retry_after(error)
            continue
        if new.warnings != last.warnings:
            for warning in new.warnings:
                log.warning("%s", warning)
        if _fixed_part(new) not in (_fixed_part(source.first), _fixed_part(last)):
            log.warning("options other than the counters have changed; restart to use them")
        if new.counters != agent.settings.counters:
            agent.serve_counters(new)
            log.info("reloaded: the new counters are served from the next cycle on")
        elif was_asked:
            log.info("reloaded: the counters are the same")
        last = new


def _fixed_part(settings: Settings) -> Settings:
    return replace(settings, counters=(), strict=False, warnings=())
