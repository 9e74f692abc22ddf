"""The node: a simulated machine, its files, its cluster and the installed agent."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from pathlib import Path

from gpuwarden.sim.machine import Machine
from rigs.agent import COMMAND, Agent, environment
from soak import limits
from soak.cluster import ApiServer, Kubelet
from soak.isolation import small_disk
from soak.run_clock import RunClock
from soak.truth import Gpu, Truth
from soak.wall_clock import WallClock

MEMORY, POWER = "DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_POWER_USAGE"
ACTIVITY, LAST_XID = "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_DEV_XID_ERRORS"
MARKERS = ("DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_SM_CLOCK", "DCGM_FI_DEV_MEM_CLOCK")
_FIELDS = (
    *(f"{name}, gauge" for name in (MEMORY, POWER, ACTIVITY, LAST_XID)),
    "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL, gauge",
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION, counter",
)


class Node:
    agent: Agent

    def __init__(self, folder: Path) -> None:
        self.folder, self.state_dir = folder, folder / "state"
        self.machine = Machine(folder / "machine")
        self.machine.max_events = 40  # so that the simulation does not grow
        self.machine.create("h100*5,b200,a100,t4")
        self.truth = Truth(self.machine.describe())
        self.kubelet = Kubelet(folder / "kubelet.sock", self.truth.pods)
        self.api = ApiServer(folder / "kubeconfig")
        self.clock, self.time = WallClock(folder), RunClock()
        self._counters, self._kernel_log = folder / "counters.csv", folder / "host/dev/kmsg"
        self._kernel_log.parent.mkdir(parents=True)
        self._kernel_log.touch()
        self._positions = itertools.count()
        self._variables = {
            "GPUWARDEN_SIM": self.machine.folder,
            "GPUWARDEN_STATE_DIR": self.state_dir,
            "GPUWARDEN_HOST_ROOT": folder / "host",
        }
        self.write_counters(MARKERS[0])

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(small_disk(self.state_dir))
            await stack.enter_async_context(self.api.running())
            await self.kubelet.start()
            stack.push_async_callback(self.kubelet.stop)
            self.agent = Agent(
                self.folder,
                *("--counters", self._counters, "--kubeconfig", self.api.kubeconfig),
                *("--kubelet-socket", self.kubelet.socket, "--slurm", "off", "--dcgm", "off"),
                *("--node-events", "--node-condition"),
                GPUWARDEN_INTERVAL=limits.INTERVAL,
                NODE_NAME="node",
                **self._variables | self.clock.variables,
            )
            stack.push_async_callback(asyncio.to_thread, self.agent.stop)
            yield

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

    def log_xid(self, gpu: Gpu, gi: int | None, code: int) -> None:
        place = gpu.bus_id[4:-2].lower() + ("" if gi is None else f" GPU-I:{gi:02} GPU-CI:00")
        with self._kernel_log.open("a") as log:
            log.write(f"4,{next(self._positions)},0,-;NVRM: Xid (PCI:{place}): {code}, soak\n")
