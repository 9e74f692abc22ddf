"""Reaching the server, and what is said when that fails."""

import base64
import contextlib
import gzip
import itertools
import json
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest

from gpuwarden.base.durations import format_duration
from gpuwarden.base.errors import InputError
from gpuwarden.cli.report import report
from gpuwarden.reports.access import PrometheusAccess
from gpuwarden.reports.period import parse_period
from gpuwarden.reports.server import PrometheusClient
from rigs.agent import environment, run
from rigs.prometheus import Prometheus

SECRET = "hunter2-s3cret"
# bcrypt of SECRET, at the lowest cost.
HASH = "$2b$04$eTzIOfYQfpaKWOa5nMeMBebVeG9ixyfauCNoYRNf6ZYJGg55VSYMa"
NOTHING = {"status": "success", "data": {"resultType": "vector", "result": []}}
MIB = 2**20


def encoded(answer):
    return json.dumps(answer).encode()


@pytest.fixture
def stand_in():
    """Starts servers that give one answer to everything, and keep the requests' headers.

    A body may be a function, which yields its pieces for each request.
    """
    servers = []

    def start(status=200, body=NOTHING, **headers):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                server.requests.append(self.headers)
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.send_response(status)
                for name, text in headers.items():
                    self.send_header(name.replace("_", "-"), text)
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    for piece in body() if callable(body) else [body]:
                        self.wfile.write(piece if isinstance(piece, bytes) else encoded(piece))

            def do_GET(self):
                self.do_POST()

        server = HTTPServer(("127.0.0.1", 0), Handler)
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def complaint(url, *args, command=("job", "1"), **variables):
    done = run("report", *command, "--prometheus", url, *args, **variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert SECRET not in done.stderr
    [line] = done.stderr.splitlines()
    assert line.isprintable()
    return line


def test_tls_and_basic_authentication(tmp_path):
    certificate, key, password = (tmp_path / name for name in ("cert", "key", "password"))
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *more], check=True, capture_output=True)
    password.write_text(f"{SECRET}\n")
    web = {
        "tls_server_config": {"cert_file": str(certificate), "key_file": str(key)},
        "basic_auth_users": {"ada": HASH},
    }
    (tmp_path / "web.yml").write_text(json.dumps(web))
    with Prometheus(tmp_path, f"--web.config.file={tmp_path / 'web.yml'}") as server:
        url, trust = f"https://{server.address}", ("--ca-file", certificate)
        assert "--ca-file" in complaint(url)
        assert "refuses access (HTTP 401)" in complaint(url, *trust)
        login = ("--username", "ada", "--password-file", password)
        assert "knows no job '1'" in complaint(url, *trust, *login)
        assert "try --by namespace" in complaint(url, *trust, *login, command=["idle"])
        assert "before /api/v1/query" in complaint(f"{url}/elsewhere", *trust, *login)


def test_a_token_and_a_tenant_are_sent(stand_in, tmp_path):
    server = stand_in()
    (tmp_path / "token").write_text(f"{SECRET}\n")
    complaint(server.url, "--token-file", tmp_path / "token", "--tenant", "east")
    sent = {(each["Authorization"], each["X-Scope-OrgID"]) for each in server.requests}
    assert sent == {(f"Bearer {SECRET}", "east")}


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(stand_in, status):
    other = stand_in()
    server = stand_in(status, Location=f"{other.url}/api/v1/query?token={SECRET}")
    assert f"redirects to {other.url}," in complaint(server.url, GPUWARDEN_PROMETHEUS_TOKEN=SECRET)
    assert other.requests == []


@pytest.mark.parametrize(
    ("variable", "no_proxy", "is_used"),
    [("http_proxy", "", True), ("http_proxy", "127.0.0.1", False), ("all_proxy", "", False)],
)
def test_only_the_proxy_for_the_urls_scheme_is_used(stand_in, variable, no_proxy, is_used):
    server, proxy = stand_in(), stand_in()
    variables = {"http_proxy": "", "no_proxy": no_proxy, variable: proxy.url}
    assert "knows no job" in complaint(server.url, **variables)
    assert (bool(proxy.requests), bool(server.requests)) == (is_used, not is_used)


