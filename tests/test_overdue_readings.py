"""A reading that ends after its deadline is discarded, and must take no news with it."""

import threading
from queue import SimpleQueue

from gpuwarden.driver.worker import collector
from gpuwarden.model.devices import Status
from gpuwarden.model.sample import Sample
from rigs.agent import TIMEOUT


class EndOfTestError(Exception):
    pass


def test_a_layout_that_an_overdue_reading_saw_first_still_reaches_the_agent(node, monkeypatch):
    monkeypatch.setattr(collector, "READ_DEADLINE", 0.6)
    node.machine.create("h100")
    node.start(interval="200ms")
    was_silent, setups, endings = threading.Event(), [], SimpleQueue()

    def stall_and_partition(real, *arguments):
        del node.tap.hooks["nvmlDeviceGetMigMode"]
        was_silent.wait(TIMEOUT)
        node.machine.set_mig("0", True)
        return real(*arguments)

    def send(message):
        for report in message.reports if isinstance(message, Sample) else ():
            if report.setup:
                setups.append(report.setup.mig)
            if report.status is Status.SILENT and setups:
                was_silent.set()
            elif report.partitioned:
                raise EndOfTestError
            elif report.setup:
                node.tap.hooks["nvmlDeviceGetMigMode"] = stall_and_partition

    def run():
        try:
            collector.Collector([0], node.reading, send, collector.GpuTask).run()
        except Exception as error:
            endings.put(error)

    threading.Thread(target=run, daemon=True).start()
    assert isinstance(endings.get(timeout=TIMEOUT), EndOfTestError)
    assert (setups[0], setups[-1]) == (False, True)
