"""Listening, and the limits on clients."""

import asyncio
import base64
import contextlib
import json
import math
import re
import socket
import subprocess
import threading
import tracemalloc

import bcrypt
import pytest

from gpuwarden.integrations.web.access_control import AccessControl, Passwords, TooBusyError
from gpuwarden.integrations.web.clients import Limits
from gpuwarden.integrations.web.config import WebConfig
from gpuwarden.integrations.web.routes import Routes
from gpuwarden.integrations.web.server import Server
from gpuwarden.integrations.web.service import listen
from gpuwarden.model.page import Body, Page
from rigs.agent import COMMAND, TIMEOUT, environment, run, wait_for
from rigs.certificates import hashed

HUGE = Body(b"x" * 30_000_000)
NEVER = Limits(first_request=1e6, reply=1e6, idle=1e6)


@contextlib.asynccontextmanager
async def server(**limits):
    """Yields a function that connects and sends."""
    writers = []

    async def connect(data=b""):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        writer.write(data)
        return reader, writer

    routes = Routes(lambda: Page(HUGE, HUGE, math.inf, ""), None)
    with listen("127.0.0.1", 0) as listener:
        async with asyncio.timeout(TIMEOUT), asyncio.TaskGroup() as tasks:
            http = Server(routes, AccessControl(WebConfig()), NEVER._replace(**limits))
            serving = tasks.create_task(http.run([listener]))
            yield connect
            serving.cancel()
            for writer in writers:
                writer.close()


def request(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: x", *headers, "", ""]).encode()


def get(path, *headers):
    return request(f"GET {path}", *headers)


@pytest.mark.parametrize(
    ("limit", "sent"),
    [("first_request", b""), ("first_request", get("/health")[:-2]), ("idle", get("/health"))],
)
def test_a_silent_client_is_ended(limit, sent):
    async def scenario():
        async with server(**{limit: 0.1}) as connect:
            reader, _ = await connect(sent)
            return await reader.read()

    assert asyncio.run(scenario()).endswith(b"OK\n") == (limit == "idle")


def test_a_client_that_does_not_read_is_ended():
    async def scenario():
        async with server(reply=0.05, first_request=0.5) as connect:
            reader, _ = await connect(get("/metrics"))
            await reader.readline()
            await (await connect())[0].read()  # ended later than the first
            return len(await reader.read())

    assert asyncio.run(scenario()) < len(HUGE.plain)


def test_surplus_connections_displace_those_that_never_asked():
    async def scenario():
        async with server(connections=3, grace=0) as connect:
            scraper, writer = await connect(get("/health"))
            await scraper.readuntil(b"\r\n\r\nOK\n")
            idlers = [(await connect())[0] for _ in range(5)]
            newcomer, _ = await connect(get("/health"))
            assert [await each.read() for each in idlers[:4]] == [b""] * 4
            writer.write(get("/health"))
            return await newcomer.readline(), await scraper.readline()

    assert asyncio.run(scenario()) == (b"HTTP/1.1 200 OK\r\n",) * 2


def test_a_flood_of_wrong_passwords_holds_up_no_known_one(monkeypatch):
    def login(text):
        return "Basic " + base64.b64encode(text.encode()).decode()

    async def scenario():
        checker = Passwords({"ada": hashed("right")})
        assert await checker.admit(login("ada:right"))
        go_on, real = threading.Event(), bcrypt.checkpw
        monkeypatch.setattr(bcrypt, "checkpw", lambda *both: go_on.wait(TIMEOUT) and real(*both))
        flood = [asyncio.create_task(checker.admit(login(f"eve:{n}"))) for n in range(20)]
        await asyncio.sleep(0)
        assert await checker.admit(login("ada:right"))
        assert not flood[0].done(), "an unknown name is checked as long as a known one"
        go_on.set()
        return await asyncio.gather(*flood, return_exceptions=True)

    outcomes = asyncio.run(scenario())
    assert outcomes[:16] == [False] * 16
    assert all(isinstance(each, TooBusyError) for each in outcomes[16:])


def test_it_serves_on_the_socket_that_systemd_passes(machine, tmp_path):
    machine.create("t4")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" serve --web-systemd-socket 3<&0 </dev/null'
        node = {"GPUWARDEN_SIM": machine.folder, "GPUWARDEN_STATE_DIR": tmp_path}
        with subprocess.Popen(
            ["sh", "-c", script, COMMAND], stdin=listener, env=environment(**node)
        ) as agent:
            try:
                with socket.create_connection(listener.getsockname(), TIMEOUT) as client:
                    client.sendall(get("/health"))
                    assert client.recv(15) == b"HTTP/1.1 200 OK"
                wait_for((tmp_path / "control.sock").exists)
                assert json.loads(run("status", "--json", **node).stdout)["from_agent"]
                assert not (tmp_path / "status.sock").exists()
            finally:
                agent.terminate()
    assert agent.returncode == 0


def test_a_socket_that_was_meant_for_another_process_is_not_taken():
    done = run("serve", "--web-systemd-socket", LISTEN_PID=1, LISTEN_FDS=1)
    assert (done.returncode, "no socket was passed" in done.stderr) == (2, True)


def exchange(*pieces):
    """All that the server says until it closes."""

    async def scenario():
        async with server() as connect:
            reader, writer = await connect()
            for piece in pieces:
                writer.write(piece)
                await asyncio.sleep(0)
            return await reader.read()

    return asyncio.run(scenario())


LAST = get("/ready", "Connection: close")


def statuses_in(replies):
    return [int(each) for each in re.findall(rb"HTTP/1.[01] (\d+) ", replies)]


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (get("/health") + get("/none") + get("/health?x=1") + LAST, [200, 404, 200, 200]),
        (get("/health") * 2000 + LAST, [200] * 2001),
        (get("/metrics") + get("/health") + LAST + get("/none"), [200, 200, 200]),
        (get("http://x/%68ealth") + get("/%ff%00") + LAST, [200, 404, 200]),
        (get("http://xn--a/health") + LAST, [200, 200]),
        (request("POST /health", "Content-Length: 5") + b"GET /" + LAST, [405, 200]),
        (
            request("PUT /", "Transfer-Encoding: chunked") + b"1\r\nx\r\n0\r\n\r\n" + LAST,
            [405, 200],
        ),
        (b"GET /health HTTP/1.0\r\n\r\n" + LAST, [200]),
        (b"\r\n" + get("/health") + b"\r\n" + LAST, [200, 200]),
        (get("/health", "Connection: Upgrade", "Upgrade: h2c") + LAST, [200, 200]),
        (get("/health", "Connection: Upgrade", "Upgrade: websocket") + LAST, [200, 200]),
        (get("/health") + b"\x16\x03\x01\x02\x00\x01" + LAST, [200, 400]),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", [400]),
        (request("CONNECT x:1", "Connection: close"), [405]),
        (get("/health", "Cookie: " + "x" * 32_000) * 2 + LAST, [200, 200, 200]),
        (get("/health") + b"GET /health HTTP/1.1\r\nX: " + b"x" * 33_000, [200, 431]),
        (get("/health", *[f"X{n}: " + "x" * 1000 for n in range(33)]), [431]),
        (request("PUT /", "Content-Length: 99999") + b"x" * 33_000, [431]),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_each_pipelined_request_gets_its_reply_in_order(sent, statuses):
    assert statuses_in(exchange(sent)) == statuses


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (request("POST /metrics", "Expect: 100-continue", "Content-Length: 5"), [405]),
        (get("/health", "Expect: 100-Continue", "Content-Length: 5"), [200]),
        (get("/health", "Expect: 100-continue") + LAST, [200, 200]),
        (get("/health", "Expect: more") + LAST, [417, 200]),
    ],
)
def test_a_client_that_sends_expect_is_answered_without_its_body(sent, statuses):
    async def scenario():
        async with server() as connect:
            reader, _ = await connect(sent)
            return await reader.readuntil(b"Connection: close\r\n\r\n")

    assert statuses_in(asyncio.run(scenario())) == statuses


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (b"GET /health HTTP/1.0\n\n", [200]),
        (b"GET /health HTTP/1.1\nHost: x\n\n" * 2 + LAST, [200, 200, 200]),
        (b"GET /health HTTP/1.1\r\nHost: x\n\r\n" + LAST, [200, 200]),
        (b"PUT / HTTP/1.1\nHost: x\nContent-Length: 4\n\n\na\n\n" + LAST, [405, 200]),
    ],
)
def test_a_bare_line_feed_ends_a_header_line_and_stays_as_it_is_in_a_body(sent, statuses, size):
    pieces = [sent[start : start + size] for start in range(0, len(sent), size)]
    assert statuses_in(exchange(*pieces)) == statuses


