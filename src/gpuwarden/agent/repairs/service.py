"""Builds the parts of repairs, runs their loops, and passes the commands on to them."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from gpuwarden.agent.cycle import Cycle
from gpuwarden.agent.repairs.clearing import clear_health
from gpuwarden.agent.repairs.code_check import CodeCheck
from gpuwarden.agent.repairs.layout_memory import LayoutMemory
from gpuwarden.agent.repairs.layouts import show_layouts
from gpuwarden.agent.repairs.monitor import RepairMonitor
from gpuwarden.agent.repairs.recovery import POLL_PERIOD, Recovery
from gpuwarden.agent.settings import Settings
from gpuwarden.base.errors import ActionError
from gpuwarden.base.timeouts import up_to, wait_event
from gpuwarden.driver.process import ChangeWorker, Launcher
from gpuwarden.health.history_service import HistoryService
from gpuwarden.integrations import Parts
from gpuwarden.model import control
from gpuwarden.model.addresses import find_gpu
from gpuwarden.model.devices import Gpu
from gpuwarden.model.output import Output, RepairsOutput
from gpuwarden.model.repairs import Result
from gpuwarden.model.snapshot import SourceStatus
from gpuwarden.model.tracking import STOPPING
from gpuwarden.repair.admission import Admission
from gpuwarden.repair.auto_reboot import AutoReboot
from gpuwarden.repair.automatic import AutoReset
from gpuwarden.repair.context import Clock, RepairContext, Requester
from gpuwarden.repair.fence_keeper import FenceKeeper
from gpuwarden.repair.journal import BusyError, Journal
from gpuwarden.repair.procedure import Procedure
from gpuwarden.repair.procedures.mig_layout import MigLayoutProcedure
from gpuwarden.repair.procedures.reset import ResetProcedure
from gpuwarden.repair.program_fence import ProgramFence
from gpuwarden.repair.runner import RepairRunner
from gpuwarden.repair.site_programs import PauseFile, ProgramRebooter

if TYPE_CHECKING:
    from gpuwarden.agent.repairs.layout_restorer import LayoutRestorer
    from gpuwarden.agent.repairs.queue import TrackedRepairs

log = logging.getLogger(__name__)

# This is within the usual grace period of a container. The next start finishes what is left.
CLOSING_TIMEOUT = 25.0
_SAVE_RETRY = _LAST_SAVE_TIMEOUT = 2.0
_PLANNING_TIMEOUT = 20.0


class RepairService:
    """The agent's repairs. An agent that serves only one command calls neither `load` nor `run`."""

    def __init__(
        self, cycle: Cycle, parts: Parts, history: HistoryService, launcher: Launcher, clock: Clock
    ) -> None:
        self._history = history
        self._cycle, self._health, self._clock = cycle, cycle.health, clock
        settings = cycle.settings
        self._journal = Journal(settings.state_file("repair"), cycle.health.boot_id)
        self._monitor = RepairMonitor(cycle)
        site = _site_parts(settings, clock)
        self._context = context = RepairContext(
            settings.repair,
            settings.host_root,
            settings.simulation,
            clock,
            self._journal,
            ChangeWorker(launcher),
            self._monitor,
            (*parts.fences, *site.fences),
            parts.evictors,
            parts.mig_guards,
            parts.caveats,
            parts.managed_clients,
        )
        switches = (*site.pause_switches, *parts.pause_switches)
        admission = Admission(settings.repair, parts.limiters, switches)
        self._keeper = keeper = FenceKeeper(context, admission)
        self._queue: TrackedRepairs | None = None
        self._restorer: LayoutRestorer | None = None
        self._layouts = LayoutMemory(settings.state_file("layouts"), cycle.health.boot_id)
        procedures: list[Procedure[Any]] = [
            ResetProcedure(self._count_reset),
            MigLayoutProcedure(self._layouts.record),
            *parts.procedures,
        ]
        self._code_check = CodeCheck(clock)
        self._runner = runner = RepairRunner(context, procedures, keeper, self._code_check)
        runner.observers.append(self._layouts)
        self._recovery = Recovery(context, self._monitor, cycle.health, runner, keeper.needs)
        self._automatic = AutoReset(context, runner, keeper, self._at_limit, cycle.repairs.given_up)
        rebooters = (*site.rebooters, *parts.rebooters)
        self._reboot = AutoReboot(context, keeper, rebooters, self._rebooting)
        self._closing = asyncio.Event()

    @property
    def knows_fences(self) -> bool:
        """Whether it is known which GPUs an earlier agent has left fenced."""
        return self._recovery.knows_fences

    def statuses(self) -> list[SourceStatus]:
        """Report on the journal and on the fences, but only while they fail."""
        is_down = self._journal.problem and (self._journal.is_unsaved or not self.knows_fences)
        problems = {"repair": self._journal.problem if is_down else ""}
        problems["fence"] = self._cycle.repairs.fences.problem
        return [SourceStatus(name, False, text, None) for name, text in problems.items() if text]

    async def load(self) -> None:
        """Read what an earlier agent has left. Call it before the first worker starts."""
        self._keeper.is_serving = True
        if self._context.settings.restore_layout and self._cycle.driver.is_local:
            from gpuwarden.agent.repairs.layout_restorer import LayoutRestorer

            self._restorer = LayoutRestorer(
                self._context, self._runner, self._keeper.admission, self._layouts, self._closing
            )
            # It must report a mode that stays pending before the record of that ends its task.
            self._runner.observers.insert(0, self._restorer)
        self._cycle.outputs.tell(self._connect)
        await self._recovery.load()
        if self._restorer:
            await self._recovery.open_journal()

    async def run(self) -> None:
        """Recover from a crash, and then carry out the automatic repairs and reboots."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._code_check.note_installed())
            await self._recovery.is_open.wait()
            await self._recovery.wait_for_the_lock()
            await self._cycle.until_gpus_are_known()
            # A repair can take long, and the verdicts change meanwhile.
            if self._context.settings.auto_reset or self._context.settings.auto_reboot:
                tasks.create_task(self._keep_reviewing())
            if self._context.settings.auto_reboot:
                tasks.create_task(self._keep_rebooting())
            await self._keep_repairing()

    async def keep_fences(self, is_second_agent: Callable[[], bool] = lambda: False) -> NoReturn:
        """Keep the fences as they are needed, and resume clients that were left paused."""
        await self._recovery.is_open.wait()
        # It would take the fences of the first for leftovers, and lift them.
        while is_second_agent() and not self._context.settings.quarantine:
            await self._clock.sleep(POLL_PERIOD)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._runner.resumer.run())
            await self._keeper.run()

    async def close(self) -> None:
        """Cancel the repair under way, and wait a limited time for its safe end."""
        if not self._closing.is_set():
            self._closing.set()
            self._runner.close()
            async with up_to(CLOSING_TIMEOUT):
                await self._runner.until_idle()
            async with up_to(_LAST_SAVE_TIMEOUT):
                await self._journal.catch_up()
            if self._queue:
                async with up_to(_LAST_SAVE_TIMEOUT):
                    await self._queue.close()

    async def answer(self, request: control.Command, client: control.Caller) -> control.Reply:
        """Carry out a command. Raises InputError or ActionError."""
        try:
            return await self._carry_out(request, client)
        except BusyError as error:
            if not isinstance(request, control.RepairRequest):
                raise
            return control.Finished(False, str(error))

    def _connect(self, output: Output) -> None:
        if isinstance(output, RepairsOutput) and self._queue is None:
            from gpuwarden.agent.repairs.queue import TrackedRepairs

            path = self._cycle.settings.state_file("requests")
            self._queue = queue = TrackedRepairs(
                path, self._journal, self._carry_out, self._obstacle, self._cycle.tasks
            )
            self._runner.observers.insert(0, queue)
            self._automatic.on_tracked, self._monitor.on_waiting = queue.add, queue.show_waiting
            if self._restorer:
                self._restorer.on_tracked = queue.add
            output.connect(queue)

    def _obstacle(self) -> str:
        """Say what keeps a repair from beginning now, if anything."""
        entry = self._journal.state.repair
        if self._closing.is_set():
            return STOPPING
        if self._journal.is_in_use:
            title = self._keeper.needs.repair_title
            return f"the {title} is under way" if title else "another repair is under way"
        if entry or self._keeper.needs.may_lack_repair:
            return "an earlier repair is not yet finished or undone"
        return "" if self.knows_fences else self._journal.problem or "the agent is starting"

    async def _carry_out(self, request: control.Command, client: control.Caller) -> control.Reply:
        """Run a command. Raises InputError or ActionError, which is BusyError during a repair."""
        await self._recovery.open_journal()
        await self._cycle.until_gpus_are_known()
        if not (self._monitor.gpus() or isinstance(request, control.ClearHealth)):
            problem = self._cycle.page.not_ready or "check --devices"
            raise ActionError(f"the agent knows no GPU: {problem}")
        if self._closing.is_set():
            raise ActionError("the agent is stopping; try again")
        if not isinstance(request, control.ShowLayouts):
            await self._health.require_stored_state()
        if isinstance(request, control.ClearHealth):
            return await self.clear(request)
        if isinstance(request, control.CancelRepair):
            return self._cancel(request)
        if not self._cycle.driver.is_local:
            raise ActionError(
                "this agent reads only DCGM, and this command needs NVML; stop the agent, and run "
                "the command without it"
            )
        if isinstance(request, control.ShowLayouts):
            return await show_layouts(self._monitor, request)

        def say(text: str) -> None:
            client.say(text)
            if not request.dry_run:
                log.info("%s", text.strip())

        async def run() -> control.Finished:
            await wait_event(_PLANNING_TIMEOUT, self._automatic.is_settled)
            await self._journal.catch_up()  # or a write in the background looks like a repair
            return await self._runner.run(request, Requester(say, client.has_left))

        try:
            return await run()
        except BusyError:
            if self._automatic.is_settled.is_set():
                raise
        return await run()  # the planning of an automatic reset had begun just then

    def _cancel(self, request: control.CancelRepair) -> control.Finished:
        """Carry out `reset --cancel`. Raises InputError or ActionError."""
        known = self._monitor.gpus()
        gpus = [find_gpu(name, known) for name in request.gpus] or known
        ended = {*self._runner.cancel(gpus)}
        if self._context.settings.auto_reset:
            ended.update(self._automatic.cancel(gpus))
        texts = [f"the repair of GPU {gpu.index} is cancelled" for gpu in known if gpu in ended]
        if not request.gpus and self._reboot.cancel():
            texts.append("the automatic reboot is cancelled")
        for text in texts:
            log.info("%s by the operator", text)
        return control.Finished(bool(texts), "; ".join(texts) or "no repair is waiting")

    async def clear(self, request: control.ClearHealth) -> control.Cleared:
        """Carry out `health clear`. Raises InputError or ActionError."""
        return await clear_health(self._health, self._history, self._monitor, self._runner, request)

    async def _keep_repairing(self) -> NoReturn:
        while True:
            pause = await self._recovery.advance()
            is_free = self._recovery.is_done and not self._journal.is_in_use
            if is_free and self._may_automate and self._restorer:
                await self._restorer.look()
            if is_free and self._may_automate and self._context.settings.auto_reset:
                await self._automatic.look()
            await self._journal.catch_up()
            await self._clock.sleep(max(pause, _SAVE_RETRY) if self._journal.is_unsaved else pause)

    async def _keep_reviewing(self) -> NoReturn:
        while True:
            if self._may_automate and self._context.settings.auto_reset:
                self._automatic.review()
            if self._may_automate and self._context.settings.auto_reboot:
                self._reboot.review()
            await self._clock.sleep(POLL_PERIOD)

    async def _keep_rebooting(self) -> NoReturn:
        while True:
            if self._may_automate:
                await self._reboot.look()
            await self._clock.sleep(POLL_PERIOD)

    @property
    def _may_automate(self) -> bool:
        is_known = self._journal.is_loaded and self._recovery.knows_health
        return is_known and not self._closing.is_set()

    def _count_reset(self, gpus: Sequence[Gpu], result: Result, message: str) -> None:
        self._cycle.repairs.results[result] += 1
        self._history.take_reset(gpus, result, message)
        failed = result is not Result.SUCCESS
        self._announce("GPUResetFailed" if failed else "GPUReset", message, is_warning=failed)

    def _at_limit(self, message: str) -> None:
        log.error("%s", message)
        self._announce("GPUResetGivenUp", message, is_warning=True)

    def _rebooting(self, message: str) -> None:
        log.warning("%s", message)
        self._announce("GPUNodeReboot", message, is_warning=True)

    def _announce(self, reason: str, message: str, *, is_warning: bool) -> None:
        self._cycle.outputs.tell(lambda e: e.report_repair(reason, message, is_warning=is_warning))
        self._health.changed()


def _site_parts(settings: Settings, clock: Clock) -> Parts:
    """Wrap the programs and the file that the options name."""
    repair, program = settings.repair, settings.repair.fence_command
    told = settings.state_file("fence")
    return Parts(
        fences=[ProgramFence(program, told, repair, clock)] if program else (),
        rebooters=[ProgramRebooter(repair.reboot_command, repair)] if repair.reboot_command else (),
        pause_switches=[PauseFile(repair.pause_file or settings.state_dir / "paused")],
    )
