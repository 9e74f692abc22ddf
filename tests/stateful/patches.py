"""Puts a world beneath the product, in place of the clock, threads, files and programs."""

import asyncio
import contextlib
import logging
import sys
import time
from types import SimpleNamespace

import pytest

from gpuwarden.agent.repairs import code_check
from gpuwarden.base import programs, state_files, threads
from gpuwarden.health.kernel_log import KernelLog, KernelXids
from gpuwarden.host import driver_users
from gpuwarden.repair import programs as repair_programs
from stateful.programs import CLIENT


@contextlib.contextmanager
def installed(world):
    disk, kernel = world.disk, world.kernel

    async def list_hooks(_):
        return [CLIENT]

    # Wherever the product has imported the first, it gets the second.
    stand_ins = {
        id(time): world.time,
        id(threads.start_thread): disk.start_thread,
        id(state_files.read_bytes): disk.read_bytes,
        id(state_files.write_atomically): disk.write_atomically,
        id(state_files.overwrite): disk.overwrite,
        id(programs.run_to_the_end): world.programs.run,
        id(driver_users.list_processes): world.programs.list_processes,
        id(repair_programs.list_hooks): list_hooks,
        id(code_check.digest_of_code): lambda: b"same",
    }
    lock = {
        "was_ever_used": property(lambda self: self._path.name in disk.files),
        "descriptor": property(lambda self: self._path.name),
        "is_held_elsewhere": lambda self: disk.is_held_elsewhere(self._path.name),
        "acquire": lambda self: disk.acquire(self._path.name),
        "release": lambda self: disk.locks.discard(self._path.name),
    }
    with pytest.MonkeyPatch.context() as patch:
        for module in [each for name, each in sys.modules.items() if name.startswith("gpuwarden.")]:
            for name, value in list(vars(module).items()):
                if id(value) in stand_ins:
                    patch.setattr(module, name, stand_ins[id(value)])
        for name, value in lock.items():
            patch.setattr(state_files.Lock, name, value)
        patch.setattr(repair_programs, "shutil", SimpleNamespace(which=lambda name, path: name))
        patch.setattr(KernelLog, "read", lambda _: kernel.read())
        patch.setattr(KernelLog, "uptime", lambda _: kernel.uptime())
        patch.setattr(
            KernelXids,
            "until_there_is_more",
            lambda self: kernel.until_there_is_more(is_waiting=self._held or not self.status),
        )
        logger = logging.getLogger("gpuwarden")
        patch.setattr(logger, "handlers", [_Trail(world)])
        patch.setattr(logger, "propagate", False)
        level = logger.level
        logger.setLevel(logging.INFO)
        asyncio._set_running_loop(world.loop)
        try:
            yield
        finally:
            asyncio._set_running_loop(None)
            logger.setLevel(level)


class _Trail(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        self._world.trail.append((self._world.now, f"    log: {record.getMessage()}"))
        if record.exc_info:
            self._world.fail_with(record.exc_info[1])
