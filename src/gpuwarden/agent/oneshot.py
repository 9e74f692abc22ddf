"""An agent for the length of one command, on a node where none runs."""

import asyncio
import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.agent.core import running
from gpuwarden.agent.settings import Settings
from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.base.state_files import RepairLock
from gpuwarden.health.state_file import HealthFile
from gpuwarden.model.control import SOCKET_NAME

# Long enough for profiling, and soon over.
_LOOKING_INTERVAL = 0.5


def only_looking(settings: Settings, state_dir: Path) -> Settings:
    """It leaves no trace, in the state folder or in the cluster. Raises InputError."""
    settings = replace(settings, state_dir=state_dir, read_only=True, interval=_LOOKING_INTERVAL)
    try:
        HealthFile(path := settings.state_file("health"), "").check()
    except (OSError, ValueError) as error:
        # Without the verdicts, a condemned GPU would be shown as healthy.
        raise InputError(
            f"cannot read the verdicts in {path}: {getattr(error, 'strerror', error)}; start the "
            "agent, run as its user, or give another --state-dir"
        ) from error
    return settings


@contextlib.contextmanager
def oneshot_agent(settings: Settings) -> Iterator[Path]:
    """Yields its control socket, which nobody else finds. Raises ActionError or InputError."""
    # Merely opening the driver would spoil that repair.
    if RepairLock(settings.state_file("repair")).is_held_elsewhere():
        if settings.read_only:
            raise InputError("a repair is running without an agent; look again when it has ended")
        raise ActionError("another repair is running; wait until it ends")
    started: Future[Callable[[], object]] = Future()

    async def run(folder: Path) -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        try:
            async with running(settings, folder, is_oneshot=True):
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
