"""All that a bug report needs. It has no environment, and none of the files with credentials."""

import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from gpuwarden import __version__
from gpuwarden.agent import logs
from gpuwarden.agent.core import Agent
from gpuwarden.model.devices import Status
from gpuwarden.model.diagnosis import Finding
from gpuwarden.model.status import NodeStatus

_LIBRARIES = ("nvidia-ml-py", "httptools", "msgspec", "grpclib", "lightkube")
# An error message can quote a server's address.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")


async def bundle_of(
    agent: Agent, status: NodeStatus, findings: Sequence[Finding]
) -> dict[str, Any]:
    cycle = agent.cycle
    system = os.uname()
    content = {
        "version": 1,
        "software": {
            "gpuwarden": __version__,
            "python": platform.python_version(),
            "kernel": f"{system.release} {system.machine}",
            **{name: _version_of(name) for name in _LIBRARIES},
        },
        "settings": cycle.settings,
        "findings": findings,
        "status": status,
        "health": agent.health.tracker.state,
        "metrics": cycle.page.body.plain.decode().splitlines(),
        "log": list(logs.RECENT),
    }
    bundle: dict[str, Any] = _without_secrets(msgspec.to_builtins(content, enc_hook=_as_text))
    hanging = {each.gpu.index for each in agent.health.tracker.boards if each.status is Status.HUNG}
    bundle["nvml"] = msgspec.to_builtins(await agent.supervisor.transcribe(frozenset(hanging)))
    return bundle


def _version_of(library: str) -> str | None:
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
