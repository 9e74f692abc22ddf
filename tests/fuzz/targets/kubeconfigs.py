"""The kubeconfigs of `gpuwarden cluster` and the agent. No program runs, and no request is sent."""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx2

from fuzz.parser import MIB, ROOT, Parser, refused, saved
from gpuwarden.base import programs
from gpuwarden.base.errors import InputError
from gpuwarden.integrations.kubernetes import api, credentials
from gpuwarden.integrations.kubernetes.kubeconfig import credential_plugin
from gpuwarden.integrations.kubernetes.kubeconfig import files as kubeconfig

_AUTHORITY = ROOT / "tests/rigs/unused_authority.crt"
os.environ["SSL_CERT_FILE"] = str(_AUTHORITY)  # the system's bundle is slow to parse
_REPLY = b'{"kind":"ExecCredential","status":{"token":"a","clientKeyData":""}}'
_plugin = SimpleNamespace(returncode=0, stdout=_REPLY)
credential_plugin.subprocess = SimpleNamespace(run=lambda *_, **__: _plugin, DEVNULL=0, PIPE=0)
_anchored_anywhere = kubeconfig._anchored
_loop = asyncio.new_event_loop()


async def _run_nothing(*_: object) -> programs.ProgramOutput:
    return programs.ProgramOutput(0, _REPLY.decode(), "")


def _anchored_in_scratch(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Never read a file of this machine that a made-up entry names."""
    entry = _anchored_anywhere(entry, folder)
    return entry | {key: str(folder / "file") for key in kubeconfig._FILE_KEYS if entry.get(key)}


kubeconfig._anchored, programs.run_program = _anchored_in_scratch, _run_nothing


def _connects(config: bytes, reply: bytes) -> bool:
    _plugin.stdout = reply
    saved("file", _AUTHORITY.read_bytes())
    try:
        access = kubeconfig.load_access(saved("config", config), None, {})
        with access.http_client() as client:
            client.build_request("GET", "/api/v1/nodes", extensions=access.extensions)
    except InputError as error:
        return refused(error)
    return True


def config_file(data: bytes) -> bool:
    return _connects(data, _REPLY)


def agents_file(data: bytes) -> bool:
    saved("file", _AUTHORITY.read_bytes())
    try:
        _loop.run_until_complete(credentials.http_client(saved("config", data)))
    except (InputError, httpx2.InvalidURL, ImportError, OSError, TypeError, ValueError) as error:
        return refused(api.explain(error, ""))
    return True


def plugin_output(data: bytes) -> bool:
    return _connects(_config(_EXEC).encode(), data)


def _config(user: str, cluster: str = "insecure-skip-tls-verify: true") -> str:
    return (
        "current-context: a\ncontexts: [{name: a, context: {cluster: b, user: c}}]\n"
        f"clusters: [{{name: b, cluster: {{server: 'https://127.0.0.1:1', {cluster}}}}}]\n"
        f"users: [{{name: c, user: {{{user}}}}}]\n"
    )


_EXEC = (
    "exec: {apiVersion: v1, command: ./login, args: [a], env: [{name: A, value: b}], "
    "provideClusterInfo: true}"
)
_SEEDS = (
    _config("token: a, as: b, as-uid: c, as-groups: [d]", "certificate-authority: file"),
    _config("username: a, password: b", "proxy-url: 'http://127.0.0.1:1', tls-server-name: a"),
    _config("auth-provider: {config: {id-token: a}}"),
    _config("client-certificate-data: YQ==, client-key-data: YQ==, tokenFile: file"),
    _config(_EXEC, "extensions: [{name: client.authentication.k8s.io/exec, extension: {a: 1}}]"),
)
PARSERS = [
    Parser(config_file, _SEEDS, 4 * MIB),
    Parser(plugin_output, [_REPLY], MIB),
    Parser(agents_file, _SEEDS, MIB),
]
