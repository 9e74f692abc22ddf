"""The users and containers that use a GPU outside any pod or job."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gpuwarden.base.errors import InputError
from gpuwarden.base.options import Option, path, switch
from gpuwarden.base.text import quoted
from gpuwarden.integrations import Context, Environment, Integration, Parts
from gpuwarden.model.owners import HOST

_NOT_SHOWN = "the host's users and containers are not shown, since"


def _socket(given: str) -> Path:
    """Accept a path, also as DOCKER_HOST has it."""
    if "://" in (text := given.removeprefix("unix://")):
        raise InputError(f"{quoted(given)} is not a Unix socket; give a socket's path")
    return path(text)


# fmt: off
_OPTIONS = (
    Option("host-owners", None, "true", switch,
           "Name the users and containers that use a GPU outside any pod or job."),
    Option("container-runtime-socket", "PATH", None, _socket,
           "The socket of Docker or Podman, to name containers instead of showing their ids."),
)
# fmt: on


@dataclass(frozen=True)
class HostProcessIntegration(Integration):
    """Names the owners with source="host"."""

    options = _OPTIONS

    is_on: bool
    runtime_socket: Path | None
    host_root: Path
    interval: float
    is_dcgm_only: bool
    is_simulated: bool

    @classmethod
    def configure(cls, values: Mapping[str, Any], environment: Environment) -> Self:
        keys = ("host_owners", "container_runtime_socket", "host_root", "interval", "dcgm_only")
        is_on, socket, host_root, interval, is_dcgm_only = (values[key] for key in keys)
        return cls(is_on, socket, host_root, interval, is_dcgm_only, environment.is_simulated)

    def build(self, context: Context) -> Parts:
        from gpuwarden.owners.source import SourceOff

        if obstacle := self.obstacle():
            cause, remedy = obstacle
            off = SourceOff(HOST, f"{_NOT_SHOWN} {cause}", remedy, is_scheduler=False)
            return Parts(owner_sources=[off])
        from gpuwarden.integrations.host_processes.source import HostSource

        source = HostSource(self.host_root, self.runtime_socket, self.interval, context)
        return Parts(owner_sources=[source], findings=[source.findings])

    def obstacle(self) -> tuple[str, str] | None:
        """Say why no owner can be named, and what to do."""
        from gpuwarden.host.processes import HostProcesses

        if not self.is_on:
            return "that is off", "set GPUWARDEN_HOST_OWNERS=true"
        if self.is_dcgm_only:
            return "only NVML lists processes", "run the agent without --dcgm-only"
        processes = HostProcesses(self.host_root, simulated=self.is_simulated)
        if not processes.can_look_up:
            return (
                "the agent has a PID namespace of its own",
                "run it on the host, or give its container --pid=host (in a pod, hostPID)",
            )
        if not processes.sees_host_uids:
            return (
                "the agent's user namespace hides their UIDs",
                "run it on the host, or give a container of root's --userns=host",
            )
        return None
