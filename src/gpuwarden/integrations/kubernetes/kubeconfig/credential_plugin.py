"""Runs a kubeconfig's `exec` plugin, for a command or for the agent.

Both functions return the plugin's credentials, as the keys of a kubeconfig's user. They raise
InputError, or ValueError if the entry is malformed.
"""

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
AGENT_TIMEOUT = 30.0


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
    provide_cluster_info: bool | None = None

    @property
    def title(self) -> str:
        return f"the credential plugin {quoted(self.command)}"

    @property
    def words(self) -> list[str]:
        return [self.command, *(self.args or ())]

    def environment(self, cluster: Mapping[str, Any], *, is_interactive: bool) -> dict[str, str]:
        variables = os.environ | {each.name: each.value for each in self.env or ()}
        if self.api_version.endswith("/v1alpha1"):  # today's plugins refuse to be told of it
            return variables
        spec: dict[str, object] = {"interactive": is_interactive}
        if self.provide_cluster_info:
            spec["cluster"] = _cluster_info(cluster)
        request = {"apiVersion": self.api_version, "kind": "ExecCredential", "spec": spec}
        return variables | {"KUBERNETES_EXEC_INFO": json.dumps(request)}

    def cannot_run(self, error: OSError) -> InputError:
        remedy = brief(" ".join((self.install_hint or "install it").split()), 400)
        return InputError(f"cannot run {self.title}: {error.strerror}; {remedy}")


class _Credentials(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None


class _Reply(msgspec.Struct):
    status: _Credentials


def run_plugin(entry: object, cluster: Mapping[str, Any]) -> dict[str, str]:
    """Run it without a deadline, and with our standard error, since it may have the user log in."""
    plugin = msgspec.convert(entry, _Plugin)
    is_interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    try:
        done = subprocess.run(
            plugin.words,
            env=plugin.environment(cluster, is_interactive=is_interactive),
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except OSError as error:
        raise plugin.cannot_run(error) from error
    if done.returncode:
        raise InputError(f"{plugin.title} ended with status {done.returncode}; log in again")
    return _credentials_in(done.stdout, plugin)


async def run_plugin_unattended(entry: object, cluster: Mapping[str, Any]) -> dict[str, str]:
    """Run it without a terminal, and kill it after AGENT_TIMEOUT."""
    from gpuwarden.base.programs import TooMuchOutputError, run_program  # needs Linux and asyncio

    plugin, remedy = msgspec.convert(entry, _Plugin), "run it as the agent's user to see why"
    environment = plugin.environment(cluster, is_interactive=False)
    try:
        done = await run_program(plugin.words, environment, AGENT_TIMEOUT)
    except (TimeoutError, TooMuchOutputError) as error:
        text = f"{plugin.title} gave no credentials in {AGENT_TIMEOUT:g} s; {remedy}"
        raise InputError(text) from error
    except OSError as error:
        raise plugin.cannot_run(error) from error
    if done.status:
        said = f" ({brief(done.stderr, 200)})" if done.stderr else ""
        raise InputError(f"{plugin.title} ended with status {done.status}{said}; {remedy}")
    return _credentials_in(done.text, plugin)


def _credentials_in(output: bytes | str, plugin: _Plugin) -> dict[str, str]:
    try:
        given = msgspec.json.decode(output, type=_Reply).status
    except (ValueError, RecursionError) as error:
        text = f"{plugin.title} printed no ExecCredential; check the kubeconfig"
        raise InputError(text) from error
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


def _encoded(pem: str | None) -> str | None:
    return pem and base64.b64encode(pem.encode()).decode()
