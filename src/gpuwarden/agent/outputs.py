"""All outputs, as the cycle and the repairs use them."""

import asyncio
from collections.abc import Callable, Sequence

from gpuwarden.base.tasks import Tasks
from gpuwarden.model.families import Family
from gpuwarden.model.health import XidEvent
from gpuwarden.model.output import Output
from gpuwarden.model.snapshot import Device, Snapshot, SourceStatus


class Outputs(Output):
    """Passes each call on to every output. One that raises an exception stops no other."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._outputs: list[Output] = []

    def add(self, outputs: Sequence[Output]) -> None:
        self._outputs += outputs
        self.restricts_access = any(each.restricts_access for each in self._outputs)

    def start(self) -> None:
        for output in self._outputs:
            output.start()

    def devices_changed(self, devices: Sequence[Device]) -> None:
        self._call("devices", lambda each: each.devices_changed(devices))

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        self._call("publish", lambda each: each.publish(snapshot, families))

    def report_xid(self, event: XidEvent) -> None:
        self._call("xid", lambda each: each.report_xid(event))

    def report_repair(self, reason: str, message: str, *, is_warning: bool) -> None:
        self._call("repair", lambda e: e.report_repair(reason, message, is_warning=is_warning))

    def reload(self) -> None:
        self._call("reload", lambda each: each.reload())

    def statuses(self) -> list[SourceStatus]:
        found: list[SourceStatus] = []
        self._call("status", lambda each: found.extend(each.statuses()))
        return found

    async def flush(self) -> None:
        async def flush(output: Output) -> None:
            with self._tasks.isolated(output.name, "flush"):
                await output.flush()

        await asyncio.gather(*map(flush, self._outputs))

    def _call(self, name: str, call: Callable[[Output], None]) -> None:
        for output in self._outputs:
            with self._tasks.isolated(output.name, name):
                call(output)