def test_an_unusable_proxy_is_named_but_not_quoted(stand_in):
    server = stand_in()
    proxy = server.url.replace("http://", f"ftp://ada:{SECRET}@")
    assert "http_proxy does not name" in complaint(server.url, http_proxy=proxy, no_proxy="")


def test_a_server_that_repeats_a_secret_is_not_quoted(stand_in):
    login = base64.b64encode(f"ada:{SECRET}".encode()).decode()
    server = stand_in(400, {"status": "error", "error": f"bad {login}\n\x1b[2J{SECRET}"})
    line = complaint(server.url, "--username", "ada", GPUWARDEN_PROMETHEUS_PASSWORD=SECRET)
    assert "bad (secret)" in line


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"body": b"<html>"}, "does not answer like Prometheus"),
        ({"body": {"status": "success"}}, "does not answer like Prometheus"),
        (
            {"body": NOTHING | {"data": {"result": [{"metric": {}, "value": [1, "x"]}]}}},
            "does not answer like Prometheus",
        ),
        (
            {"body": NOTHING | {"data": {"result": [{"metric": {}, "value": [1e308, "1"]}]}}},
            "does not answer like Prometheus",
        ),
        ({"body": b"no gzip", "Content_Encoding": "gzip"}, "cannot query"),
        ({"body": gzip.compress(b"{}")[:-4], "Content_Encoding": "gzip"}, "cannot query"),
        ({"Content_Length": "999"}, "cannot query"),
        ({"body": b'{"x":' + b"[" * 100_000}, "does not answer like Prometheus"),
        ({"Content_Length": "147000000"}, "over 32 MiB; narrow the report with --label"),
        ({"status": 502, "body": b""}, "try again later"),
        ({"status": 422, "body": {"status": "error", "error": "too many samples"}}, "too large"),
    ],
)
def test_unusable_answers(stand_in, answer, expected):
    assert expected in complaint(stand_in(**answer).url)


def ask(server, timeout=60):
    return PrometheusClient(PrometheusAccess(server.url, None, {}, ()), timeout).at("up", 0)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
@pytest.mark.parametrize(
    ("status", "expected"),
    [(200, "over 32 MiB; narrow"), (401, "refuses access"), (500, "cannot answer now")],
)
def test_a_huge_answer_is_not_read_to_its_end(stand_in, encoding, status, expected):
    piece = gzip.compress(b" " * MIB) if encoding == "gzip" else b" " * MIB
    server = stand_in(status, lambda: itertools.repeat(piece, 147), Content_Encoding=encoding)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=expected):
            ask(server)
        assert tracemalloc.get_traced_memory()[1] < 48 * MIB
    finally:
        tracemalloc.stop()


def test_a_huge_answer_that_unpacks_to_nothing_is_refused_too(stand_in):
    pieces = [gzip.compress(b""), *[bytes(MIB)] * 147]
    with pytest.raises(InputError, match="over 32 MiB"):
        ask(stand_in(body=lambda: pieces, Content_Encoding="gzip"))


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_an_answer_at_the_limit_is_taken(stand_in, encoding):
    def server(size):
        body = encoded(NOTHING).ljust(size)
        body = gzip.compress(body, 1) if encoding == "gzip" else body
        return stand_in(body=body, Content_Encoding=encoding, Content_Length=len(body))

    assert ask(server(32 * MIB)) == []
    with pytest.raises(InputError, match="over 32 MiB"):
        ask(server(32 * MIB + 1))


def test_a_query_with_too_large_an_answer_is_asked_in_halves(stand_in):
    def part(time):
        return [NOTHING | {"data": {"result": [{"metric": {}, "values": [[time, "1"]]}]}}]

    answers = iter([itertools.repeat(b" " * MIB, 33), part(60), part(120)])
    server = PrometheusClient(
        PrometheusAccess(stand_in(body=lambda: next(answers)).url, None, {}, ()), 60
    )
    assert [each.points for each in server.every(60, "up", 60, 120)] == [[(60, 1)], [(120, 1)]]


def test_the_timeout_is_for_the_whole_answer(stand_in):
    def trickle():
        for _ in range(100):
            time.sleep(0.01)
            yield b" "

    with pytest.raises(InputError, match="raise --timeout"):
        ask(stand_in(body=trickle), timeout=0.3)


