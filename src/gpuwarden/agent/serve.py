"""Runs the agent and its HTTP server until it is told to stop."""

import asyncio
import contextlib
import importlib
import logging
import os
import signal
import socket
from collections.abc import Sequence
from functools import partial

from gpuwarden import __version__
from gpuwarden.agent import logs
from gpuwarden.agent.core import running
from gpuwarden.agent.reloads import CountersReload, WebReload
from gpuwarden.agent.settings import Settings, SettingsSource
from gpuwarden.base import gc_tuning
from gpuwarden.integrations.web.listener import inherited_listeners, listen, url_of
from gpuwarden.integrations.web.routes import Routes
from gpuwarden.integrations.web.server import serving

log = logging.getLogger(__name__)

# Early scrapes wait this long in the socket's queue, so that the first page has values.
_FIRST_PAGE_TIMEOUT = 1.0
# Loaded at the start, or after an upgrade in place they would be another release's.
_USED_LATER = ("agent.queries", "doctor", "doctor.bundle", "integrations.web.node_page")


def serve(settings: Settings, source: SettingsSource) -> None:
    """Raises InputError."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    web = WebReload(settings.web_config_file)
    listeners = (
        inherited_listeners(os.environ)
        if settings.web_systemd_socket
        else [listen(*settings.listen)]
    )
    for name in _USED_LATER:
        importlib.import_module(f"gpuwarden.{name}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(logs.written_in_a_thread())
        for listener in map(stack.enter_context, listeners):
            url = url_of(listener, has_tls=web.gate.context is not None)
            log.info("gpuwarden %s serves %s/metrics", __version__, url)
        if settings.simulation:
            log.info("the GPUs are simulated, in GPUWARDEN_SIM=%s", settings.simulation)
        if settings.simulation and not settings.demo:
            log.info("this host's kubelet and Slurm are used only if an option names them")
        for warning in settings.warnings:
            log.warning("%s", warning)
        asyncio.run(_run(settings, listeners, web, CountersReload(source)))


async def _run(
    settings: Settings, listeners: Sequence[socket.socket], web: WebReload, counters: CountersReload
) -> None:
    def reload() -> None:
        web.watch.ask()
        counters.watch.ask()

    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, reload)
    async with running(settings, settings.state_dir) as agent:
        agent.tasks.supervise("reload", web.run)
        agent.tasks.supervise("reload", partial(counters.run, agent.serve_counters))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(agent.next_page(), _FIRST_PAGE_TIMEOUT)
        async with serving(listeners, Routes(lambda: agent.cycle.page, agent.status), web.gate):
            gc_tuning.tune_gc()
            await stop.wait()
            await agent.finish()
