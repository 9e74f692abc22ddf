"""What many clients cost the HTTP server, who is dropped, and what a fault of its own does."""

import asyncio
import contextlib
import gc
import json
import math
import re
import signal
import socket
import ssl
import struct
import sys
import threading
import time
import tracemalloc
from http.client import HTTPSConnection
from urllib.parse import urlsplit

import pytest

from gpuwarden.integrations.web.access_control import AccessControl
from gpuwarden.integrations.web.clients import Limits
from gpuwarden.integrations.web.config import Tls, WebConfig
from gpuwarden.integrations.web.routes import Routes
from gpuwarden.integrations.web.server import Server
from gpuwarden.integrations.web.service import listen
from gpuwarden.model.page import Body, Page
from rigs.agent import TIMEOUT, until, wait_for
from rigs.certificates import Authority, hashed

# More than the kernel takes for a client.
PAGE = Body(bytes(range(251)) * 24_000)
NEVER = Limits(first_request=1e6, grace=1e6, reply=1e6, idle=1e6)
HANDSHAKE_BYTE = b"\x16"
OK = b"HTTP/1.1 200 OK\r\n"


def get(path, *headers):
    return "\r\n".join([f"GET {path} HTTP/1.1", "Host: x", *headers, "", ""]).encode()


class Site:
    """A server in this process. Its clients are plain sockets, which take no memory of asyncio."""

    def __init__(self, config, client_tls=None):
        self.access, self.client_tls = AccessControl(config), client_tls
        self.page = lambda: Page(PAGE, PAGE, math.inf, "")

    def run(self, scenario, **limits):
        async def serve():
            server = Server(
                Routes(lambda: self.page(), None), self.access, NEVER._replace(**limits)
            )
            async with asyncio.timeout(TIMEOUT), asyncio.TaskGroup() as tasks:
                serving = tasks.create_task(server.run([listener]))
                result = await scenario()
                serving.cancel()
            return result

        with listen("127.0.0.1", 0) as listener, contextlib.ExitStack() as self._clients:
            self._address = listener.getsockname()
            return asyncio.run(serve())

    def open_socket(self):
        """Connects without a handshake, and without giving the server a turn."""
        return self._clients.enter_context(socket.create_connection(self._address, TIMEOUT))

    async def connect(self, request=b""):
        client = self.open_socket()
        if self.client_tls:
            wrap = self.client_tls.wrap_socket
            client = await asyncio.to_thread(wrap, client, server_hostname="127.0.0.1")
            self._clients.enter_context(client)
        client.sendall(request)
        return client

    async def ask(self, path="/health", *headers):
        with await self.connect(get(path, "Connection: close", *headers)) as client:
            return await read_all(client)


async def read(client, size=4096):
    return await asyncio.to_thread(client.recv, size)


async def read_all(client):
    return await asyncio.to_thread(lambda: b"".join(iter(lambda: client.recv(2**16), b"")))


@pytest.fixture
def plain():
    return Site(WebConfig())


@pytest.fixture
def secure(tmp_path):
    authority = Authority(tmp_path)
    certificate, key = (each.read_text() for each in authority.issue("server"))
    return Site(WebConfig(Tls(certificate, key)), authority.client())


