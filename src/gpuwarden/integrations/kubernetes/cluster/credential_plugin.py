"""Runs a kubeconfig's `exec` plugin."""

import base64
import json
import os
import subprocess
from collections.abc import Mapping
from typing import Any

import msgspec

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief, quoted

_CLUSTER_KEYS = (
    *("server", "tls-server-name", "insecure-skip-tls-verify"),
    *("certificate-authority-data", "proxy-url"),
)
_EXTENSION = "client.authentication.k8s.io/exec"


class _Variable(msgspec.Struct):
    name: str
    value: str


class _Plugin(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None
    install_hint: str | None = None
    interactive_mode: str | None = None
    provide_cluster_info: bool = False


class _Credentials(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""


class _Reply(msgspec.Struct):
    status: _Credentials


def run_plugin(entry: object, cluster: Mapping[str, Any]) -> dict[str, str]:
    """Return the plugin's credentials, as the keys of a kubeconfig's user.

    Raises InputError, or ValueError if the entry is malformed.
    """
    plugin = msgspec.convert(entry, _Plugin)
    title = f"the credential plugin {quoted(plugin.command)}"
    is_interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    spec: dict[str, object] = {"interactive": is_interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {each.name: each.value for each in plugin.env or ()}
    try:
        # Without a deadline, and with our standard error, since it may have the user log in.
        done = subprocess.run(
            [plugin.command, *(plugin.args or ())],
            env=os.environ | variables | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except OSError as error:
        remedy = brief(" ".join((plugin.install_hint or "install it").split()), 400)
        raise InputError(f"cannot run {title}: {error.strerror}; {remedy}") from error
    if done.returncode:
        raise InputError(f"{title} ended with status {done.returncode}; log in again")
    try:
        given = msgspec.json.decode(done.stdout, type=_Reply).status
    except (ValueError, RecursionError) as error:
        raise InputError(f"{title} printed no ExecCredential; check the kubeconfig") from error
    found = {
        "token": given.token,
        "client-certificate-data": _encoded(given.client_certificate_data),
        "client-key-data": _encoded(given.client_key_data),
    }
    return {key: value for key, value in found.items() if value}


def _cluster_info(cluster: Mapping[str, Any]) -> dict[str, object]:
    info = {key: cluster[key] for key in _CLUSTER_KEYS if key in cluster}
    for each in cluster.get("extensions") or ():
        if isinstance(each, dict) and each.get("name") == _EXTENSION:
            info["config"] = each.get("extension")
    return info


def _encoded(pem: str) -> str:
    return base64.b64encode(pem.encode()).decode()
