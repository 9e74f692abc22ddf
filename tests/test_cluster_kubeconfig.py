"""How `gpuwarden cluster` finds its cluster and its credentials."""

import base64
import http.server
import json
import socket
import ssl
import threading

import pytest

from gpuwarden.integrations.kubernetes import KubernetesIntegration
from rigs.agent import run
from rigs.certificates import Authority


def write_config(path, cluster, user, name="c"):
    config = {"current-context": name, "clusters": [{"name": name, "cluster": cluster}]}
    config["users"] = [{"name": name, "user": user}]
    config["contexts"] = [{"name": name, "context": {"cluster": name, "user": name}}]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config))
    return path


def plugin(folder, body):
    (folder / "login").write_text(f"#!/bin/sh\ncd {folder}\n{body}\n")
    (folder / "login").chmod(0o755)
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "./login"}}


def test_several_files_are_merged_and_the_first_wins(fleet, tmp_path):
    first = tmp_path / "first"
    first.write_text(
        "current-context: mixed\nclusters: null\n"
        "contexts: [{name: mixed, context: {cluster: far, user: far}}]"
    )
    second = write_config(tmp_path / "b/config", {"server": fleet.url}, {"tokenFile": "t"}, "far")
    second.with_name("t").write_text("first\n")
    third = write_config(tmp_path / "third", {"server": fleet.url}, {"token": "wrong"}, "far")
    listed = f"{first}::{tmp_path / 'absent'}:{second}:{third}"
    assert "in the context mixed" in fleet.run("status", KUBECONFIG=listed).stdout
    for args in (("--context", "far", "status"), ("status", "--context", "far")):
        assert "in the context far" in fleet.run(*args, KUBECONFIG=listed).stdout
    done = fleet.run("status", "--kubeconfig", third, KUBECONFIG=listed)
    assert (done.returncode, "does not accept the credentials" in done.stderr) == (2, True)


def test_the_default_is_in_the_home_folder(fleet, tmp_path):
    assert "no kubeconfig at ~/.kube/config" in run("cluster", "status", HOME=tmp_path).stderr
    user = {"token": "first", "as": "oncall", "as-groups": ["a", "b"]}
    write_config(tmp_path / ".kube/config", {"server": fleet.url}, user)
    assert run("cluster", "status", HOME=tmp_path).returncode == 0
    assert fleet.headers["Impersonate-User"] == "oncall"
    assert fleet.headers.getall("Impersonate-Group") == ["a", "b"]


def test_a_plugin_is_run_again_when_its_token_expires(fleet, tmp_path, capfd):
    body = 'echo "$KUBERNETES_EXEC_INFO" > info; echo "open the browser" >&2; cat reply'
    path = write_config(tmp_path / "config", {"server": fleet.url}, plugin(tmp_path, body))
    (tmp_path / "reply").write_text('{"status": {"token": "first"}}')
    with KubernetesIntegration.open_fleet(path, None) as client:
        assert client.nodes("") == client.nodes("") == []
        fleet.token = "second"
        (tmp_path / "reply").write_text('{"status": {"token": "second"}}')
        assert client.nodes("") == []
    assert capfd.readouterr().err == "open the browser\n" * 2
    assert json.loads((tmp_path / "info").read_text())["kind"] == "ExecCredential"


class EmptyList(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path.startswith("/api/v1/nodes") else 404)
        self.end_headers()
        self.wfile.write(b'{"items": []}')


def test_a_plugins_certificate_and_another_server_name_are_used(tmp_path):
    authority = Authority(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.certificate)
    tls.load_cert_chain(*authority.issue("server", "DNS:api.test"))
    tls.verify_mode = ssl.CERT_REQUIRED
    certificate, key = (each.read_text() for each in authority.issue("user"))
    reply = {"status": {"clientCertificateData": certificate, "clientKeyData": key}}
    (tmp_path / "reply").write_text(json.dumps(reply))
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyList) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cluster = {"server": f"https://127.0.0.1:{server.server_port}"}
        cluster["certificate-authority"] = "ca.crt"

        def status(**more):
            path = write_config(tmp_path / "config", cluster | more, plugin(tmp_path, "cat reply"))
            return run("cluster", "status", KUBECONFIG=path, no_proxy="127.0.0.1")

        without, with_name = status(), status(**{"tls-server-name": "api.test"})
        cluster.pop("certificate-authority")
        unchecked, untrusted = status(**{"insecure-skip-tls-verify": True}), status()
        data = base64.b64encode(authority.certificate.read_bytes()).decode()
        inline = status(**{"certificate-authority-data": data, "tls-server-name": "api.test"})
        server.shutdown()
    assert [each.returncode for each in (unchecked, untrusted, inline)] == [0, 2, 0]
    assert (without.returncode, "certificate" in without.stderr) == (2, True)
    assert with_name.returncode == 0, with_name.stderr


@pytest.mark.parametrize(
    ("cluster", "user", "text"),
    [
        ({"server": ""}, {}, "has no server"),
        ({"certificate-authority": "absent"}, {}, "the context 'c' is unusable"),
        ({"certificate-authority-data": "AAAA"}, {}, "the context 'c' is unusable"),
        ({"proxy-url": 7}, {}, "the context 'c' is unusable"),
        ({}, {"client-certificate-data": 7}, "the context 'c' is unusable"),
        ({}, {"tokenFile": "absent"}, "cannot read the token"),
        ({}, {"token": "secret\nline"}, "not valid in a header"),
        ({}, {"token": "secret\u00e9"}, "is unusable"),
        ({}, {"auth-provider": {"name": "gcp"}}, "has stored no id-token"),
        ({}, {"exec": {"apiVersion": "v", "command": "./no", "installHint": "get it"}}, "; get it"),
        ({}, {"exec": {"apiVersion": "v", "command": "false"}}, "ended with status 1"),
        ({}, {"exec": {"apiVersion": "v", "command": "true"}}, "printed no ExecCredential"),
        ({}, {"exec": 7}, "is unusable"),
    ],
)
def test_unusable_credentials_get_one_clear_line(fleet, tmp_path, cluster, user, text):
    path = write_config(tmp_path / "config", {"server": fleet.url} | cluster, user)
    done = fleet.run("status", KUBECONFIG=path)
    assert (done.returncode, done.stderr.count("\n"), text in done.stderr) == (2, 1, True), done
    assert "secret" not in done.stderr


def test_a_wrong_context_file_right_or_server_is_named(fleet, tmp_path):
    assert "no context 'cc' (did you mean c?)" in fleet.run("status", "--context", "cc").stderr
    assert "it is empty" in fleet.run("status", "--context", "").stderr
    (tmp_path / "list").write_text("[1]")
    assert "is not a kubeconfig" in fleet.run("status", KUBECONFIG=tmp_path / "list").stderr
    fleet.refuses = lambda method, path: 403
    assert "ask for list on nodes" in fleet.run("status").stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = {"server": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        done = fleet.run("status", KUBECONFIG=write_config(tmp_path / "config", server, {}))
    assert (done.returncode, "cannot reach the API server at" in done.stderr) == (2, True)


def test_a_proxy_and_a_stored_id_token_are_used(fleet, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cluster = {"server": f"http://127.0.0.1:{closed.getsockname()[1]}", "proxy-url": fleet.url}
        user = {"auth-provider": {"name": "oidc", "config": {"id-token": "first"}}}
        done = fleet.run("status", KUBECONFIG=write_config(tmp_path / "config", cluster, user))
    assert (done.returncode, fleet.requests[0]) == (0, ("GET", "/api/v1/nodes")), done.stderr
