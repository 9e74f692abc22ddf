"""Collects what a bug report needs, without environment variables or files with credentials."""

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from gpuwarden import __version__
from gpuwarden.agent import logs
from gpuwarden.agent.view import AgentView
from gpuwarden.model.diagnosis import Finding

_LIBRARIES = ("nvidia-ml-py", "aiohttp", "msgspec", "grpclib", "httpx2")
# An error message can quote a server's address.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")


async def bundle_of(view: AgentView, findings: Sequence[Finding]) -> dict[str, Any]:
    """Make the bundle as JSON values. A second worker records its NVML calls for it."""
    system = os.uname()
    content = {
        "version": 1,
        "software": {
            "gpuwarden": __version__,
            "python": platform.python_version(),
            "kernel": f"{system.release} {system.machine}",
            **{name: _version_of(name) for name in _LIBRARIES},
        },
        "settings": view.settings,
        "findings": findings,
        "status": view.status,
        "health": view.health,
        "metrics": view.page.body.plain.decode().splitlines(),
        "log": list(logs.RECENT),
    }
    bundle: dict[str, Any] = _without_secrets(msgspec.to_builtins(content, enc_hook=_as_text))
    bundle["nvml"] = msgspec.to_builtins(await view.trace_calls())
    return bundle


def _version_of(library: str) -> str | None:
    from importlib import metadata  # it takes 0.5 MiB, and most agents never make a bundle

    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _as_text(value: object) -> object:
    if isinstance(value, re.Pattern):
        return value.pattern
    return str(value) if isinstance(value, Path) else type(value).__name__


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _without_secrets(each) for key, each in value.items() if key != "environ"}
    if isinstance(value, list | tuple):
        return [_without_secrets(each) for each in value]
    return _CREDENTIALS.sub("...", value) if isinstance(value, str) else value
