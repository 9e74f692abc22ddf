"""Faults that make a GPU unhealthy, each with its remedy."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from soak import limits
from soak.checks.fences import ONLY_DUE_RESETS, RESET_WAITS, expect_no_other_reset
from soak.checks.health import ISSUE, REPLACE_XID, RESET_XID
from soak.checks.node import RESETS
from soak.delays import WORKER, Delays
from soak.faults.node import NodeFaults
from soak.page import CheckError
from soak.truth import Fault, Gpu

# From the issue on. A reset that did not wait would take about 2 s to fence and change the GPU.
_WORK_GOES_ON = limits.AUTO_RESET_AGE + 4.0


class Repairs(NodeFaults):
    async def fatal_xid(self, gpu: Gpu, seconds: float) -> None:
        """Raise an XID that no reset cures, and clear it later."""
        self._condemn(gpu, f"xid_{REPLACE_XID}")
        await self._wait_out(seconds)
        gpu.note(time.monotonic(), issue=None)
        await self.health_clear(gpu, 0)
        gpu.note(time.monotonic(), issue="")

    async def health_clear(self, gpu: Gpu, _seconds: float) -> None:
        while True:
            began = time.monotonic()
            status, output = await self._node.command("health", "clear", gpu.index)
            if not status:
                break
            # It fails if it cannot save the health state, or if the driver still reports an issue.
            excuses = Fault.FULL_DISK, Fault.HANG, Fault.LOSS, *WORKER
            if not self._was(self._node.time.before(began, limits.VALUE), *excuses):
                raise CheckError(f"health clear {gpu.index} failed", output)

    async def auto_reset(self, gpu: Gpu, _seconds: float) -> None:
        """Make a GPU that is in use need a reset, set the clock, and then free the GPU."""
        self._workload.pod_start(gpu)
        self._workload.starts_jobs = False
        self._hide_processes(gpu)
        self._condemn(gpu, self._random.choice((f"xid_{RESET_XID}", "uncorrectable_ecc")))
        await asyncio.gather(self.clock_jump(gpu, 0), self._expect_no_change(gpu))
        expect_no_other_reset(self._node, self._checks)
        await self._await_reset(gpu)

    async def firmware_timeout(self, gpu: Gpu, _seconds: float) -> None:
        """Let one GPU hold the lock of the whole driver, until the agent resets it."""
        self._workload.starts_jobs = False
        self._workload.drain(gpu)
        # A GPU that does not answer gets the layout that the agent has last read.
        await self._node.time.sleep(limits.VALUE)
        await self.until(lambda: self._is_readable(gpu), "the GPU's faults do not end")
        with self._truth.fault_period(Fault.STALL), self._truth.fault_period(Fault.HANG, gpu):
            self._condemn(gpu, "xid_119")
            await self._await_reset(gpu)

    async def reset(self, gpu: Gpu, _seconds: float) -> None:
        began = time.monotonic()
        with self._repair(gpu):
            status, output = await self._node.command("reset", gpu.index, "--yes", "--wait", "30s")
            gpu.resets += status == 0
        self._note(f"the reset of GPU {gpu.index} ended with status {status}")
        # The agent may have yet to see a lost GPU return. The scrapes show whether that is late.
        was_lost = any(e.fault is Fault.LOSS and e.gpu is gpu for e in self._truth.periods)
        is_excused = was_lost and f"GPU {gpu.index} has lost" in output
        # Without a journal it must not go on.
        is_excused |= self._was(began, Fault.FULL_DISK) and "cannot write the journal" in output
        # Nor while it cannot tell whether a pod has come.
        is_excused |= self._was(began, Fault.KUBELET_RESTART) and "kubelet cannot tell" in output
        if status and not is_excused:
            raise CheckError(f"the reset of GPU {gpu.index} failed", output)

    def _hide_processes(self, gpu: Gpu) -> None:
        """Leave the loads without PIDs, so that the driver would not refuse a reset."""
        # Without GPM, the agent believes no activity that has no process.
        for place, device in gpu.devices.items() if gpu.model.gpm else ():
            name = str(gpu.index) if place is None else f"{gpu.index}:{place}"
            self._node.machine.load(name, device.ratio, None, device.memory)

    async def _expect_no_change(self, gpu: Gpu) -> None:
        """Watch a GPU that needs a reset and has work. A change may be undone a moment later."""
        setup = self._setup(gpu)
        await self.until(
            lambda: self._scraper.page.of_gpu(gpu.index).find(ISSUE, reason=gpu.last_issue),
            f"GPU {gpu.index} does not show {gpu.last_issue}",
        )
        began = time.monotonic()
        while self._node.time.between(began, time.monotonic()) < _WORK_GOES_ON:
            await asyncio.sleep(0.1)
            found = self._setup(gpu)
            self._checks.expect(RESET_WAITS, found == setup, f"GPU {gpu.index}", setup, found)

    async def _await_reset(self, gpu: Gpu) -> None:
        done = self._truth.resets.now[0] + 1
        with self._repair(gpu):
            gpu.note(time.monotonic(), issue=None)
            await self.until(
                lambda: self._scraper.page.node.value(RESETS, result="success") == done,
                f"GPU {gpu.index} is not reset automatically",
            )
            gpu.resets += 1
        gpu.note(time.monotonic(), issue="")

    @contextlib.contextmanager
    def _repair(self, gpu: Gpu) -> Iterator[None]:
        """Free the GPU for a reset, and then check that it is back as it was."""
        self._workload.starts_jobs = False
        self._workload.drain(gpu)
        began, setup, resets = time.monotonic(), self._setup(gpu), gpu.resets
        counted = self._truth.resets.now[0]
        gpu.note(began, is_in_repair=True)
        self._truth.resets.add((counted, counted + 1), began)
        with self._truth.fault_period(Fault.NO_WORKER, recovery=limits.WORKER_SWITCH):
            yield
        self._postpone_recoveries(began, Fault.LOSS, Fault.WORKER_SWITCH)
        expect_no_other_reset(self._node, self._checks)
        self._checks.expect(ONLY_DUE_RESETS, self._setup(gpu) == setup, setup, self._setup(gpu))
        counted += gpu.resets - resets
        self._truth.resets.add((counted, counted), time.monotonic())
        self._workload.adopt_layout(gpu)
        self._workload.starts_jobs = True

    def _condemn(self, gpu: Gpu, reason: str) -> None:
        began = time.monotonic()
        if reason == "uncorrectable_ecc":
            self._node.machine.fault(str(gpu.index), "ecc")
        elif reason == "xid_119":
            self._node.machine.fault(str(gpu.index), "gsp-timeout=1")
            self._workload.count_xid(gpu, None, 119, began)
        else:
            self._workload.raise_xid(gpu, None, int(reason.removeprefix("xid_")))
        gpu.note(began, issue=reason)
        gpu.failures, gpu.last_issue = gpu.failures + 1, reason
        self._note(f"GPU {gpu.index} has {reason}")

    def _is_readable(self, gpu: Gpu) -> bool:
        now = time.monotonic()
        return Delays(self._truth, self._node.time, now, now).is_readable(gpu, limits.VALUE)

    def _setup(self, gpu: Gpu) -> object:
        found = self._node.machine.describe()["gpus"][gpu.index]
        slices = [(each["profile"], each["start"]) for each in found["slices"]]
        return found["mig"], found["persistence"], slices
