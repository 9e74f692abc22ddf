"""Runs the agent and its HTTP server until it is told to stop."""

import asyncio
import contextlib
import logging
import signal
import socket

from gpuwarden import __version__
from gpuwarden.agent.core import running
from gpuwarden.agent.settings import Settings
from gpuwarden.web.listener import listen, url_of
from gpuwarden.web.routes import Routes

log = logging.getLogger(__name__)

# Early scrapes wait this long in the socket's queue, so that the first page has values.
_FIRST_PAGE_PATIENCE = 1.0


def serve(settings: Settings) -> None:
    """Raises InputError."""
    with listen(*settings.listen) as listener:
        log.info("gpuwarden %s serves %s/metrics", __version__, url_of(listener))
        if settings.simulation:
            log.info("the GPUs are simulated, in GPUWARDEN_SIM=%s", settings.simulation)
        for warning in settings.warnings:
            log.warning("%s", warning)
        asyncio.run(_run(settings, listener))


async def _run(settings: Settings, listener: socket.socket) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(settings, settings.state_dir) as agent:
        # Loading aiohttp is the longest step of the start, so the worker starts meanwhile.
        from gpuwarden.web.server import serving

        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(agent.next_page(), _FIRST_PAGE_PATIENCE)
        async with serving(listener, Routes(lambda: agent.cycle.page)):
            await stop.wait()
            await agent.finish()
