"""An agent for the length of one command, on a node where none runs."""

import asyncio
import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.agent.commands import Commands, Examine
from gpuwarden.agent.control import ControlConnection, ControlSocket
from gpuwarden.agent.core import Agent, create_agent
from gpuwarden.agent.settings import Settings
from gpuwarden.base.errors import InputError
from gpuwarden.base.state_files import RepairLock
from gpuwarden.driver.gpu_table import MAX_SILENCE
from gpuwarden.driver.process import START_LIMIT
from gpuwarden.driver.supervisor import RELEASED
from gpuwarden.health.file import HealthFile
from gpuwarden.model.control import SOCKET_NAME, Reply, Request
from gpuwarden.model.devices import ProfilingState
from gpuwarden.model.owners import Unresolved
from gpuwarden.model.status import NodeStatus
from gpuwarden.repair.journal import BusyError

# Long enough for profiling, and soon over.
_READ_ONLY_INTERVAL = 0.5
_START_TIMEOUT = 15.0
_FIRST_VALUES_TIMEOUT = 4.0


def read_only(settings: Settings, state_dir: Path) -> Settings:
    """Return settings that write nothing to the state folder or the cluster. Raises InputError."""
    settings = replace(settings, state_dir=state_dir, read_only=True, interval=_READ_ONLY_INTERVAL)
    try:
        HealthFile(path := settings.state_file("health"), "").check()
    except (OSError, ValueError) as error:
        # Without the file, an unhealthy GPU would be shown as healthy.
        raise InputError(
            f"cannot read the health states in {path}: {getattr(error, 'strerror', error)}; start "
            "the agent, run as its user, or give another --state-dir"
        ) from error
    return settings


@contextlib.contextmanager
def oneshot_agent(
    settings: Settings, examine: Examine, *, closes_driver: bool = False
) -> Iterator[Path]:
    """Run an agent in a thread, and yield its private socket. Raises ActionError or InputError.

    With `closes_driver`, it closes the driver after each answer, and opens it for the next.
    """
    # Merely opening the driver would spoil that repair.
    if RepairLock(settings.state_file("repair")).is_held_elsewhere():
        if settings.read_only:
            raise InputError("a repair is running without an agent; look again when it has ended")
        raise BusyError
    started: Future[Callable[[], object]] = Future()

    async def run(folder: Path) -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        try:
            agent = create_agent(settings)
            async with running_once(agent, folder, examine, closes_driver=closes_driver):
                started.set_result(lambda: loop.call_soon_threadsafe(stop.set))
                await stop.wait()
        except BaseException as error:
            if not started.done():
                started.set_exception(error)
            raise

    with tempfile.TemporaryDirectory(prefix="gpuwarden-") as folder:
        thread = threading.Thread(target=asyncio.run, args=(run(Path(folder)),), daemon=True)
        thread.start()
        end = started.result()
        try:
            yield Path(folder, SOCKET_NAME)
        finally:
            with contextlib.suppress(RuntimeError):  # it has ended by itself
                end()
            thread.join()


def running_once(
    agent: Agent, folder: Path, examine: Examine, *, closes_driver: bool = False
) -> contextlib.AbstractAsyncContextManager[None]:
    """Run the agent so that it answers commands, and does nothing of its own accord."""
    has_waited = False

    async def until_ready() -> None:
        nonlocal has_waited
        if not has_waited:
            await agent.cycle.until_gpus_are_known()
            await agent.cycle.until(lambda: not _is_warming_up(agent), _FIRST_VALUES_TIMEOUT)
            has_waited = True

    if not agent.settings.read_only:
        for integration in agent.settings.integrations:
            agent.outputs.all += integration.oneshot_outputs(agent.context)

    def status(*, with_history: bool = False) -> NodeStatus:
        return replace(agent.status(with_history=with_history), from_agent=False)

    commands = Commands(agent, examine, until_ready, status)

    async def answer_and_close(request: Request, client: ControlConnection) -> Reply:
        try:
            if agent.cycle.driver.is_released:
                await _open_driver_again(agent)
            return await commands.answer(request, client)
        finally:
            await agent.supervisor.release()

    answer = answer_and_close if closes_driver else commands.answer
    return agent.running(ControlSocket(folder, answer, is_status_public=False), _START_TIMEOUT)


async def _open_driver_again(agent: Agent) -> None:
    """Wait until the snapshot is that of a new worker, with all its values."""
    cycle, closed = agent.cycle, (RELEASED.reason, agent.supervisor.slow_start)

    def is_open() -> bool:
        return agent.snapshot.driver is not None and agent.snapshot.driver.problem not in closed

    agent.supervisor.resume()
    await cycle.until(is_open, START_LIMIT)
    await cycle.until(lambda: not any(e.is_stalled for e in agent.snapshot.devices), MAX_SILENCE)
    await cycle.until(lambda: not _is_warming_up(agent), _FIRST_VALUES_TIMEOUT)


def _is_warming_up(agent: Agent) -> bool:
    """Whether the agent still lacks something that a running one would have."""
    snapshot = agent.snapshot
    return (
        # The GPUs are known a moment before the first snapshot has them.
        (agent.health.knows_all_gpus and snapshot.driver is None)
        or not agent.health.has_compared_host
        or any(each.readings.profiling is ProfilingState.WARMING for each in snapshot.devices)
        or any(each.get(Unresolved.UNCONFIRMED) for each in snapshot.unresolved.values())
        or any(source.is_starting(snapshot) for source in agent.owners.sources)
    )