def test_a_malformed_request_does_not_learn_the_versions_of_python_and_aiohttp():
    assert b"\r\nServer: gpuwarden\r\n" in exchange(b"nonsense\r\n\r\n")


def test_a_request_may_come_byte_by_byte_and_head_has_no_body():
    said = exchange(*(bytes([each]) for each in LAST.replace(b"GET /ready", b"HEAD /metrics")))
    head, _, body = said.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200 OK\r\n")
    assert (b"Content-Length: 30000000" in head.splitlines(), body) == (True, b"")


def test_replies_are_not_held_back_and_no_parsed_request_waits(monkeypatch):
    seen, handle = [], Server._handle

    def spy(self, request):
        delay = request.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        seen.append((delay, len(request.protocol._messages)))
        return handle(self, request)

    monkeypatch.setattr(Server, "_handle", spy)
    exchange(get("/health") * 5000 + LAST)
    assert seen == [(1, 0)] * 5001


@pytest.mark.parametrize("command", [["status"], ["doctor"], ["config", "validate"]], ids=str)
def test_a_one_shot_command_does_not_load_aiohttp(machine, tmp_path, command):
    machine.create("t4")
    (config := tmp_path / "web.yml").write_text("{}")
    node = {"GPUWARDEN_SIM": machine.folder, "GPUWARDEN_STATE_DIR": tmp_path}
    done = run(*command, GPUWARDEN_WEB_CONFIG_FILE=config, PYTHONPROFILEIMPORTTIME=1, **node)
    assert done.returncode in (0, 1)
    assert ("integrations.web" in done.stderr, "aiohttp" in done.stderr) == (True, False)


def test_a_client_that_asks_without_reading_gets_one_page_buffered():
    async def scenario():
        async with server() as connect:
            tracemalloc.start()
            reader, _ = await connect(get("/metrics") * 20)
            await reader.readline()
            for _ in range(30):
                await (await connect(LAST))[0].read()
            return tracemalloc.get_traced_memory()[1]

    try:
        assert asyncio.run(scenario()) < 4 * len(HUGE.plain)
    finally:
        tracemalloc.stop()
