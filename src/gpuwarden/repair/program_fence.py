"""The fence of --fence-command. Its program cannot be asked, so a file keeps what it was told."""

import contextlib
import math
import os
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuwarden.base import state_files
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import SerialIO, result_of
from gpuwarden.model.fencing import QUARANTINE, Scope
from gpuwarden.repair.context import Clock
from gpuwarden.repair.fences import Applied, Fence
from gpuwarden.repair.settings import RepairSettings
from gpuwarden.repair.site_programs import IO_TIMEOUT, gpu_variables, has_access, run_site_program

FENCE_TIMEOUT = 30.0
# The agent cannot see whether someone has removed such a fence, so it is set again this often.
REPEAT_PERIOD = 60.0
# A slow disk must not delay a fence.
_WRITE_WAIT = 0.5
_VERSION = 1
_LOSS = "what --fence-command has fenced is forgotten, so check that"


class _Order(Struct, frozen=True):
    """What the program is to fence. Without a reason it is to lift. This is the file's format."""

    version: int
    reason: str = ""
    # The variables that list the GPUs.
    gpus: dict[str, str] = {}
    is_whole_node: bool = False

    def __post_init__(self) -> None:
        if not self.gpus.keys() <= gpu_variables(()).keys():
            raise ValueError("it names a variable that lists no GPUs")

    def joined(self, new: "_Order") -> "_Order":
        """Cover what either does. A quarantine keeps its reason, by which it is found."""
        gpus = {
            name: ",".join(dict.fromkeys(self._listed(name) + new._listed(name)))
            for name in self.gpus | new.gpus
        }
        stays = self.reason.startswith(QUARANTINE) and not new.reason.startswith(QUARANTINE)
        reason = self.reason if stays else new.reason or self.reason
        return _Order(_VERSION, reason, gpus, self.is_whole_node or new.is_whole_node)

    def _listed(self, name: str) -> list[str]:
        return [each for each in self.gpus.get(name, "").split(",") if each]


_LIFT = _Order(_VERSION)


class ProgramFence(Fence):
    """Calls the program with `fence` and all that needs one, or else with `lift`."""

    name = "program"

    def __init__(self, program: Path, path: Path, settings: RepairSettings, clock: Clock) -> None:
        self._program, self._path, self._settings, self._clock = program, path, settings, clock
        self._io = SerialIO(IO_TIMEOUT)
        # What this process has last told the program, unless that failed.
        self._told: _Order | None = None
        self._told_at = -math.inf
        # All that may be fenced. None until the file has been read.
        self._standing: _Order | None = None
        # The last write of the file, and what it was given.
        self._write: Future[None] | None = None
        self._written: _Order | None = None

    def describe(self, scope: Scope) -> str:
        return f"run '{self._program} fence'"

    async def is_needed(self, scope: Scope) -> bool:
        return True

    async def check(self, scope: Scope) -> None:
        if not await has_access(SerialIO(IO_TIMEOUT), self._program, os.X_OK):
            raise ActionError(f"{self._program} is not an executable file; correct --fence-command")

    async def find(self) -> str | None:
        return (await self._recall()).reason or None

    async def apply(self, scope: Scope) -> Applied:
        order = _Order(_VERSION, scope.reason, gpu_variables(scope.all_gpus), scope.is_whole_node)
        with contextlib.suppress(ActionError):
            await self._recall()
        if scope.is_partial:  # the program cannot be told to only add
            order = (self._standing or _Order(_VERSION, is_whole_node=True)).joined(order)
        told = self._told
        if order != told or self._clock.now() >= self._told_at + REPEAT_PERIOD:
            await self._tell(order)
        await self._store()
        after = told and told.joined(order)
        if told and after and (after.gpus, after.is_whole_node) == (told.gpus, told.is_whole_node):
            return Applied.STANDING
        return Applied.NEW

    async def lift(self) -> None:
        if self._told != _LIFT:
            await self._tell(_LIFT)
        await self._store()

    async def _tell(self, order: _Order) -> None:
        self._told = None
        if self._standing:  # a program that fails may have done a part
            self._standing = self._standing.joined(order)
            await self._store()
        environ = dict(self._settings.environ)
        if order.reason:
            environ |= order.gpus | {"GPUWARDEN_REASON": order.reason}
            environ["GPUWARDEN_WHOLE_NODE"] = "true" if order.is_whole_node else "false"
        command = self._program, "fence" if order.reason else "lift"
        await run_site_program(command, environ, FENCE_TIMEOUT)
        self._told = self._standing = order
        self._told_at = self._clock.now()

    async def _recall(self) -> _Order:
        if self._standing is None:
            try:
                load = partial(state_files.load, self._path, _Order, _VERSION, _LOSS)
                self._standing = self._written = await self._io.run(load) or _LIFT
            except OSError as error:
                cause = state_files.explain(error)
                raise ActionError(f"cannot read {self._path}: {cause}") from error
        return self._standing

    async def _store(self) -> None:
        """Begin to write the file if it differs. After a failure, the next call tries again."""
        last = self._write
        if last and not last.done():
            return
        if self._standing != self._written or (last and last.exception()):
            self._written, data = self._standing, msgspec.json.encode(self._standing)
            self._write = self._io.submit(partial(state_files.write_atomically, self._path, data))
            with contextlib.suppress(OSError):
                await result_of(self._write, _WRITE_WAIT)
