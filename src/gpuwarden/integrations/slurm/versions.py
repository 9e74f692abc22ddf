"""Asks the controller which version each slurmd has, since AutoDetect's order depends on it."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping

from gpuwarden.integrations.slurm.programs import ProgramError, Programs
from gpuwarden.integrations.slurm.state import SLICES_LAST_SINCE, Version

PAUSE = 60.0
_MAX_NODES = 100
# The line comes before those that hold free text.
_VERSION = re.compile(
    r"^[ \t]+NodeAddr=\S+ NodeHostName=.*?\bVersion=([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", re.M
)


class Versions:
    """Learns each slurmd's version. That of scontrol proves nothing, since it may be newer."""

    def __init__(self, programs: Programs, clock: Callable[[], float]) -> None:
        # By Slurm node. It is replaced, never changed, so that a SlurmState can keep it.
        self.known: Mapping[str, Version] = {}
        self._programs = programs
        self._clock = clock
        self._asked_at: dict[str, float] = {}
        self._to_ask: set[str] = set()

    def want(self, node: str) -> bool:
        """Note that the node's version is needed. Returns whether it was not needed before."""
        if node in self._asked_at:
            return False
        if len(self._asked_at) >= _MAX_NODES:
            self.known, self._asked_at, self._to_ask = {}, {}, set()
        self._asked_at[node] = -math.inf
        self._to_ask.add(node)
        return True

    def recheck_old(self) -> None:
        """Ask again about each old slurmd, since an upgrade would change its order."""
        self._to_ask |= {node for node, each in self.known.items() if each < SLICES_LAST_SINCE}

    @property
    def due(self) -> float:
        """When `ask_next` has something to ask."""
        return min((self._asked_at[node] + PAUSE for node in self._to_ask), default=math.inf)

    async def ask_next(self) -> None:
        """Ask about one node, if any is due."""
        if self.due > self._clock():
            return
        node = min(self._to_ask, key=self._asked_at.__getitem__)
        found = None
        with contextlib.suppress(ProgramError):
            output = await self._programs.run("scontrol", "show", "node", node)
            found = _VERSION.search(output.text)
        if node in self._asked_at:
            self._asked_at[node] = self._clock()
            if found:
                self.known = {**self.known, node: (int(found[1]), int(found[2]), int(found[3]))}
                self._to_ask.discard(node)
