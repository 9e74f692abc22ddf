"""Faults of GPUs, the driver and the worker, with real processes."""

import asyncio
import contextlib
import os
import signal

import pytest

from gpuwarden.driver import supervisor
from gpuwarden.driver.nvml_source import NvmlSupervisor
from gpuwarden.driver.process import Launcher
from gpuwarden.driver.protocol import NvmlConfig, ReadConfig
from gpuwarden.model import catalogue
from gpuwarden.model.selector import EVERYTHING
from rigs.agent import TIMEOUT, make_unkillable, wait_for

SOURCE_UP = "gpuwarden_source_up"
RESTARTS = "gpuwarden_source_restarts_total"
ABANDONED = "gpuwarden_source_abandoned_workers"
TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"


def test_without_a_library_it_stays_up_and_says_why_once(serve, tmp_path):
    (tmp_path / "libnvidia-ml.so.1").write_text("hides a real library, if there is one")
    agent = serve(GPUWARDEN_SIM="", LD_LIBRARY_PATH=tmp_path)
    scrape = agent.until(lambda scrape: scrape.value(SOURCE_UP, source="nvml") == 0)
    assert scrape.value("gpuwarden_build_info", simulated="false") == 1
    assert scrape.devices() == set()
    assert (agent.status("/health"), agent.status("/ready")) == (200, 503)
    assert b"install the NVIDIA driver" in agent.get("/ready")[2]
    agent.wait_for_children_to_end(3)
    assert agent.log.count("libnvidia-ml.so.1") == 1


def test_a_driver_may_arrive_late_leave_and_return(serve, machine):
    agent = serve()
    agent.until(lambda scrape: scrape.value(SOURCE_UP) == 0)
    machine.create("t4")
    assert agent.until(lambda scrape: scrape.up(0)).value(SOURCE_UP) == 1
    machine.unload_driver()
    scrape = agent.until(lambda scrape: scrape.value(SOURCE_UP) == 0)
    assert (scrape.up(0), scrape.value(TEMPERATURE), agent.status("/health")) == (0, None, 200)
    machine.load_driver("595.80")
    agent.until(lambda scrape: scrape.value(TEMPERATURE, DCGM_FI_DRIVER_VERSION="595.80"))
    assert agent.status("/ready") == 200


@pytest.mark.parametrize("interval", ["300ms", "1h"])
@pytest.mark.parametrize("fault", ["lost", "hang"])
def test_one_gpu_fails_and_returns_under_the_same_worker(serve, machine, fault, interval):
    machine.create("h100*2")
    agent = serve("--interval", interval)
    before = agent.until(lambda scrape: scrape.up(0) and scrape.up(1))
    machine.fault("1", fault)
    scrape = agent.until(lambda scrape: scrape.up(1) == 0)
    assert not [name for name in scrape.names(gpu=1) if name.startswith("DCGM")]
    assert scrape.find("gpuwarden_device_info") == before.find("gpuwarden_device_info")
    assert (scrape.value(TEMPERATURE, gpu=0), agent.status("/health")) == (32, 200)
    if interval == "300ms":
        machine.load("0", 1)
        assert agent.until(lambda scrape: scrape.activity(gpu=0) == 1).up(1) == 0
    machine.load("1", 1)
    machine.fault("1", "none")
    scrape = agent.until(lambda scrape: scrape.up(1))
    assert (scrape.value(TEMPERATURE, gpu=1), scrape.value(RESTARTS)) == (72, 0)


@pytest.mark.parametrize(("fault", "restarts"), [("lost", 1), ("hang", 0)])
def test_a_gpu_that_is_down_from_the_start_returns(serve, machine, fault, restarts):
    machine.create("h100*2")
    machine.fault("0", fault)
    agent = serve()
    agent.until(lambda scrape: scrape.up(0) == 0 and scrape.activity(gpu=1) == 0)
    machine.fault("0", "none")
    scrape = agent.until(lambda scrape: scrape.up(0) == 1)
    assert scrape.value(RESTARTS) == restarts
    assert len(scrape.find("gpuwarden_device_up")) == 2


