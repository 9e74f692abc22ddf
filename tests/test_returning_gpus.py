"""A GPU that comes back only for a new NVML session."""

import asyncio

from gpuwarden.driver import supervisor
from gpuwarden.driver.probe_worker import GpuResponses, ProbeWorker
from gpuwarden.driver.protocol import WorkerConfig
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.sample import GpuReport, Sample
from gpuwarden.model.selector import EVERYTHING
from rigs.agent import TIMEOUT, until


def test_a_gpu_that_is_lost_again_during_the_handover_gets_another(machine, monkeypatch):
    machine.create("t4")
    machine.fault("0", "lost")
    monkeypatch.setattr(supervisor, "SCOUT_PERIOD", 0.1)
    monkeypatch.setattr(supervisor, "RECHECK_TIMEOUT", 0.1)
    survey, surveys, statuses = ProbeWorker.survey, [], []

    async def find_it(*arguments):
        machine.fault("0", "none")
        surveys.append(await survey(*arguments))
        if len(surveys) == 1:
            machine.fault("0", "lost")
        return surveys[-1]

    def take(message):
        statuses.extend(each.status for each in getattr(message, "reports", ()))

    async def main():
        plan = WorkerConfig(0.2, EVERYTHING, catalogue.ACCOUNTING, simulation=str(machine.folder))
        watcher = supervisor.Supervisor(plan, take)
        task = asyncio.create_task(watcher.run())
        await until(lambda: Status.UP in statuses)
        task.cancel()
        await asyncio.wait([task])
        assert watcher.restarts == 2

    monkeypatch.setattr(ProbeWorker, "survey", find_it)
    asyncio.run(main())


def test_a_scout_does_not_wait_for_a_gpu_that_has_begun_to_hang(machine, monkeypatch):
    machine.create("t4*2")
    machine.fault("1", "hang")
    plan = WorkerConfig(0.2, EVERYTHING, catalogue.ACCOUNTING, simulation=str(machine.folder))
    running, heard = GpuResponses(EVERYTHING), []
    running.note(Sample(0, 2, (GpuReport(Gpu(0), Status.LOST), GpuReport(Gpu(1), Status.UP))))
    note = GpuResponses.note

    def listen(attendance, sample):
        heard.extend(each.status for each in sample.reports)
        note(attendance, sample)

    monkeypatch.setattr(GpuResponses, "note", listen)
    found = asyncio.run(ProbeWorker(plan).survey(running, TIMEOUT))
    assert (found, heard) == ({machine.describe()["gpus"][0]["uuid"]}, [Status.UP])
