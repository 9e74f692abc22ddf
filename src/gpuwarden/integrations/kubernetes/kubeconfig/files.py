"""Finds a kubeconfig as kubectl does, and chooses its context."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import brief, quoted
from gpuwarden.base.text_files import why_unreadable
from gpuwarden.base.yaml_files import parse_documents, read_yaml
from gpuwarden.integrations.kubernetes.kubeconfig.access import Access, Entry

_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_IMPERSONATION = ("as", "as-uid", "as-groups", "as-user-extra")


class _Named(msgspec.Struct):
    name: str
    cluster: Entry | None = None
    user: Entry | None = None
    context: Entry | None = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_Named] | None = None
    users: list[_Named] | None = None
    contexts: list[_Named] | None = None


def load_access(given: Path | None, context: str | None, variables: Mapping[str, str]) -> Access:
    """Read the files that kubectl would, for a command. Raises InputError."""
    return _choose({path: _read(path) for path in _paths(given, variables)}, context)


def load_agents_access(path: Path) -> Access:
    """Read the current context of one file, within the agent's limits. Raises InputError."""
    file = _convert(read_yaml(path := _absolute(path)), path)
    if not file.current_context:
        raise InputError(
            f"{path} is not a kubeconfig with a current context; set one, or give --kubeconfig "
            "the file with the agent's credentials"
        )
    _keep_first_releases_meaning(file, path.parent)
    return _choose({path: file}, None)


def _keep_first_releases_meaning(file: _File, folder: Path) -> None:
    """Change the entries that kubectl reads in another way than the first release's agent did."""

    def located(path: str) -> str:
        """Fall back on the working directory."""
        is_only_here = os.path.lexists(path) and not os.path.lexists(folder / path)
        return str(Path(path).absolute()) if is_only_here else path

    for cluster in (each.cluster for each in file.clusters or () if each.cluster):
        if cluster.get("certificate-authority"):
            cluster.pop("certificate-authority-data", None)
    for user in (each.user for each in file.users or () if each.user):
        for key in _IMPERSONATION:
            user.pop(key, None)
        match user:
            case {"tokenFile": str(path)} if path:
                user["tokenFile"] = located(path)
            case {"exec": {"command": str(command)}} if os.sep in command:
                user["exec"]["command"] = located(command)


def _choose(files: Mapping[Path, _File], context: str | None) -> Access:
    """Merge the files, of which the first to set a thing wins, and look the context up."""
    entries: dict[str, dict[str, Entry]] = {"context": {}, "cluster": {}, "user": {}}
    for path, file in files.items():
        for kind, known in entries.items():
            for each in reversed(getattr(file, f"{kind}s") or ()):  # within a file the last wins
                known.setdefault(each.name, _anchored(getattr(each, kind) or {}, path.parent))

    def find(kind: str, name: object) -> Entry:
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
    user = find("user", chosen["user"]) if chosen.get("user") else {}
    return Access(name, cluster, {key: value for key, value in user.items() if value})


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
    return _convert(documents[0] if documents else None, path)


def _convert(content: object, path: Path) -> _File:
    try:
        return _File() if content is None else msgspec.convert(content, _File)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a kubeconfig ({brief(error)}); correct it") from error


def _anchored(entry: Entry, folder: Path) -> Entry:
    """Make an entry's paths absolute, since each is relative to the file that has it."""
    entry = entry | {key: str(folder / str(entry[key])) for key in _FILE_KEYS if entry.get(key)}
    match entry:
        case {"exec": {"command": str(command)} as plugin} if os.sep in command:
            entry["exec"] = {**plugin, "command": str(folder / command)}
    return entry
