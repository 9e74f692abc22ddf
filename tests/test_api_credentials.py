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

from gpuwarden.base.errors import InputError
from gpuwarden.integrations.kubernetes import api, credentials
from gpuwarden.integrations.kubernetes.kubeconfig import credential_plugin
from gpuwarden.integrations.kubernetes.kubeconfig.files import load_agents_access
from rigs.api import FakeApi
from rigs.certificates import Authority

V1 = "client.authentication.k8s.io/v1"


class OldAuthority(Authority):
    """Like that of an older cluster, it lacks the key usage that Python 3.13 asks for."""

    def __init__(self, folder):
        self._folder = folder
        self.certificate, self._key = self._make("ca")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return OldAuthority(tmp_path_factory.mktemp("authority"))


def write_kubeconfig(folder, cluster, user):
    config = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "c", "user": user}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
    }
    (path := folder / "kubeconfig").write_text(json.dumps(config))
    return path


def shell_plugin(script):
    return {"exec": {"apiVersion": V1, "command": "sh", "args": ["-c", script]}}


@pytest.fixture
def identity(authority, monkeypatch):
    """Returns who the server takes the last client for. `prepare(port)` gives any kubeconfig."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.certificate)
    tls.load_cert_chain(*authority.issue("api"))
    tls.verify_mode = ssl.CERT_OPTIONAL
    make = ssl.create_default_context

    def as_in_python_3_13(**options):
        context = make(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)

    async def answer(request):
        peer = request.get_extra_info("peercert")
        name = peer["subject"][0][0][1] if peer else request.headers["Authorization"]
        name += request.headers.get("Impersonate-User", "")
        return web.json_response({"name": name}, status=401 if "expired" in name else 200)

    async def whoami(kubeconfig):
        async with api.connect(kubeconfig) as client:
            return (await client.get("/whoami"))["name"]

    async def ask(prepare, clients):
        server = RawTestServer(answer, host="127.0.0.1")
        await server.start_server(ssl=tls)
        async with server:
            kubeconfig = prepare(server.port)
            for _ in range(clients - 1):
                with api.ignoring(401):
                    await whoami(kubeconfig)
            return await whoami(kubeconfig)

    return lambda prepare, clients=1: asyncio.run(ask(prepare, clients))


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
def test_a_client_is_made_from_a_kubeconfig(identity, authority, tmp_path, kind):
    certificate, key = (base64.b64encode(e.read_bytes()).decode() for e in authority.issue("agent"))
    program = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "echo"}
    user, expected = {
        "certificate": ({"client-certificate-data": certificate, "client-key-data": key}, "agent"),
        "program": ({"exec": program | {"args": ['{"status": {"token": "t"}}']}}, "Bearer t"),
        "relative token file": ({"tokenFile": "bearer"}, "Bearer beside"),
    }[kind]

    def kubeconfig(port):
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.crt"}
        return write_kubeconfig(tmp_path, cluster, user)

    (tmp_path / "ca.crt").write_bytes(authority.certificate.read_bytes())
    (tmp_path / "bearer").write_text("beside\n")
    assert identity(kubeconfig) == expected


OIDC = {"auth-provider": {"name": "oidc", "config": {"id-token": "id", "refresh-token": "r"}}}
PASSWORD = {"username": "a", "password": "b"}


def old_plugin(version, script="./login", **more):
    entry = {"apiVersion": V1 + version, "command": "sh", "args": ["-c", script]}
    return {"exec": entry | more}


@pytest.mark.parametrize(
    ("more", "user", "expected"),
    [
        ({}, PASSWORD, "Basic YTpi"),
        ({}, PASSWORD | OIDC, "Basic YTpi"),
        ({}, {"token": "t"} | PASSWORD | OIDC, "Bearer t"),
        ({}, {"token": "t", "as": "viewer", "as-user-extra": {"a": ["b"]}}, "Bearer t"),
        ({}, {"tokenFile": "bearer"}, "Bearer t"),
        # Like Azure's kubelogin, it refuses to be told of this version.
        ({}, old_plugin("alpha1", '[ -z "$KUBERNETES_EXEC_INFO" ] && ./login'), "Bearer t"),
        ({}, old_plugin("beta1", command="./login", provideClusterInfo=None), "Bearer t"),
        ({"certificate-authority-data": "AAAA"}, {"token": "t"}, "Bearer t"),
    ],
)
def test_what_the_first_release_took_still_works(
    identity, authority, tmp_path, monkeypatch, more, user, expected
):
    reply = {"status": {"token": "t", "clientCertificateData": None, "clientKeyData": None}}
    (tmp_path / "login").write_text(f"#!/bin/sh\necho '{json.dumps(reply)}'\n")
    (tmp_path / "login").chmod(0o755)
    (tmp_path / "bearer").write_text("t\n")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)

    def kubeconfig(port):
        cluster = {"server": f"https://127.0.0.1:{port}"} | more
        cluster["certificate-authority"] = str(authority.certificate)
        return write_kubeconfig(tmp_path / "elsewhere", cluster, user)

    assert identity(kubeconfig) == expected


def test_the_last_entry_of_a_name_counts(tmp_path):
    path = write_kubeconfig(tmp_path, {"server": "https://127.0.0.1:1"}, {"token": "old"})
    config = json.loads(path.read_text())
    config["users"].append({"name": "c", "user": {"token": "new"}})
    path.write_text(json.dumps(config))
    assert load_agents_access(path).authorization() == "Bearer new"


def test_a_plugin_runs_again_only_once_its_credentials_are_refused(identity, authority, tmp_path):
    user = shell_plugin(f'cd {tmp_path}; echo "$KUBERNETES_EXEC_INFO" >> runs; cat $(wc -l < runs)')
    expired, valid = (
        {"clientCertificateData": certificate.read_text(), "clientKeyData": key.read_text()}
        for certificate, key in map(authority.issue, ("expired", "agent"))
    )
    tokens = [{"token": "expired"}, {"token": "expired too"}]
    for number, status in enumerate([*tokens, expired, valid], 1):
        (tmp_path / str(number)).write_text(json.dumps({"status": status}))

    def kubeconfig(port):
        cluster = {"server": f"https://127.0.0.1:{port}"}
        cluster["certificate-authority"] = str(authority.certificate)
        return write_kubeconfig(tmp_path, cluster, user)

    assert identity(kubeconfig, clients=5) == "agent"
    request = {"apiVersion": V1, "kind": "ExecCredential", "spec": {"interactive": False}}
    assert list(map(json.loads, (tmp_path / "runs").read_text().splitlines())) == [request] * 4


def test_another_server_name_is_checked(identity, authority, tmp_path):
    def kubeconfig(port):
        cluster = {"server": f"https://127.0.0.1:{port}", "tls-server-name": "other.test"}
        cluster["certificate-authority"] = str(authority.certificate)
        return write_kubeconfig(tmp_path, cluster, {"token": "t"})

    with pytest.raises(httpx2.ConnectError, match=r"not valid for 'other\.test'"):
        identity(kubeconfig)


@pytest.mark.parametrize(
    ("user", "text"),
    [
        (shell_plugin("echo no login >&2; exit 3"), "ended with status 3 (no login); run it"),
        (shell_plugin("exec sleep 60"), "gave no credentials in"),
        ({"token": "secret\nline"}, "the token is not valid in a header"),
    ],
)
def test_unusable_credentials_are_explained_and_not_shown(
    identity, tmp_path, monkeypatch, user, text
):
    if "sleep" in str(user):
        monkeypatch.setattr(credential_plugin, "AGENT_TIMEOUT", 0.05)
    with pytest.raises((InputError, ValueError)) as raised:
        identity(
            lambda port: write_kubeconfig(tmp_path, {"server": f"https://127.0.0.1:{port}"}, user)
        )
    problem = api.explain(raised.value, "")
    assert (text in problem, "secret" in problem, problem.count("; ")) == (True, False, 1)


def test_httpx_is_loaded_only_to_connect():
    check = "print(*{'httpx2'} & sys.modules.keys())"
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
