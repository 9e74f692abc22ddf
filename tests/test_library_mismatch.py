"""The library on disk is replaced, while the old kernel module stays loaded."""

import asyncio
import contextlib
import time

import pytest

from gpuwarden.driver import library_watch, nvml_source
from gpuwarden.driver.nvml_source import NvmlSupervisor
from gpuwarden.driver.process import Launcher
from gpuwarden.driver.protocol import LibraryCheckConfig, NvmlConfig, ReadConfig
from gpuwarden.model import catalogue
from gpuwarden.model.selector import EVERYTHING
from rigs.agent import TIMEOUT, is_running, until
from rigs.health import healthy, issues, node_issues

MISMATCH = [("library_mismatch", "reboot")]


class CountingLauncher(Launcher):
    def __init__(self, folder):
        super().__init__(folder)
        self.started = []

    def start(self, config):
        self.started.append(worker := super().start(config))
        self.last_config = config
        return worker


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(library_watch, "PERIOD", 0.02)
    monkeypatch.setattr(library_watch, "_IO_TIMEOUT", TIMEOUT)
    monkeypatch.setattr(nvml_source, "MAX_PAUSE", 0.02)


@contextlib.asynccontextmanager
async def supervising(machine):
    launcher, messages = CountingLauncher(machine.folder), []
    config = NvmlConfig(ReadConfig(0.1, EVERYTHING, catalogue.ACCOUNTING))
    supervisor = NvmlSupervisor(launcher, config, messages.append)
    task = asyncio.create_task(supervisor.run())
    try:
        await until(lambda: len(messages) > 5)
        yield supervisor, launcher
    finally:
        task.cancel()
        await asyncio.wait([task])


def test_a_running_agent_keeps_its_values_and_reports_it_until_it_ends(fast_node):
    agent = fast_node.serve()
    agent.until(lambda scrape: scrape.up(0))
    fast_node.machine.fault("node", "library-mismatch")
    scrape = agent.until(node_issues)
    assert (node_issues(scrape), issues(scrape), set(healthy(scrape))) == (MISMATCH, [], {1})
    fast_node.machine.fault("node", "none")
    scrape = agent.until(lambda scrape: not node_issues(scrape))
    assert scrape.value("gpuwarden_source_restarts_total") == 0


def test_an_agent_that_starts_in_that_state_reports_it_until_the_driver_is_reloaded(serve, machine):
    machine.create("t4")
    machine.fault("node", "library-mismatch")
    agent = serve()
    assert node_issues(agent.until(node_issues)) == MISMATCH
    machine.load_driver("595.80")
    assert node_issues(agent.until(lambda scrape: scrape.up(0))) == []


@pytest.mark.parametrize("is_mismatched", [False, True])
def test_no_process_starts_while_the_files_stay_the_same(machine, is_mismatched):
    machine.create("t4")
    machine.fault("node", "library-mismatch" if is_mismatched else "none")

    async def main():
        async with supervising(machine) as (supervisor, launcher):
            assert (supervisor.has_library_mismatch, len(launcher.started)) == (is_mismatched, 1)

    asyncio.run(main())


def test_a_worker_that_is_quicker_than_the_disk_is_not_started_twice(machine, monkeypatch):
    machine.create("t4")
    machine.fault("node", "library-mismatch")
    delays, list_files = iter([0.3]), Launcher.nvml_files
    monkeypatch.setattr(
        Launcher, "nvml_files", lambda self: time.sleep(next(delays, 0)) or list_files(self)
    )

    async def main():
        async with supervising(machine) as (_, launcher):
            assert len(launcher.started) == 1

    asyncio.run(main())


def test_a_release_ends_a_check_that_is_under_way(machine):
    machine.create("t4")

    async def main():
        async with supervising(machine) as (supervisor, launcher):
            start = launcher.start

            def start_and_release(config):
                supervisor.hold()
                return start(config)

            launcher.start = start_and_release
            (machine.folder / "libnvidia-ml.so.1").write_text("installed again")
            await until(lambda: launcher.last_config == LibraryCheckConfig())
            await supervisor.release()
            assert not any(is_running(each.pid) for each in launcher.started)
            assert (supervisor.is_stuck, supervisor.has_library_mismatch) == (False, False)

    asyncio.run(main())
