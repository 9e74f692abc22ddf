"""Reaching the server, and what is said when that fails."""

import base64
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpuwarden.model.errors import InputError
from gpuwarden.reports.period import parse_period, spell
from rigs.agent import environment, run
from rigs.prometheus import Prometheus

SECRET = "hunter2-s3cret"
# bcrypt of SECRET, at the lowest cost.
HASH = "$2b$04$eTzIOfYQfpaKWOa5nMeMBebVeG9ixyfauCNoYRNf6ZYJGg55VSYMa"
NOTHING = {"status": "success", "data": {"resultType": "vector", "result": []}}


@pytest.fixture
def stand_in():
    """Starts servers that give one answer to everything, and keep the requests' headers."""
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
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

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


def test_a_server_that_repeats_a_secret_is_not_quoted(stand_in):
    encoded = base64.b64encode(f"ada:{SECRET}".encode()).decode()
    server = stand_in(400, {"status": "error", "error": f"bad {encoded}\n\x1b[2J{SECRET}"})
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
        ({"body": b"no gzip", "Content_Encoding": "gzip"}, "cannot query"),
        ({"status": 502, "body": b""}, "try again later"),
        ({"status": 422, "body": {"status": "error", "error": "too many samples"}}, "too large"),
    ],
)
def test_unusable_answers(stand_in, answer, expected):
    assert expected in complaint(stand_in(**answer).url)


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
    assert "is no URL" in complaint(url.removeprefix("http://"))
    assert "No such file" in complaint(url, "--token-file", SECRET)
    assert "line ends" in complaint(url, GPUWARDEN_PROMETHEUS_TOKEN=f"{SECRET}\nX: y")
    assert "--password-file" in complaint(url, "--username", "ada")
    assert "no label" in complaint(url, "--label", 'a"}=b')
    assert "exclude each other" in complaint(url, "--json", "--csv")
    assert "NAMESPACE/NAME" in complaint(url, command=["pod", "web"])
    assert "empty" in complaint(url, command=["job", ""])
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
    assert [spell(each) for each in (0, 59.6, 3601, 93_784)] == ["0s", "1m", "1h", "1d2h"]


def test_the_other_commands_do_without_reports():
    script = "import sys, gpuwarden.cli.main, gpuwarden.agent.serve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert [name for name in loaded.split() if name.startswith(("rich", "gpuwarden.reports"))] == []
