"""One life of the agent: the real repair and health services, on the stand-ins."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from gpuwarden.agent.repairs.service import RepairService
from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.base.timeouts import up_to, wait_event
from gpuwarden.health.actions import Overrides
from gpuwarden.health.checks.driver_library import LibraryMismatchCheck
from gpuwarden.health.checks.reachability import ReachabilityCheck
from gpuwarden.health.service import Checks, HealthService, HealthSettings
from gpuwarden.health.tracker import REPAIR
from gpuwarden.model.fencing import Limit
from gpuwarden.model.selector import EVERYTHING
from gpuwarden.repair.context import Clock
from gpuwarden.repair.settings import RepairSettings
from stateful import programs
from stateful.disk import File
from stateful.gpus import Worker, span_of
from stateful.readings import Cycle, Reader

_NOWHERE = Path("/nowhere")


class _Clock(Clock):
    async def sleep(self, seconds, until=None):
        """The same as the product's, but cheaper."""
        await (super().sleep(seconds, until) if until else asyncio.sleep(seconds))


class Agent:
    def __init__(self, world):
        self._world = world
        self.started_at = self.waited_until = world.now
        self.has_kernel_lines, self.kernel_position = asyncio.Event(), 0
        # How many of the next operations kill their worker.
        self.worker_deaths = 0
        self.is_serving = self.is_stopping = False
        self._worker = None
        self.health = _health(world)
        self.reader = Reader(world, self.health)
        self.cycle = Cycle(world, _settings(world), self.health, self.reader)
        history = SimpleNamespace(take_reset=world.rules.result_is_reported)
        history.take_clearing = lambda *_: None
        launcher = SimpleNamespace(start=self._start_worker)
        self.repairs = RepairService(
            self.cycle, world.scheduler.parts(), history, launcher, _Clock()
        )
        self._spawn(self._start())

    @property
    def has_driver_open(self):
        return self.reader.is_listening or bool(self._worker and self._worker.is_open)

    @property
    def knows_its_state(self):
        health = self.health
        return (
            health.has_checked_stored_state and health.knows_all_gpus and self.repairs.knows_fences
        )

    @property
    def is_waiting_for_a_program(self):
        """Whether nvidia-smi or a hook of an earlier agent still runs, so that no GPU is read."""
        if self._world.disk.inherited:
            self.waited_until = self._world.now
        return bool(self._world.disk.inherited)

    def is_withheld(self, card):
        """Whether it shows the GPU as under repair, or as one that it could not restore."""
        return REPAIR in self.health.tracker.fences[card.gpu.uuid]

    def stage_of(self, card):
        return self.cycle.repairs.stages.get(card.gpu.uuid)

    def summary(self):
        tracker, progress = self.health.tracker, self.cycle.repairs
        issues = {
            uuid: [e.reason for e in each.issues] for uuid, each in tracker.state.gpus.items()
        }
        issues["node"] = [each.reason for each in tracker.node.issues()]
        return f"{issues}, waiting {progress.waiting}, given up {progress.given_up}"

    def lists(self, job):
        key = job.card.gpu.uuid, job.instance_id
        return any(each.key == key for each in self.cycle.snapshot.devices)

    def offers(self, card, span):
        """Whether its device plugin would hand the device out."""
        return self.repairs.knows_fences and any(
            each.healthy and not each.fenced
            for each in self.cycle.snapshot.devices
            if each.gpu is card.gpu and span_of(each.slice) == span
        )

    def ask(self, request, on_reply):
        """Send a command. `on_reply` gets None for a refusal."""

        async def answer():
            client = SimpleNamespace(say=lambda _: None, has_left=asyncio.Event())
            try:
                reply = await self.repairs.answer(request, client)
            except (ActionError, InputError) as error:
                self._world.note("command refused", error)
                reply = None
            on_reply(reply)

        self._spawn(answer())

    def stop(self):
        async def finish():
            await self.repairs.close()
            self.health.read_kernel_log(at_once=True)
            async with up_to(2):
                await self.health.save()
            self._world.loop.call_later(
                0, lambda: self._world.agent is self and self._world.kill_agent()
            )

        self.is_stopping = True
        self._spawn(finish())

    async def _start(self):
        """Start as `Agent.running` and `serving` do."""
        has_loaded = asyncio.Event()

        async def load():
            await asyncio.gather(self.health.load(), self.repairs.load())
            has_loaded.set()
            self.health.changed()

        self._spawn(load())
        await wait_event(2, has_loaded)
        self.reader.read_soon(0.5)
        health, repairs = self.health, self.repairs
        for run in (self.cycle.run, health.keep_reading, health.keep_saving):
            self._spawn(run())
        self._spawn(repairs.run())
        self._spawn(repairs.keep_fences())
        self.is_serving = True

    def _spawn(self, coroutine):
        def report(task):
            if not task.cancelled() and task.exception():
                self._world.fail_with(task.exception())

        self._world.loop.create_task(coroutine).add_done_callback(report)

    def _start_worker(self, _):
        self._worker = Worker(self._world)
        return self._worker


def _health(world):
    settings = HealthSettings(
        file=File(world.disk, "health.json"),
        boot_id=f"boot-{world.boot}",
        overrides=Overrides(),
        selector=EVERYTHING,
        host_root=None,
        reads_kernel_log=False,
        is_hidden=lambda _: False,
        read_only=False,
        wants_all_gpus=True,
    )
    checks = Checks([ReachabilityCheck()], [LibraryMismatchCheck()], [])
    health = HealthService(settings, checks, world.loop.time)
    # Of the host's files it reads only the kernel log.
    health._kernel_root = _NOWHERE if world.options.has_kernel_log else None
    return health


def _settings(world):
    options = world.options
    repair = RepairSettings(
        nvidia_smi="/site/smi",
        hooks_dir=programs.HOOKS,
        reset_wait=options.reset_wait,
        reset_timeout=30.0,
        auto_reset=options.auto_reset,
        auto_reset_limit=options.daily_limit,
        auto_reset_evict=options.evict,
        quarantine=options.quarantine,
        quarantine_limit=Limit(1),
        pause_file=File(world.disk, "paused"),
        fence_command=programs.FENCE if options.fence == "program" else None,
        verify_command=programs.VERIFY if options.verifies else None,
        verify_timeout=30.0,
        auto_reboot=options.auto_reboot,
        reboot_command=None if options.fence == "node" else programs.REBOOT,
        restore_layout=False,
        environ={},
    )
    return SimpleNamespace(
        repair=repair,
        devices=EVERYTHING,
        host_root=_NOWHERE,
        simulation=_NOWHERE,
        state_file=lambda name: File(world.disk, f"{name}.json"),
    )
