"""Measures the agent's memory, and whether scrapes succeed, under many HTTP clients.

Each case has an agent of its own on loopback, with 8 simulated GPUs and 56 slices.
Arguments choose the cases whose names contain them.
"""

import asyncio
import contextlib
import http.client
import multiprocessing
import re
import resource
import socket
import ssl
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from gpuwarden.sim.machine import Machine
from rigs.agent import Agent
from rigs.certificates import Authority
from timings import verdict

CLIENTS = 1000
REQUESTS = 1500
SECONDS = 15
MAX_MIB = 128
# Prometheus's default.
SCRAPE_TIMEOUT = 10
GET = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"


class Target(NamedTuple):
    address: tuple[str, int]
    tls: ssl.SSLContext | None


def scrape(target: Target) -> float | None:
    """Scrapes on a new connection. Returns the seconds that it took, or None if it failed."""
    began = time.monotonic()
    try:
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(socket.create_connection(target.address, SCRAPE_TIMEOUT))
            if target.tls:
                wrapped = target.tls.wrap_socket(client, server_hostname=target.address[0])
                client = stack.enter_context(wrapped)
            client.sendall(GET.replace(b"Host", b"Accept-Encoding: gzip\r\nHost"))
            reply = stack.enter_context(http.client.HTTPResponse(client))
            reply.begin()
            reply.read()
    except (OSError, http.client.HTTPException) as error:
        print(f"a scrape failed after {time.monotonic() - began:.1f} s: {error!r}")
        return None
    seconds = time.monotonic() - began
    return seconds if reply.status == 200 and seconds < SCRAPE_TIMEOUT else None


async def one_at_a_time(target: Target) -> None:
    for _ in range(REQUESTS):
        assert await asyncio.to_thread(scrape, target)


def flood(
    behave: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]],
    *,
    handshake: bool = True,
) -> Callable[[Target], Awaitable[None]]:
    """Makes a load of CLIENTS clients, each of which connects again when it is dropped."""

    async def client(target: Target) -> None:
        while True:
            with contextlib.suppress(OSError, EOFError):
                tls = target.tls if handshake else None
                reader, writer = await asyncio.open_connection(*target.address, ssl=tls)
                try:
                    await behave(reader, writer)
                finally:
                    writer.transport.abort()
            await asyncio.sleep(0)

    async def load(target: Target) -> None:
        clients = [asyncio.create_task(client(target)) for _ in range(CLIENTS)]
        await asyncio.sleep(SECONDS)
        for each in clients:
            each.cancel()
        await asyncio.wait(clients)

    return load


async def idle(reader: asyncio.StreamReader, _: asyncio.StreamWriter) -> None:
    await reader.read()


async def busy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while True:
        writer.write(GET)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))


async def not_reading(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.transport.pause_reading()
    writer.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    writer.write(GET * 5000)
    await asyncio.sleep(SECONDS)


async def without_tls(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.write(GET)
    await reader.read()


async def many_headers(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.write(GET[:-2] + b"".join(b"%x:\r\n" % number for number in range(5000)))
    await reader.read()


async def long_headers(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Sends as much as a request may have, and never ends it."""
    writer.write(GET[:-2] + b"".join(b"%x: %b\r\n" % (each, b"x" * 250) for each in range(125)))
    await reader.read()


CASES = {
    "https, one at a time": one_at_a_time,
    "https, idle before the handshake": flood(idle, handshake=False),
    "https, idle after the handshake": flood(idle),
    "https, failing the handshake": flood(without_tls, handshake=False),
    "https, not reading": flood(not_reading),
    "https, unfinished requests": flood(long_headers),
    "https, busy": flood(busy),
    "http, too many headers": flood(many_headers),
    "http, unfinished requests": flood(long_headers),
    "http, not reading": flood(not_reading),
    "http, busy": flood(busy),
}


def peak_mib(pid: int) -> float:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def scrapes_during(load: Callable[[Target], Awaitable[None]], target: Target) -> list[float | None]:
    """Begins a scrape each second. The load has its own process, or it would slow the scraper."""
    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(load(target)))
    process.start()
    scrapes = []
    with ThreadPoolExecutor(2 * SCRAPE_TIMEOUT) as threads:
        while not wait([process.sentinel], timeout=1):
            scrapes.append(threads.submit(scrape, target))
    process.join()
    assert process.exitcode == 0
    return [each.result() for each in scrapes]


def measure(name: str, folder: Path, machine: Machine) -> bool:
    options, tls = ["--interval", "1s"], None
    if name.startswith("https"):
        authority = Authority(folder)
        certificate, key = authority.issue("server")
        config = folder / "web.yaml"
        config.write_text(f"tls_server_config: {{cert_file: {certificate}, key_file: {key}}}")
        options, tls = [*options, "--web-config-file", config], authority.client()
    agent = Agent(folder, *options, GPUWARDEN_SIM=machine.folder)
    try:
        target = Target(("127.0.0.1", urlsplit(agent.url).port), tls)
        assert scrape(target), agent.log
        scrapes = scrapes_during(CASES[name], target)
        own, workers = peak_mib(agent.process.pid), sum(map(peak_mib, agent.children()))
    finally:
        agent.stop()
    slowest = max(filter(None, scrapes), default=0)
    print(f"{name}: the slowest scrape that succeeded took {slowest:.2f} s")
    return all(
        [
            verdict(f"  peak MiB, {own:.0f} without the worker", own + workers, at_most=MAX_MIB),
            verdict(f"  failed scrapes, of {len(scrapes)}", scrapes.count(None), at_most=0),
        ]
    )


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 4 * CLIENTS), most_files))
    names = [name for name in CASES if any(word in name for word in sys.argv[1:] or [""])]
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder, "machine"))
        machine.create("h100*8")
        for gpu in range(8):
            for start in range(7):
                machine.add_slice(str(gpu), "1g.10gb", start)
        met = [measure(name, Path(tempfile.mkdtemp(dir=folder)), machine) for name in names]
    if not all(met):
        raise SystemExit("a goal was missed")


if __name__ == "__main__":
    main()