def test_a_gpu_that_stays_lost_never_costs_the_others_their_worker(serve, machine):
    machine.create("h100*2")
    machine.fault("0", "lost")
    agent = serve()
    agent.until(lambda scrape: scrape.up(0) == 0)
    worker = agent.children()[0]
    agent.wait_for_children_to_end(2)  # the probes
    assert (agent.children()[0], agent.scrape().value(RESTARTS)) == (worker, 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_worker_is_replaced_and_counters_go_on(serve, machine, number):
    busy = "gpuwarden_device_busy_seconds_total"
    machine.create("h100")
    machine.load("0", 1)
    agent = serve()
    before = agent.until(lambda scrape: (scrape.value(busy) or 0) > 1).value(busy)
    (worker,) = agent.children()
    os.kill(worker, number)
    scrape = agent.until(lambda scrape: scrape.value(RESTARTS) == 1 and scrape.up(0))
    assert scrape.value(busy) >= before
    assert worker not in agent.children()
    assert ("stopped answering" in agent.log) == (number == signal.SIGSTOP)


def test_workers_that_cannot_be_killed_are_abandoned_up_to_a_cap(serve, machine):
    machine.create("t4")
    agent = serve()
    held = []
    try:
        for count in range(supervisor.MAX_ABANDONED):
            agent.until(lambda s, count=count: s.up(0) and s.value(ABANDONED) == count)
            (worker,) = set(agent.children()) - set(held)
            make_unkillable(worker)
            held.append(worker)
            os.kill(worker, signal.SIGKILL)
        scrape = agent.until(lambda scrape: scrape.value(ABANDONED) == supervisor.MAX_ABANDONED)
        wait_for(lambda: b"reboot the node" in agent.get("/ready")[2])
        assert scrape.value(SOURCE_UP, source="nvml") == 0
        assert (scrape.up(0), agent.status("/health")) == (0, 200)
        assert sorted(agent.children()) == sorted(held)
    finally:
        for worker in held:
            os.waitpid(worker, 0)
    assert agent.until(lambda scrape: scrape.up(0)).value(ABANDONED) == 0


def test_a_request_to_drop_a_baseline_reaches_the_worker(machine):
    machine.create("h100")
    reading = ReadConfig(0.3, EVERYTHING, catalogue.ACCOUNTING)

    async def states():
        messages = asyncio.Queue()
        source = NvmlSupervisor(Launcher(machine.folder), NvmlConfig(reading), messages.put_nowait)
        running = asyncio.create_task(source.run())
        seen = []
        async with asyncio.timeout(TIMEOUT):
            while len(seen) < 4:
                for report in getattr(await messages.get(), "reports", ()):
                    if seen[-1:] != [report.board.profiling]:
                        seen.append(report.board.profiling)
                        if len(seen) == 2:
                            source.drop_baseline(report.gpu.uuid)
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
        return seen

    assert asyncio.run(states()) == ["warming", "active", "warming", "active"]


def test_a_hanging_gpu_does_not_keep_another_from_returning(serve, machine):
    machine.create("h100*3")
    machine.fault("0", "lost")
    machine.fault("1", "hang")
    agent = serve()
    agent.until(lambda scrape: [scrape.up(gpu) for gpu in range(3)] == [0, 0, 1])
    machine.fault("0", "none")
    assert agent.until(lambda scrape: scrape.up(0)).up(1) == 0


def test_a_gpu_that_nvml_stopped_listing_before_the_start_is_down_and_returns(serve, machine):
    machine.create("h100*3")
    earlier = serve()
    earlier.until(lambda scrape: all(scrape.up(gpu) for gpu in range(3)))
    earlier.stop()
    machine.fault("2", "unlisted")
    agent = serve()
    uuid = machine.describe()["gpus"][2]["uuid"]
    agent.until(lambda scrape: scrape.value("gpuwarden_device_up", UUID=uuid) == 0)
    machine.fault("2", "none")
    assert len(agent.until(lambda scrape: scrape.up(2)).find("gpuwarden_device_up")) == 3
