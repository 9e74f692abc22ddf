"""A GPU that comes back only for a new NVML session."""

import asyncio

from gpuwarden.driver import nvml_source
from gpuwarden.driver.nvml_source import GpuResponses, NvmlSupervisor, ProbeWorker
from gpuwarden.driver.process import Launcher
from gpuwarden.driver.protocol import NvmlConfig, ReadConfig
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.sample import GpuReport, Sample
from gpuwarden.model.selector import EVERYTHING
from rigs.agent import TIMEOUT, until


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
