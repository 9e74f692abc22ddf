"""A stand-in for the kubelet's PodResources socket."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from gpuwarden.sim import SimError
from gpuwarden.sim.wire import field, serving


def plugin_devices(resource: str, *ids: str) -> bytes:
    """Encode a device plugin's allocation. As in the kubelet, each id has its own entry."""
    return field(2, *(field(1, resource) + field(2, each) for each in ids))


def dra_claim(namespace: str, name: str, *devices: tuple[str, str, str]) -> bytes:
    """Encode a ResourceClaim. Each device is a driver, a pool and a name."""
    entries = (field(2, driver) + field(3, pool) + field(4, each) for driver, pool, each in devices)
    return field(5, field(2, name) + field(3, namespace) + field(4, *entries))


def pod(namespace: str, name: str, **containers: bytes) -> bytes:
    """Encode a pod. Each container has the joined results of `plugin_devices` and `dra_claim`."""
    entries = (field(1, container) + held for container, held in containers.items())
    return field(1, name) + field(2, namespace) + field(3, *entries)


def reply(pods: Iterable[bytes]) -> bytes:
    return field(1, *pods)


@contextlib.contextmanager
def running_kubelet(socket: Path, answer: Callable[[], Awaitable[bytes]]) -> Iterator[None]:
    """Serve the `List` call from a thread of its own. Raises SimError."""
    started: Future[Callable[[], object]] = Future()

    async def list_pods(stream: Any) -> None:
        await stream.recv_message()
        await stream.send_message(await answer())

    async def serve() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        try:
            async with serving(socket, {"/v1.PodResourcesLister/List": list_pods}):
                started.set_result(lambda: loop.call_soon_threadsafe(stop.set))
                await stop.wait()
        except OSError as error:
            started.set_exception(SimError(f"cannot listen on {socket}: {error}; set TMPDIR"))

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    end = started.result()
    try:
        yield
    finally:
        end()
        thread.join()
