"""The ways to authenticate to the API server, over TLS."""

import asyncio
import base64
import json
import ssl
import subprocess
import sys

import httpx2
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gpuwarden.integrations.kubernetes import api, credentials
from rigs.api import FakeApi
from rigs.certificates import Authority


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def identity(authority, monkeypatch):
    """Returns who the server takes a client for. `prepare(port)` gives its kubeconfig, or None."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.certificate)
    tls.load_cert_chain(*authority.issue("api"))
    tls.verify_mode = ssl.CERT_OPTIONAL

    async def answer(request):
        peer = request.get_extra_info("peercert")
        name = peer["subject"][0][0][1] if peer else request.headers["Authorization"]
        return web.json_response({"name": name})

    async def ask(prepare):
        server = RawTestServer(answer, host="127.0.0.1")
        await server.start_server(ssl=tls)
        async with server, api.connect(prepare(server.port)) as client:
            return (await client.get("/whoami"))["name"]

    return lambda prepare: asyncio.run(ask(prepare))


def test_the_service_account_trusts_its_authority_alone(identity, authority, tmp_path, monkeypatch):
    def in_a_pod(port):
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(port))

    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT_TOKEN", tmp_path / "token")
    (tmp_path / "token").write_text("secret\n")
    stranger = Authority(tmp_path, "ca")
    with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        identity(in_a_pod)
    stranger.certificate.write_bytes(authority.certificate.read_bytes())
    assert identity(in_a_pod) == "Bearer secret"


@pytest.mark.parametrize("kind", ["certificate", "program", "relative token file"])
def test_lightkube_makes_a_client_from_a_kubeconfig(identity, authority, tmp_path, kind):
    certificate, key = (base64.b64encode(e.read_bytes()).decode() for e in authority.issue("agent"))
    program = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "echo"}
    user, expected = {
        "certificate": ({"client-certificate-data": certificate, "client-key-data": key}, "agent"),
        "program": ({"exec": program | {"args": ['{"status": {"token": "t"}}']}}, "Bearer t"),
        "relative token file": ({"tokenFile": "bearer"}, "Bearer beside"),
    }[kind]

    def kubeconfig(port):
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.crt"}
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "c", "user": user}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        }
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
        return path

    (tmp_path / "ca.crt").write_bytes(authority.certificate.read_bytes())
    (tmp_path / "bearer").write_text("beside\n")
    assert identity(kubeconfig) == expected


def test_httpx_is_loaded_only_to_connect_and_lightkube_only_for_a_kubeconfig():
    check = "print(*sorted({'httpx2', 'lightkube'} & sys.modules.keys()))"
    code = f"import sys, {api.__name__}; {check}; import {credentials.__name__}; {check}"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\nhttpx2\n"


def test_the_first_request_imports_nothing_on_the_event_loop(tmp_path, monkeypatch):
    script = """import asyncio, pathlib, sys, threading
from gpuwarden.integrations.kubernetes import api

def note(event, arguments):
    if event == "open" and threading.current_thread() is threading.main_thread():
        print(arguments[0])

async def ask():
    sys.addaudithook(note)
    async with api.connect(pathlib.Path(sys.argv[1])) as client:
        await client.get("/version")

asyncio.run(ask())
"""
    server = FakeApi(tmp_path, monkeypatch)
    server.bodies = {"/version": {}}

    async def scenario():
        async with server.running(asyncio.Event().wait):
            command = [sys.executable, "-c", script, server.kubeconfig]
            return await asyncio.to_thread(subprocess.check_output, command, text=True)

    assert asyncio.run(scenario()) == ""


def test_clients_share_a_tls_context_until_a_file_is_rotated(tmp_path, monkeypatch):
    made, make = [], ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", lambda **e: made.append(e) or make(**e))
    path, signer = tmp_path / "kubeconfig", Authority(tmp_path)
    pair = dict(
        zip(("client-certificate", "client-key"), map(str, signer.issue("me")), strict=True)
    )
    cluster = {"server": "https://127.0.0.1:1", "certificate-authority": "ca.crt"}
    config = {"current-context": "c", "clusters": [{"name": "c", "cluster": cluster}]}
    config["contexts"] = [{"name": "c", "context": {"cluster": "c", "user": "c"}}]

    def contexts_after_a_client(**user):
        path.write_text(json.dumps(config | {"users": [{"name": "c", "user": pair | user}]}))
        asyncio.run(asyncio.run(credentials.http_client(path)).aclose())
        return len(made)

    assert [contexts_after_a_client(), contexts_after_a_client()] == [1, 1]
    signer.issue("me")
    assert [contexts_after_a_client(), contexts_after_a_client(token="new")] == [2, 3]
