"""The node: a simulated machine, its files, its cluster and the installed agent."""

import asyncio
import contextlib
import json
import os
import signal
import time
from collections.abc import AsyncIterator
from pathlib import Path

from gpuwarden.sim.machine import Machine
from rigs.agent import COMMAND, TIMEOUT, Agent, environment
from rigs.certificates import Authority
from soak import limits
from soak.cluster import ApiServer, Kubelet
from soak.isolation import small_disk
from soak.preload import Preload
from soak.run_clock import RunClock
from soak.slurm import NODE_NAME, Slurm
from soak.truth import SLURM_GPUS, Truth

MEMORY, POWER = "DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_POWER_USAGE"
ACTIVITY, LAST_XID = "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_DEV_XID_ERRORS"
MARKERS = ("DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_SM_CLOCK", "DCGM_FI_DEV_MEM_CLOCK")
_FIELDS = (
    *(f"{name}, gauge" for name in (MEMORY, POWER, ACTIVITY, LAST_XID)),
    "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL, gauge",
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION, counter",
)
# The network namespace is our own, so the port is free.
_ADDRESS = "127.0.0.1:9400"
URL = f"https://{_ADDRESS}/metrics"


class Node:
    def __init__(self, folder: Path) -> None:
        self.folder, self.state_dir = folder, folder / "state"
        self.machine = Machine(folder / "machine")
        self.machine.max_events = 40  # so that the simulation does not grow
        # So old that the links and the fabric are judged from the start.
        self.machine.create("h100*5,b200,a100,t4", dcgm=True, age=600)
        self.truth = Truth(self.machine.describe())
        self.kubelet = Kubelet(folder / "kubelet" / "kubelet.sock", self.truth.pods)
        self.api = ApiServer(folder)
        gpus, offset = self.truth.gpus[:SLURM_GPUS], self.truth.clock_offset
        self.slurm = Slurm(self.machine.folder, folder / "slurm", gpus, offset)
        self.preload, self.time = Preload(folder), RunClock()
        self.agents: list[Agent] = []
        self._counters, self._web_config = folder / "counters.csv", folder / "web.yaml"
        self.authority = Authority(folder)
        certificate, key = self.authority.issue("agent")
        files = {"cert_file": str(certificate), "key_file": str(key)}
        self._web_config.write_text(json.dumps({"tls_server_config": files}))
        self._variables = {
            "GPUWARDEN_SIM": self.machine.folder,
            "GPUWARDEN_STATE_DIR": self.state_dir,
            "GPUWARDEN_HOST_ROOT": self.machine.folder,
        }
        self.write_counters(MARKERS[0])

    @property
    def agent(self) -> Agent:
        return self.agents[-1]

    @property
    def fences(self) -> tuple[str, list[str]]:
        """The reason of Slurm's drain, and the node's taints."""
        return self.slurm.drain, self.api.taints

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(small_disk(self.state_dir))
            await stack.enter_async_context(self.api.running(asyncio.Event().wait))
            await self.kubelet.start()
            stack.push_async_callback(self.kubelet.stop)
            try:
                yield
            finally:
                await self.stop_agent(signal.SIGKILL)

    def start_agent(self) -> None:
        (folder := self.folder / f"agent-{len(self.agents) + 1}").mkdir()
        agent = Agent(
            folder,
            *("--listen", _ADDRESS, "--web-config-file", self._web_config),
            *("--counters", self._counters, "--kubeconfig", self.api.kubeconfig),
            *("--kubelet-socket", self.kubelet.socket),
            *("--slurm", "on", "--slurm-bin", self.slurm.programs),
            *("--device-plugin", "--device-plugin-dir", self.kubelet.plugins.folder),
            # The simulated library takes any address for its own engine.
            *("--dcgm", "on", "--dcgm-engine", self.folder / "dcgm.sock"),
            *("--quarantine", "--auto-reset", "--auto-reset-limit", 100),
            *("--node-events", "--node-condition"),
            GPUWARDEN_INTERVAL=limits.INTERVAL,
            NODE_NAME=NODE_NAME,
            **self._variables | self.preload.variables,
        )
        self.agents.append(agent)

    async def stop_agent(self, number: int) -> int:
        """Send the agent a signal, and return its exit status."""
        self.agent.process.send_signal(number)
        status = await asyncio.to_thread(self.agent.process.wait, TIMEOUT)
        self.kubelet.plugins.health.clear()
        return status

    def workers(self) -> dict[int, bool]:
        """Return the workers' PIDs, oldest first, and whether each has NVML open."""
        found = {}
        with contextlib.suppress(OSError):  # there is no agent
            for pid in self.agent.children():
                with contextlib.suppress(OSError):  # it has just ended
                    if "driver.worker" in Path(f"/proc/{pid}/cmdline").read_text():
                        files = map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())
                        found[pid] = any("/dev/nvidia" in each for each in files)
        return found

    def worker(self) -> list[int]:
        """Return the PID of the worker that reads NVML, if there is one."""
        return [pid for pid, has_nvml in self.workers().items() if has_nvml][:1]

    async def command(self, *arguments: object) -> tuple[int | None, str]:
        process = await asyncio.create_subprocess_exec(
            COMMAND,
            *map(str, arguments),
            env=environment(**self._variables),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await process.communicate()
        return process.returncode, output.decode()

    def write_counters(self, marker: str | None) -> None:
        """Write a counters file with the field `marker`, or with None one that is invalid."""
        began, draft = time.monotonic(), self._counters.with_suffix(".new")
        draft.write_text("\n".join((*_FIELDS, f"{marker}, gauge")) if marker else "no, field")
        draft.replace(self._counters)
        if marker:
            self.truth.marker.add(marker, began)
