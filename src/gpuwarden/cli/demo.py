"""Sets up the simulated node of `gpuwarden serve --demo`."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from gpuwarden.agent.options import CONFIG, all_options
from gpuwarden.agent.registry import KubernetesIntegration
from gpuwarden.agent.settings import SIM_VARIABLE, Settings, load_settings
from gpuwarden.integrations import Context, Environment, Integration, Parts
from gpuwarden.model.fencing import Scope
from gpuwarden.repair.fences import Applied, Fence
from gpuwarden.sim import demo
from gpuwarden.sim.api_server import running_api_server
from gpuwarden.sim.demo_scheduler import DemoScheduler
from gpuwarden.sim.kubelet import running_kubelet
from gpuwarden.sim.machine import Machine

# With any other option, a made-up fault might drain a real node or run a site's program.
_HARMLESS_OPTIONS = {
    *("demo", "listen", "web-config-file", "web-systemd-socket", "log-format", "log-level"),
    *("interval", "counters", "strict", "names", "node-name", "host-labels", "owner-labels"),
    *("state-dir", "usage", "usage-max-age", "usage-max-mib", "owner-totals"),
}
_REPAIR_FLAGS = {
    "quarantine": "true",
    "auto-reset": "true",
    # The same GPU fails again and again.
    "auto-reset-limit": "256",
    "issue-actions": "repeat_offender=none",
}


@contextlib.contextmanager
def running_demo(
    settings: Settings, flags: Mapping[str, str], environ: Mapping[str, str]
) -> Iterator[Settings]:
    """Run the demo's node, and yield the settings of an agent on it."""
    options = (*all_options().values(), CONFIG)
    given = {each.name for each in options if each.name in flags or environ.get(each.variable)}
    obstacles = [f"--{name}" for name in sorted(given - _HARMLESS_OPTIONS)]
    obstacles += [SIM_VARIABLE] if settings.simulation else []
    with (
        tempfile.TemporaryDirectory(prefix="gpuwarden-demo-") as scratch,
        contextlib.ExitStack() as stack,
    ):
        if obstacles:
            note = f"the demo has no faults or repairs, because of {', '.join(obstacles)}"
            settings = replace(settings, warnings=(*settings.warnings, note))
            yield _start_loads(settings, Path(scratch), stack)
        else:
            flags = {
                **flags,
                **_REPAIR_FLAGS,
                "host-root": scratch,
                "state-dir": f"{scratch}/state",
            }
            own = replace(load_settings(flags, environ), socket_dir=settings.state_dir)
            yield _start_all(own, Path(scratch), stack)


def _start_loads(settings: Settings, scratch: Path, stack: contextlib.ExitStack) -> Settings:
    """Move the loads of the machine in GPUWARDEN_SIM, or else of a temporary one, and add pods."""
    machine = Machine(settings.simulation or scratch)
    if not machine.exists():
        demo.build(machine)
    stack.enter_context(demo.every_second(partial(demo.move_loads, machine)))
    kubernetes = settings.integration(KubernetesIntegration)
    if not kubernetes.settings.socket_is_configured:
        socket = _start_kubelet(scratch, partial(demo.pod_list, machine), stack)
        settings = settings.with_integration(kubernetes.with_demo_kubelet(socket))
    return replace(settings, simulation=machine.folder)


def _start_all(settings: Settings, scratch: Path, stack: contextlib.ExitStack) -> Settings:
    scheduler, kubeconfig = DemoScheduler(Machine(scratch)), scratch / "kubeconfig"
    stack.enter_context(demo.every_second(scheduler.step))
    stack.enter_context(running_api_server(kubeconfig, scheduler.pod_objects))
    socket = _start_kubelet(scratch, scheduler.pod_list, stack)
    kubernetes = settings.integration(KubernetesIntegration).with_demo_kubelet(socket, kubeconfig)
    integrations = settings.with_integration(kubernetes).integrations
    return replace(settings, simulation=scratch, integrations=(*integrations, _Demo(scheduler)))


def _start_kubelet(scratch: Path, pods: Callable[[], bytes], stack: contextlib.ExitStack) -> Path:
    async def answer() -> bytes:
        return pods()

    stack.enter_context(running_kubelet(socket := scratch / "kubelet.sock", answer))
    return socket


@dataclass(frozen=True)
class _Demo(Integration):
    scheduler: DemoScheduler

    @classmethod
    def configure(cls, values: Mapping[str, Any], environment: Environment) -> Self:
        raise TypeError("the demo is not in the registry, and has no options")

    def build(self, context: Context) -> Parts:
        return Parts(fences=[_DemoFence(self.scheduler, context)])


class _DemoFence(Fence):
    """Keeps the demo's pods off GPUs."""

    name = "demo"

    def __init__(self, scheduler: DemoScheduler, context: Context) -> None:
        self._scheduler, self._status = scheduler, context.status
        self._reason: str | None = None

    def describe(self, scope: Scope) -> str:
        return "keep the demo's new pods away"

    async def is_needed(self, scope: Scope) -> bool:
        return True

    async def check(self, scope: Scope) -> None:
        pass

    async def find(self) -> str | None:
        return self._reason

    async def apply(self, scope: Scope) -> Applied:
        before = set(self._scheduler.fenced)
        wanted = {e.uuid for e in self._status().gpus if e.uuid and scope.concerns(e.uuid)}
        self._scheduler.fenced = wanted | before if scope.is_partial else wanted
        self._reason = scope.reason
        return Applied.STANDING if wanted <= before else Applied.NEW

    async def lift(self) -> None:
        self._scheduler.fenced, self._reason = (), None
