"""A GPU that comes back only for a new NVML session."""

import asyncio

import pytest

from gpuwarden.driver import nvml_source
from gpuwarden.driver.gpu_search import GpuResponses, ProbeWorker, SearchSchedule
from gpuwarden.driver.nvml_source import NvmlSupervisor
from gpuwarden.driver.process import Launcher
from gpuwarden.driver.protocol import NvmlConfig, ReadConfig
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.sample import GpuReport, Sample
from gpuwarden.model.selector import EVERYTHING
from rigs.agent import TIMEOUT, until
from rigs.node import finish


def test_a_gpu_that_is_lost_again_during_the_handover_gets_another(machine, monkeypatch):
    machine.create("t4")
    machine.fault("0", "lost")
    monkeypatch.setattr(nvml_source, "PROBE_PERIOD", 0.1)
    monkeypatch.setattr(nvml_source, "RECHECK_TIMEOUT", 0.1)
    probe, probes, statuses = ProbeWorker.probe, [], []

    async def find_it(*arguments):
        machine.fault("0", "none")
        probes.append(await probe(*arguments))
        if len(probes) == 1:
            machine.fault("0", "lost")
        return probes[-1]

    def take(message):
        statuses.extend(each.status for each in getattr(message, "reports", ()))

    async def main():
        reading = ReadConfig(0.2, EVERYTHING, catalogue.ACCOUNTING)
        watcher = NvmlSupervisor(Launcher(machine.folder), NvmlConfig(reading), take)
        task = asyncio.create_task(watcher.run())
        await until(lambda: Status.UP in statuses)
        task.cancel()
        await asyncio.wait([task])
        assert watcher.restarts == 2

    monkeypatch.setattr(ProbeWorker, "probe", find_it)
    asyncio.run(main())


def test_a_probe_worker_does_not_wait_for_a_gpu_that_has_begun_to_hang(machine, monkeypatch):
    machine.create("t4*2")
    machine.fault("1", "hang")
    reading = ReadConfig(0.2, EVERYTHING, catalogue.ACCOUNTING)
    running, heard = GpuResponses(EVERYTHING), []
    running.note(Sample(0, 2, (GpuReport(Gpu(0), Status.LOST), GpuReport(Gpu(1), Status.UP))))
    note = GpuResponses.note

    def listen(responses, sample):
        heard.extend(each.status for each in sample.reports)
        note(responses, sample)

    monkeypatch.setattr(GpuResponses, "note", listen)
    found = asyncio.run(ProbeWorker(Launcher(machine.folder), reading).probe(running, TIMEOUT))
    assert (found, heard) == ({machine.describe()["gpus"][0]["uuid"]}, [Status.UP])


def turns(schedule, *, were_all_read):
    seconds = range(0, 1000, 4)
    return [now for now in seconds if schedule.take_turn(now, were_all_read=were_all_read)]


def test_searches_become_rare_and_are_rare_at_once_for_a_gpu_that_the_worker_has_had(tmp_path):
    schedule = SearchSchedule(tmp_path, 4)
    assert turns(schedule, were_all_read=False) == [0, 8, 24, 56, 120, 248, 504, 804]
    schedule.reset()
    assert turns(schedule, were_all_read=True) == [300, 600, 900]
    schedule.reset(is_urgent=True)
    assert turns(schedule, were_all_read=True)[:3] == [0, 8, 24]


@pytest.mark.parametrize("sign", ["the driver takes it", "an operator asks"])
def test_a_sign_of_a_gpus_return_starts_a_search_at_once(machine, monkeypatch, sign):
    machine.create("t4*2")
    monkeypatch.setattr(nvml_source, "PROBE_PERIOD", 0.01)
    take_turn, looks, probes, answered = SearchSchedule.take_turn, [], [], set()

    def look(*arguments, **more):
        looks.append(1)
        return take_turn(*arguments, **more)

    async def probe(*_):
        probes.append(1)
        return set()

    def take(message):
        answered.update(e.gpu.uuid for e in getattr(message, "reports", ()) if e.status == "up")

    async def main():
        reading = ReadConfig(0.2, EVERYTHING, catalogue.ACCOUNTING)
        watcher = NvmlSupervisor(Launcher(machine.folder), NvmlConfig(reading), take)
        watcher.expected = {each["uuid"] for each in machine.describe()["gpus"]}
        task = asyncio.create_task(watcher.run())
        await until(lambda: answered == watcher.expected)
        machine.fault("0", "off-bus")
        await until(lambda: len(looks) > 5)
        assert not probes
        if sign == "an operator asks":
            watcher.search_for_gpus()
        else:
            machine.fault("0", "none")
            machine.fault("0", "lost")
        await until(lambda: probes)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(SearchSchedule, "take_turn", look)
    monkeypatch.setattr(ProbeWorker, "probe", probe)
    asyncio.run(main())


def test_clearing_a_gpu_asks_for_a_search_only_if_it_is_down(node):
    node.machine.create("t4*2")
    node.start()
    node.cycle()
    node.machine.fault("1", "lost")
    node.cycle()
    searches = []
    node.agent.health.node.missing.search = lambda: searches.append(1)
    for down, gpu in enumerate(node.machine.describe()["gpus"]):
        finish(node.agent.health.clear(gpu["uuid"]))
        assert len(searches) == down
