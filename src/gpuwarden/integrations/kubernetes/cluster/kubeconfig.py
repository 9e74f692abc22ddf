"""Finds a user's kubeconfig as kubectl does, and makes an HTTP client from it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx2
import msgspec

from gpuwarden import __version__
from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import brief, quoted
from gpuwarden.base.text_files import why_unreadable
from gpuwarden.base.yaml_files import parse_documents
from gpuwarden.integrations.kubernetes.cluster.authentication import authorization, tls_context

_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_TIMEOUT = httpx2.Timeout(30, connect=10)

_Entry = dict[str, Any]


class _Named(msgspec.Struct):
    name: str
    cluster: _Entry | None = None
    user: _Entry | None = None
    context: _Entry | None = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_Named] | None = None
    users: list[_Named] | None = None
    contexts: list[_Named] | None = None


class Access(msgspec.Struct, frozen=True):
    """One context of a kubeconfig, with its entries as they are written there."""

    context: str
    cluster: _Entry
    user: _Entry

    @property
    def server(self) -> str:
        return brief(self.cluster["server"])

    @property
    def extensions(self) -> dict[str, str]:
        """What each request needs, besides the client."""
        name = self.cluster.get("tls-server-name")
        return {"sni_hostname": str(name)} if name else {}

    def http_client(self) -> httpx2.Client:
        """Make a client with fresh credentials. Raises InputError."""
        try:
            user = self._credentials()
            return httpx2.Client(
                base_url=self.cluster["server"],
                verify=tls_context(self.cluster, user),
                headers=self._headers(authorization(user)),
                proxy=str(self.cluster.get("proxy-url") or "") or None,
                timeout=_TIMEOUT,
            )
        except (httpx2.InvalidURL, ImportError, OSError, TypeError, ValueError) as e:
            raise InputError(
                f"the context {quoted(self.context)} is unusable: {brief(e, 200)}; check its "
                "server, certificates and keys in the kubeconfig"
            ) from e

    def _credentials(self) -> _Entry:
        user = {key: value for key, value in self.user.items() if value}
        plugin = user.pop("exec", None)
        if plugin and not user.keys() & {"token", "tokenFile"}:
            from gpuwarden.integrations.kubernetes.cluster.credential_plugin import run_plugin

            user |= run_plugin(plugin, self.cluster)
        return user

    def _headers(self, credentials: str | None) -> list[tuple[str, str]]:
        user, headers = self.user, [("User-Agent", f"gpuwarden/{__version__}")]
        headers += [("Authorization", credentials)] if credentials else []
        if user.get("as-user-extra"):
            raise ValueError("as-user-extra is not supported")
        names = {"as": "Impersonate-User", "as-uid": "Impersonate-Uid"}
        headers += [(name, user[key]) for key, name in names.items() if user.get(key)]
        return headers + [("Impersonate-Group", each) for each in user.get("as-groups") or ()]


def load_access(given: Path | None, context: str | None, variables: Mapping[str, str]) -> Access:
    """Merge the kubeconfig files, of which the first to set a thing wins. Raises InputError."""
    files = {path: _read(path) for path in _paths(given, variables)}
    entries: dict[str, dict[str, _Entry]] = {"context": {}, "cluster": {}, "user": {}}
    for path, file in files.items():
        for kind, known in entries.items():
            for each in getattr(file, f"{kind}s") or ():
                known.setdefault(each.name, _anchored(getattr(each, kind) or {}, path.parent))

    def find(kind: str, name: object) -> _Entry:
        if not isinstance(name, str) or name not in entries[kind]:
            raise InputError(
                f"the kubeconfig has no {kind} {quoted(name)}"
                f"{did_you_mean(str(name), entries[kind])}; see 'kubectl config get-contexts'"
            )
        return entries[kind][name]

    name = context or next(filter(None, (each.current_context for each in files.values())), None)
    if not name:
        raise InputError("the kubeconfig has no current context; give --context")
    chosen = find("context", name)
    cluster = find("cluster", chosen.get("cluster"))
    if not cluster.get("server"):
        raise InputError(f"the context {quoted(name)} has no server; correct the kubeconfig")
    return Access(name, cluster, find("user", chosen["user"]) if chosen.get("user") else {})


def _paths(given: Path | None, variables: Mapping[str, str]) -> list[Path]:
    if given:
        return [_absolute(given)]
    listed = variables.get("KUBECONFIG") or "~/.kube/config"
    paths = [_absolute(each) for each in listed.split(os.pathsep) if each]
    if found := list(filter(os.path.exists, paths)):
        return found
    raise InputError(
        f"there is no kubeconfig at {brief(listed, 400)}; set KUBECONFIG, or give --kubeconfig"
    )


def _absolute(path: Path | str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)


def _read(path: Path) -> _File:
    try:
        documents = parse_documents(path.read_text("utf-8-sig"), str(path))
    except (OSError, ValueError) as error:
        raise InputError(f"{why_unreadable(path, error)}; name a kubeconfig") from error
    try:
        return msgspec.convert(documents[0], _File) if documents else _File()
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a kubeconfig ({brief(error)}); correct it") from error


def _anchored(entry: _Entry, folder: Path) -> _Entry:
    """Make an entry's paths absolute, since each is relative to the file that has it."""
    entry = entry | {key: str(folder / str(entry[key])) for key in _FILE_KEYS if entry.get(key)}
    match entry:
        case {"exec": {"command": str(command)} as plugin} if os.sep in command:
            entry["exec"] = {**plugin, "command": str(folder / command)}
    return entry