def test_the_timeout_covers_the_headers_too(stand_in, monkeypatch):
    def trickle(handler):
        with contextlib.suppress(ConnectionError):
            for byte in b"HTTP/1.0 200 OK\r\nX: " + b"x" * 60:
                handler.wfile.write(bytes([byte]))
                time.sleep(0.01)

    monkeypatch.setattr(BaseHTTPRequestHandler, "end_headers", trickle)
    with pytest.raises(InputError, match="raise --timeout"):
        ask(stand_in(body=b""), timeout=0.3)


def test_a_report_that_exhausts_the_memory_says_so(stand_in, monkeypatch):
    monkeypatch.setattr("msgspec.json.decode", Mock(side_effect=MemoryError))
    with pytest.raises(InputError, match="does not fit into memory; narrow it"):
        report(["job", "1", "--prometheus", stand_in().url], standalone_mode=False)


def test_a_huge_file_of_authorities_is_refused(stand_in, tmp_path):
    with (tmp_path / "ca").open("w") as file:
        file.truncate(16 * MIB + 1)
    url = stand_in().url.replace("http", "https")
    assert "over 16 MiB; give a PEM file" in complaint(url, "--ca-file", tmp_path / "ca")


def test_only_the_first_warnings_are_kept(stand_in):
    answer = NOTHING | {"warnings": list(map(str, range(1000))), "isPartial": True}
    server = PrometheusClient(PrometheusAccess(stand_in(body=answer).url, None, {}, ()), 60)
    server.at("up", 0)
    assert server.warnings == ["the answer is partial", *map(str, range(19))]


def test_warnings_are_shown_once(stand_in):
    result = [{"metric": {"user": "ada"}, "value": [1, "3600"]}]
    server = stand_in(body=NOTHING | {"data": {"result": result}, "warnings": ["a store\ris down"]})
    done = run("report", "idle", "--by", "user", "--json", "--prometheus", server.url)
    assert done.stderr == "gpuwarden: the server warns: a store\\ris down\n"
    assert json.loads(done.stdout)["warnings"] == ["a store\ris down"]


def test_a_server_that_is_down_or_silent():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        assert f"cannot query {url}: Connection refused" in complaint(url)
        port.listen()
        assert "raise --timeout" in complaint(url, "--timeout", 1)


def test_bad_input_asks_nothing(stand_in):
    server = stand_in()
    url = server.url
    assert "takes no credentials" in complaint(url.replace("//", f"//ada:{SECRET}@"))
    assert "is not a URL" in complaint(url.removeprefix("http://"))
    assert "No such file" in complaint(url, "--token-file", SECRET)
    assert "line ends" in complaint(url, GPUWARDEN_PROMETHEUS_TOKEN=f"{SECRET}\nX: y")
    assert "--password-file" in complaint(url, "--username", "ada")
    assert "not NAME=VALUE" in complaint(url, "--label", 'a"}=b')
    assert "exclude each other" in complaint(url, "--json", "--csv")
    assert "NAMESPACE/NAME" in complaint(url, command=["pod", "web"])
    assert "NAMESPACE/NAME" in complaint(url, command=["pod", "a/b/c"])
    assert "out of range" in complaint(url, "--timeout", "2d")
    assert "empty" in complaint(url, command=["job", ""])
    assert "whole seconds" in complaint(url, "--step", "1.5s", command=["idle"])
    assert "shorter --step" in complaint(url, "--step", "2d", command=["idle"])
    assert server.requests == []


def test_periods():
    now = 1_800_000_000
    assert parse_period("1h30m", None, now) == (now - 5400, now)
    assert parse_period("1d", "1w", now) == (now - 8 * 86_400, now - 7 * 86_400)
    assert parse_period("1970-01-02", "1970-01-02T02:00+01:00", now) == (86_400, 90_000)
    for since in ("", "soon", "-1h", "0s", "9999-01-01", "999999999w"):
        with pytest.raises(InputError, match="--since"):
            parse_period(since, None, now)
    assert list(map(format_duration, (0, 59.6, 3601, 93_784))) == ["0s", "1m", "1h", "1d2h"]
    assert parse_period("1.5h", None, now) == (now - 5400, now)
    assert parse_period("19700102", None, now) == (86_400, now)


def test_the_other_commands_do_without_reports():
    script = "import sys, gpuwarden.cli.main, gpuwarden.agent.serve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert [name for name in loaded.split() if name.startswith(("rich", "gpuwarden.reports"))] == []
