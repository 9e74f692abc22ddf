"""A worker that cannot start a thread, as under a low limit on tasks."""

import threading
from collections import deque
from queue import SimpleQueue

import pytest
from msgspec.structs import replace

from gpuwarden.driver.worker import collector
from gpuwarden.driver.worker.collector import GpuTask, ListeningGpuTask
from gpuwarden.driver.worker.gpu import GpuReader
from gpuwarden.driver.worker.thread_pool import ThreadPool
from gpuwarden.model import catalogue
from gpuwarden.model.devices import Status
from gpuwarden.model.sample import Sample
from rigs.agent import TIMEOUT


@pytest.fixture
def no_threads(monkeypatch):
    """An event. While it is set, no thread starts."""
    start, refusing = threading.Thread.start, threading.Event()

    def start_or_refuse(thread):
        if refusing.is_set():
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    return refusing


def test_tasks_wait_for_the_next_thread_that_starts(no_threads):
    pool, done = ThreadPool(lambda: None, timeout=0), threading.Event()
    no_threads.set()
    pool.put([done.set])
    pool.grow_if_stuck()
    assert pool.has_waiting
    no_threads.clear()
    pool.grow_if_stuck()
    assert done.wait(TIMEOUT)


def test_a_reading_counts_and_events_come_without_a_thread_to_register_them(node, no_threads):
    node.machine.create("h100")
    node.start()
    task = ListeningGpuTask(node.readers[0], done := deque())
    no_threads.set()
    task.begin(full=True, deadline=1)()
    assert done.pop()[1].status is Status.UP
    task.begin_listening()()
    node.machine.fault("0", "xid=62")
    task.begin_listening()()
    assert [each.code for each in node.events.take().xids] == [62]


def test_the_states_of_peers_are_missing_for_that_cycle_alone(node, no_threads):
    node.machine.create("h100*2")
    node.start()
    reading = replace(node.reading, fields=(catalogue.PEERS, catalogue.POWER))
    reader = GpuReader(0, reading, node.events, node.clock)
    no_threads.set()
    assert reader.read().board.values.keys() == {catalogue.POWER}
    no_threads.clear()
    assert reader.read().board.values.keys() == {catalogue.POWER, catalogue.PEERS}


class EndOfTestError(Exception):
    pass


def test_a_gpu_that_no_thread_could_ask_does_not_count_as_hanging(node, no_threads, monkeypatch):
    monkeypatch.setattr(collector, "READ_DEADLINE", 1.0)
    node.machine.create("h100*2")
    node.start(interval="1s")
    reports = {0: [], 1: []}

    def send(message):
        for report in message.reports if isinstance(message, Sample) else ():
            reports[report.gpu.index].append(report)
        if all(reports.values()):
            no_threads.clear()
        if all(each and each[-1].status is Status.UP for each in reports.values()):
            raise EndOfTestError

    def run():
        no_threads.set()
        try:
            collector.Collector([0, 1], node.reading, send, GpuTask).run()
        except Exception as error:
            endings.put(error)

    endings = SimpleQueue()
    threading.Thread(target=run, daemon=True).start()
    assert isinstance(endings.get(timeout=TIMEOUT), EndOfTestError)
    for each in reports.values():
        assert {report.status for report in each} == {Status.UNREADABLE, Status.UP}
        assert "no thread could be started" in each[0].problem
