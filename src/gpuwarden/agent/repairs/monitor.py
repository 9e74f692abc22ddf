"""Gives repairs the agent's view of the GPUs, and control over its reading workers."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from gpuwarden.agent.cycle import Cycle
from gpuwarden.base.errors import ActionError
from gpuwarden.base.timeouts import up_to
from gpuwarden.driver.process import START_LIMIT
from gpuwarden.driver.supervisor import Supervisor
from gpuwarden.health import interconnect as fabric
from gpuwarden.health.tracker import REPAIR, WAITING
from gpuwarden.model.devices import Gpu
from gpuwarden.model.fencing import FenceState, Verdict
from gpuwarden.model.health import Issue
from gpuwarden.model.repairs import Stage
from gpuwarden.model.setups import Setup
from gpuwarden.model.snapshot import Device

_REBOOT, _QUARANTINE = "reboot", "quarantine"
_READ_TIMEOUT = _REFRESH_TIMEOUT = 5.0
_CYCLE_TIMEOUT = 30.0


class RepairMonitor:
    """Implements `gpuwarden.repair.context.Monitor`, which documents the methods."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._health, self._supervisor = cycle, cycle.health, cycle.driver.supervisor
        # Told of each call to `show_waiting`.
        self.on_waiting: Callable[[Collection[Gpu], str | None], None] = lambda *_: None
        self._fenced: set[str] = set()
        self._has_known_verdicts = False
        # By how much the wall clock had been set when the reset's time was taken.
        self._clock_steps_at_reset = 0.0

    @property
    def _supervisors(self) -> list[Supervisor]:
        dcgm = self._cycle.dcgm
        of_gpus = [self._supervisor, dcgm.supervisor] if dcgm else [self._supervisor]
        return of_gpus + self._cycle.entities.supervisors

    @property
    def is_stuck(self) -> bool:
        return any(each.is_stuck for each in self._supervisors)

    def gpus(self) -> Sequence[Gpu]:
        return [each.gpu for each in self._health.tracker.gpus.values()]

    def devices(self, gpu: Gpu) -> Sequence[Device]:
        selector = self._cycle.settings.devices
        found = [each for each in self._cycle.snapshot.devices if each.gpu.uuid == gpu.uuid]
        sees_slices = selector.all_slices or gpu.uuid in selector.whole_gpus
        sees_all = sees_slices or all(each.allocatable for each in found)
        return found if sees_all and selector.watches_board(gpu) else []

    def issues(self, gpu: Gpu) -> Sequence[Issue]:
        return self._health.tracker.issues_of_gpu(gpu.uuid)

    def node_issues(self) -> Sequence[Issue]:
        return self._health.node.issues()

    @property
    def knows_verdicts(self) -> bool:
        # Issues stay while the driver is down, so it only has to have been read once.
        health = self._health
        self._has_known_verdicts |= (
            health.has_checked_stored_state
            and health.knows_all_gpus
            and health.has_compared_host
            and self._cycle.snapshot.driver is not None
        )
        return self._has_known_verdicts

    def verdicts(self) -> Sequence[Verdict]:
        # From the tracker, since the last snapshot may lack the latest XID or clearing.
        health, snapshot = self._health, self._cycle.snapshot
        found = [Verdict(each) for each in health.node.issues()]
        found += [Verdict(e, gone.gpu) for gone in health.node.missing_gpus() for e in gone.issues]
        for each in snapshot.devices:
            if not each.gpu.uuid:
                found += [Verdict(issue, each.gpu) for issue in each.issues]
        for gpu in self.gpus():
            if issues := self.issues(gpu):
                found += self._verdicts_of(gpu, issues)
        return [each for each in found if each.issue.action.is_fatal]

    def _verdicts_of(self, gpu: Gpu, issues: Sequence[Issue]) -> Iterator[Verdict]:
        """Give an issue to the slices that have it as their own, or else to the whole GPU."""
        devices = (each for each in self._cycle.snapshot.devices if each.gpu.uuid == gpu.uuid)
        judged = [self._health.tracker.with_health(each) for each in devices]
        for issue in issues:
            # The GPU's own device has it too if it came from a slice that is gone.
            parts = [
                device.slice
                for device in judged
                if any(e.reason == issue.reason and not e.inherited for e in device.issues)
            ]
            yield from (Verdict(issue, gpu, part) for part in parts or [None])

    @property
    def withdraws_devices(self) -> bool:
        return any(each.hands_out_devices for each in self._cycle.outputs.all)

    @property
    def watches_all(self) -> bool:
        selector = self._cycle.settings.devices
        return selector.all_boards and selector.all_slices

    def has_joined_fabric(self, gpu: Gpu) -> bool | None:
        state = self._health.tracker.gpus.get(gpu.uuid)
        status = state.values.get(fabric.FABRIC_STATUS) if state and not state.partitioned else None
        is_outside = status in (fabric.NOT_STARTED, fabric.IN_PROGRESS, fabric.FAILED)
        return True if status == fabric.JOINED else False if is_outside else None

    def saved_setup(self, gpu: Gpu) -> Setup | None:
        return self._health.tracker.health_of(gpu.uuid).setup

    def hold(self) -> None:
        """Begin to close the driver, and do without it until `resume`."""
        self._cycle.entities.is_held = True
        for each in self._supervisors:
            each.hold()

    async def release(self) -> None:
        self.hold()
        await self._supervisor.release()
        if (dcgm := self._cycle.dcgm) and dcgm.has_started:
            await dcgm.supervisor.release()
        for each in self._cycle.entities.supervisors:
            await each.release()

    def resume(self) -> None:
        for gpu_uuid in self._cycle.repairs.stages:
            self._cycle.call_again(gpu_uuid)
        self._cycle.entities.is_held = False
        for each in self._supervisors:
            each.resume()

    async def read_now(self, gpus: Collection[Gpu]) -> None:
        asked = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_LIMIT):
                while self._supervisor.is_resuming:
                    await self._cycle.next_snapshot()
            async with asyncio.timeout(_READ_TIMEOUT):
                while unread := [
                    g for g in gpus if any(e.read_from < asked for e in self.devices(g))
                ]:
                    self._supervisor.read_now([gpu.uuid for gpu in unread])
                    async with up_to(0.5):
                        await self._cycle.next_snapshot()

    async def call_again(self, gpu: Gpu) -> None:
        """Read a GPU that was left alone because its calls timed out."""
        if self._cycle.call_again(gpu.uuid):
            await self.read_now([gpu])

    async def refresh_owners(self) -> None:
        # First a cycle, so that a fence is in force before the sources are asked.
        await self._fresh_snapshot()
        await self._cycle.owners.refresh(_REFRESH_TIMEOUT)
        await self._fresh_snapshot()

    async def doubts(self, devices: Sequence[Device]) -> Sequence[str]:
        return await self._cycle.owners.doubts(devices, self._cycle.snapshot)

    def mark_reset_time(self) -> float:
        self._health.read_kernel_log(at_once=True)
        moment, self._clock_steps_at_reset = self._health.wall(), self._health.clock_steps
        return moment

    def faults_since(self, gpu: Gpu, moment: float) -> Sequence[str]:
        self._health.read_kernel_log(at_once=True)
        moment += self._health.clock_steps - self._clock_steps_at_reset
        return [f"XID {code}" for code in self._health.tracker.fatal_xids(gpu.uuid, moment)]

    async def add_issue(self, gpu: Gpu, issue: Issue) -> None:
        self._health.add_issue(gpu.uuid, issue)
        await self._health.save()  # before the journal's entry ends, or a crash would lose both

    async def clear_health(self, gpu: Gpu, reset_at: float, *cured: str) -> None:
        self._health.tracker.remove_issues(gpu.uuid, cured)
        reset_at += self._health.clock_steps - self._clock_steps_at_reset
        await self._health.clear(gpu.uuid, reset_at=reset_at)

    def show(self, stages: Mapping[str, Stage], fenced: Collection[str]) -> None:
        self._cycle.repairs.stages = dict(stages)
        for uuid in self._fenced - set(fenced):
            self._health.lift_fence(uuid, REPAIR)
        for uuid in fenced:
            self._health.fence(uuid, REPAIR)
        self._fenced = set(fenced)
        self._health.changed()

    def show_waiting(
        self, gpus: Collection[Gpu], obstacle: str | None, *, is_fenced: bool = True
    ) -> None:
        self.on_waiting(gpus, obstacle)
        waiting = self._cycle.repairs.waiting
        for gpu in gpus:
            if waiting.pop(gpu.uuid, None) != obstacle:
                self._health.changed()
            if obstacle:
                waiting[gpu.uuid] = obstacle
            self._set_fence(gpu, WAITING, is_on=obstacle is not None and is_fenced)

    def show_reboot_waiting(self, obstacle: str | None) -> None:
        self._cycle.repairs.reboot_waiting = obstacle
        self._health.changed()

    def withhold_slices(self, gpus: Collection[Gpu]) -> None:
        for gpu in self.gpus():
            devices = self._cycle.snapshot.devices if gpu in gpus else ()
            is_on = any(e.gpu == gpu and e.slice and e.healthy for e in devices)
            self._set_fence(gpu, _QUARANTINE, is_on=is_on)

    def withhold_all(self, *, is_on: bool) -> None:
        for gpu in self.gpus():
            self._set_fence(gpu, _REBOOT, is_on=is_on)

    def _set_fence(self, gpu: Gpu, holder: str, *, is_on: bool) -> None:
        if is_on != (holder in self._health.tracker.fences[gpu.uuid]):
            (self._health.fence if is_on else self._health.lift_fence)(gpu.uuid, holder)

    def show_fences(self, state: FenceState) -> None:
        self._cycle.repairs.fences = state
        self._health.changed()

    async def _fresh_snapshot(self) -> None:
        try:
            async with asyncio.timeout(_CYCLE_TIMEOUT):
                for _ in range(2):  # the first may have been under way
                    self._health.changed()
                    await self._cycle.next_snapshot()
        except TimeoutError as error:
            raise ActionError("the agent cannot tell who holds the GPUs; see its log") from error
