"""The kernel log of this boot, and the node's own condition."""

import asyncio

from gpuwarden.health import kernel_lines, kernel_log


class Kernel:
    def __init__(self, world):
        self._world = world
        self.reboot()

    def reboot(self):
        # Each with the fault that it tells of.
        self._records = []
        self.has_library_mismatch = False

    def uptime(self):
        return self._world.now - self._world.time.booted_at

    def write(self, text, fault):
        line = f"3,{len(self._records)},{int(self.uptime() * 1e6)},-;{text}"
        self._records.append((kernel_lines.parse_record(line.encode()), fault))
        if self._world.agent:
            self._world.agent.has_kernel_lines.set()

    def read(self):
        agent = self._world.agent
        new, agent.kernel_position = self._records[agent.kernel_position :], len(self._records)
        for _, fault in new:
            self._world.truth.tell(fault)
        return [record for record, _ in new]

    async def until_there_is_more(self, *, is_waiting):
        """As on a real /dev/kmsg: wait for a line, unless one is held back, and then a period."""
        event = self._world.agent.has_kernel_lines
        if not is_waiting:
            await event.wait()
        event.clear()
        await asyncio.sleep(kernel_log.PERIOD)
