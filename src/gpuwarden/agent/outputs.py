"""All outputs, as the cycle and the repairs use them."""

import asyncio
from collections.abc import Callable

from gpuwarden.base.tasks import Tasks
from gpuwarden.model.output import Output
from gpuwarden.model.snapshot import SourceStatus


class Outputs:
    """Passes each call on to every output. One that raises an exception stops no other."""

    def __init__(self, tasks: Tasks) -> None:
        self.all: list[Output] = []
        self._tasks = tasks

    def tell(self, call: Callable[[Output], None]) -> None:
        for output in self.all:
            with self._tasks.isolated(output.name, "output"):
                call(output)

    def statuses(self) -> list[SourceStatus]:
        found: list[SourceStatus] = []
        self.tell(lambda each: found.extend(each.statuses()))
        return found

    async def flush(self) -> None:
        async def flush(output: Output) -> None:
            with self._tasks.isolated(output.name, "flush"):
                await output.flush()

        await asyncio.gather(*map(flush, self.all))