@pytest.fixture(params=["plain", "secure"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def allocated():
    """Returns the bytes that Python has allocated since the last call, and still holds."""

    def since_last_call():
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.clear_traces()
        return size

    tracemalloc.start()
    yield since_last_call
    tracemalloc.stop()


@pytest.fixture
def tls_sessions():
    """Counts the server's TLS sessions in memory, while the garbage collector is off."""
    gc.collect()
    gc.disable()
    before = sum(type(each) is ssl.SSLObject for each in gc.get_objects())
    yield lambda: sum(type(each) is ssl.SSLObject for each in gc.get_objects()) - before
    gc.enable()


@pytest.mark.parametrize(
    "ending", ["last request", "bad request", "hang-up", "no handshake", "failed handshake"]
)
def test_a_closed_tls_connection_is_freed_without_the_garbage_collector(
    secure, tls_sessions, ending
):
    async def scenario():
        for _ in range(20):
            if ending == "last request":
                assert (await secure.ask()).startswith(OK)
            elif ending == "bad request":
                with await secure.connect(b"\0") as client:
                    await read_all(client)
            elif ending == "hang-up":
                with await secure.connect(get("/metrics")) as client:
                    await read(client)
            else:
                with secure.open_socket() as client:
                    client.sendall(get("/") if ending == "failed handshake" else b"")
                    client.shutdown(socket.SHUT_WR)
                    await read_all(client)
        await secure.ask()
        return tls_sessions()

    assert secure.run(scenario) <= 3


def test_a_silent_client_has_no_tls_session_and_is_ended_in_time(secure, tls_sessions):
    async def scenario():
        silent = [secure.open_socket() for _ in range(20)]
        await secure.ask()
        return tls_sessions(), await read(silent[0])

    sessions, said = secure.run(scenario, first_request=1)
    assert (sessions <= 1, said) == (True, b"")


def test_a_connection_during_its_handshake_has_small_buffers(secure, allocated):
    async def scenario():
        await secure.ask()
        allocated()
        for _ in range(50):
            secure.open_socket().sendall(HANDSHAKE_BYTE)
        await secure.ask()
        return allocated() / 50

    assert secure.run(scenario) < 2**15


def test_clients_that_do_not_read_share_one_page_and_get_it_whole(site, allocated):
    async def scenario():
        await site.ask()
        allocated()
        clients = [await site.connect(get("/metrics") * 2 + b"\0") for _ in range(10)]
        await site.ask()
        layers = [
            each for each in gc.get_objects() if isinstance(each, asyncio.sslproto.SSLProtocol)
        ]
        in_openssl = sum(each._outgoing.pending for each in layers)
        return (allocated() + in_openssl) / 10, await read_all(clients[0])

    each, replies = site.run(scenario)
    assert each < 100_000
    assert replies.count(b"\r\n\r\n" + PAGE.plain + b"HTTP/1.") == 2


@pytest.mark.parametrize("split", range(4))
def test_requests_that_wait_their_turn_are_not_parsed(site, allocated, split):
    heavy = get("/metrics", *(f"{number:x}:" for number in range(100)))

    async def scenario():
        await site.ask()
        client = await site.connect(heavy[: len(heavy) - split])
        await site.ask()
        client.sendall(heavy[len(heavy) - split :])
        await site.ask()
        allocated()
        client.sendall(heavy * 40)
        for _ in range(5):
            await site.ask()
        gc.collect()
        return allocated()

    assert site.run(scenario) < 100_000


def test_a_body_that_is_parsed_slowly_is_read_slowly(plain, allocated):
    sent = get("/health", "Content-Length: 30000") + b"\r\n" * 100_000

    async def scenario():
        client = await plain.connect()
        allocated()
        await asyncio.to_thread(client.sendall, sent)
        for _ in range(20):
            await plain.ask()
        gc.collect()
        return allocated()

    assert plain.run(scenario) < 100_000


def test_a_client_that_half_closes_at_once_gets_its_reply(plain):
    async def scenario():
        client = await plain.connect(get("/health"))
        client.shutdown(socket.SHUT_WR)
        return await read_all(client)

    assert plain.run(scenario).endswith(b"\r\n\r\nOK\n")


def test_a_client_that_half_closes_gets_the_whole_page(plain):
    async def scenario():
        client = await plain.connect(get("/metrics"))
        client.shutdown(socket.SHUT_WR)
        await plain.ask()
        return await read_all(client)

    assert plain.run(scenario).endswith(b"\r\n\r\n" + PAGE.plain)


def test_malformed_requests_are_not_logged(site, caplog):
    async def scenario():
        requests = (b"\0", b"GET / HTTP/1.1\r\n\r\n", get("/", "no colon"), get("http://[/"))
        return [(await read_all(await site.connect(each)))[9:12] for each in requests]

    assert (site.run(scenario), caplog.text) == ([b"400"] * 4, "")


def test_clients_that_leave_during_a_reply_are_not_logged(site, caplog):
    async def scenario():
        for _ in range(5):
            (await site.connect(get("/metrics"))).close()
        return await site.ask()

    assert site.run(scenario).startswith(OK)
    assert caplog.text == ""


def test_thousands_of_headers_are_not_kept(plain, allocated):
    unfinished = get("/", *(f"{number:x}:" for number in range(4000)))[:-2]

    async def scenario():
        await plain.ask()
        allocated()
        for _ in range(10):
            await plain.connect(unfinished)
        for _ in range(10):  # the server reads a little in each turn
            await plain.ask()
        return allocated() / 10

    assert plain.run(scenario) < len(unfinished)


def test_few_clients_may_hold_a_large_request_and_a_scraper_is_not_displaced(plain):
    large = get("/health", "Cookie: " + "x" * 5000)

    async def scenario():
        scraper, small = await plain.connect(large), await plain.connect(get("/health")[:-2])
        await read(scraper)
        holders = [await plain.connect(large[:-2]) for _ in range(5)]
        displaced = [await read(each) for each in holders[:3]]
        scraper.sendall(large)
        for each in (small, holders[4]):
            each.sendall(b"\r\n")
        return displaced, [(await read(each))[:17] for each in (scraper, small, holders[4])]

    assert plain.run(scenario, large=2) == ([b""] * 3, [OK] * 3)


def test_busy_clients_take_turns_and_nobody_is_cut_off(plain):
    async def scenario():
        busy = [await plain.connect(get("/health")) for _ in range(3)]
        before = [await read(each) for each in busy]
        waiting = [await plain.connect(get("/health", "Connection: close")) for _ in range(5)]
        last = b""
        while b"Connection: close" not in last:
            busy[0].sendall(get("/health"))
            last = await read(busy[0])
            assert last.startswith(OK)
        assert await read(busy[0]) == b""
        served = [await read_all(each) for each in waiting]
        busy[1].sendall(get("/health"))
        return [*before, await read(busy[1])], served

    with_room, served = plain.run(scenario, connections=3, reserved=0)
    assert [each.startswith(OK) for each in with_room + served] == [True] * 9
    assert not any(b"Connection: close" in each for each in with_room)


@pytest.mark.parametrize("grace", [0, 1e6], ids=["displacing", "taking turns"])
def test_a_scraper_that_came_before_a_flood_keeps_its_connection(plain, grace):
    async def scenario():
        await plain.ask()  # its reserved place passes on
        scraper, replies = await plain.connect(), []
        for _ in range(5):
            scraper.sendall(get("/health"))
            replies.append(await read(scraper))
            for _ in range(4):
                await plain.connect(get("/health"))
        return replies

    replies = plain.run(scenario, connections=3, grace=grace)
    assert [each.startswith(OK) and b"close" not in each for each in replies] == [True] * 5


def test_a_newcomer_is_not_displaced_before_it_could_ask(plain):
    async def scenario():
        scraper = await plain.connect()
        others = [await plain.connect(get("/health")) for _ in range(6)]
        await read(others[0])
        scraper.sendall(get("/health"))
        return await read(scraper)

    assert plain.run(scenario, connections=3).startswith(OK)


def test_the_servers_own_delay_does_not_use_up_a_newcomers_grace(plain):
    async def scenario():
        scraper = plain.open_socket()
        await asyncio.sleep(0.02)
        scraper.sendall(get("/health")[:-2])
        plain.open_socket()
        time.sleep(0.3)  # noqa: ASYNC251 (a long turn of the event loop)
        for _ in range(4):
            await asyncio.sleep(0)
        scraper.sendall(b"\r\n")
        return await read(scraper)

    assert plain.run(scenario, connections=1, grace=0.2).startswith(OK)


def test_hundreds_of_clients_can_queue_and_many_are_accepted_in_one_turn(plain):
    async def scenario():
        for _ in range(800):  # a full queue would make this time out
            plain.open_socket()
        last, turns = await plain.connect(get("/health")), 0
        last.setblocking(False)
        while True:
            with contextlib.suppress(BlockingIOError):
                return last.recv(4096), turns
            await asyncio.sleep(0)
            turns += 1

    reply, turns = plain.run(scenario, connections=64, grace=0, grace_turns=0)
    assert (reply.startswith(OK), turns < 100) == (True, True)


def test_tls_needs_no_memfd(monkeypatch, request):
    monkeypatch.delattr("os.memfd_create", raising=False)
    site = request.getfixturevalue("secure")
    assert site.run(site.ask).startswith(OK)


def fail(*_, **__):
    raise RuntimeError("made up")


@pytest.mark.parametrize("users", [{}, {"a": hashed("b")}], ids=["open", "guarded"])
def test_a_fault_in_a_route_costs_one_request_and_is_logged_once(users, caplog):
    site, login = Site(WebConfig(users=users)), "Authorization: Basic YTpi"

    async def scenario():
        working, site.page = site.page, fail
        replies = [await site.ask("/metrics", login) for _ in range(3)]
        site.page = working
        return [*replies, await site.ask("/health", login)]

    assert [each[9:12] for each in site.run(scenario)] == [b"500"] * 3 + [b"200"]
    assert [each.exc_info[1].args for each in caplog.records] == [("made up",)]


def test_a_fault_in_sending_costs_one_connection_and_is_logged_once(plain, monkeypatch, caplog):
    async def scenario():
        with monkeypatch.context() as patch:
            patch.setattr("aiohttp.web.Response.prepare", fail)
            replies = [await plain.ask() for _ in range(3)]
        return [*replies, (await plain.ask())[:17]]

    assert plain.run(scenario) == [b"", b"", b"", OK]
    assert [each.exc_info[1].args for each in caplog.records] == [("made up",)]


def test_a_client_that_is_gone_does_not_wait_for_the_check_of_its_password(monkeypatch):
    site, go_on = Site(WebConfig(users={"a": hashed("b")})), threading.Event()
    monkeypatch.setattr("bcrypt.checkpw", lambda *_: go_on.wait(2 * TIMEOUT))

    def waiting():
        return sum("_handle_request" in repr(each.get_coro()) for each in asyncio.all_tasks())

    async def scenario():
        request = get("/health", "Authorization: Basic YTpi")
        clients = [await site.connect(request) for _ in range(10)]
        await until(lambda: waiting() == 10)
        for client in clients:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.close()
        await until(lambda: waiting() == 0)

    try:
        site.run(scenario)
    finally:
        go_on.set()


def test_a_fault_in_the_check_of_a_password_admits_nobody(monkeypatch):
    site, login = Site(WebConfig(users={"a": hashed("b")})), "Authorization: Basic YTpi"

    async def scenario():
        with monkeypatch.context() as patch:
            patch.setattr("bcrypt.checkpw", fail)
            refused = await site.ask("/health", login)
        return refused[9:12], (await site.ask("/health", login))[9:12]

    assert site.run(scenario) == (b"500", b"200")


@pytest.mark.parametrize(
    "broken",
    [
        "gpuwarden.integrations.web.server._HttpConnection",
        "ssl.SSLContext.wrap_bio",
        "socket.socket.accept",
    ],
)
def test_a_fault_in_accepting_leaves_the_port_open(secure, monkeypatch, caplog, broken):
    async def scenario():
        with monkeypatch.context() as patch:
            patch.setattr(broken, fail)
            secure.open_socket().sendall(HANDSHAKE_BYTE)
            await until(lambda: "made up" in caplog.text)
        return await secure.ask()

    assert secure.run(scenario).startswith(OK)


_WATCHED = """
import asyncio, sys
from gpuwarden.cli.main import main

def note(event, arguments):
    if event == "open" and asyncio._get_running_loop():
        print("opened on the event loop:", arguments[0], file=sys.stderr, flush=True)

sys.addaudithook(note)
main()
"""


def test_requests_and_a_reload_open_no_file_on_the_event_loop(serve, machine, tmp_path):
    machine.create("t4")
    config = tmp_path / "web.yaml"
    (authority := Authority(tmp_path)).issue("server")
    tls = {"cert_file": "server.crt", "key_file": "server.key"}
    config.write_text(
        json.dumps({"tls_server_config": tls, "basic_auth_users": {"a": hashed("b")}})
    )
    agent = serve("--web-config-file", config, command=(sys.executable, "-c", _WATCHED, "serve"))
    client = HTTPSConnection(
        urlsplit(agent.url).netloc, timeout=TIMEOUT, context=authority.client()
    )

    def status(path, **headers):
        with contextlib.closing(client):
            client.request("GET", path, headers=headers)
            return client.getresponse().status

    assert status("/health") == 401
    before = len(agent.log)
    for path in ("/", "/metrics", "/health"):
        assert status(path, Authorization="Basic YTpi") == 200
    authority.issue("server")
    agent.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "and its certificates" in agent.log)
    assert re.findall("opened on the event loop: (.*)", agent.log[before:]) == []
