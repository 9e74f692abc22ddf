"""Fetching one GPU's events."""

import threading
from collections import deque

import pynvml
import pytest

from gpuwarden.driver.worker.collector import ListeningGpuTask
from gpuwarden.driver.worker.thread_pool import ThreadPool
from gpuwarden.driver.worker.xids import XidBuffer, XidWatcher
from rigs.agent import TIMEOUT, wait_for
from rigs.health import healthy, issues, log_xid, xids


@pytest.fixture
def rig(node):
    node.machine.create("h100")
    node.start()
    node.wake_ups = []
    node.buffer = XidBuffer(lambda: node.wake_ups.append(1))
    node.watcher = XidWatcher(node.buffer)
    node.watcher.follow(pynvml.nvmlDeviceGetHandleByIndex(0), "GPU-x")
    node.objects = node.tap.library.session.objects
    threads, node.before = set(threading.enumerate()), len(node.objects)
    yield node
    the_event_set = 1
    assert set(threading.enumerate()) <= threads
    assert len(node.objects) == node.before + the_event_set


def test_a_thousand_rounds_leak_nothing_and_each_call_may_be_repeated(rig):
    for _ in range(1000):
        rig.watcher.follow(pynvml.nvmlDeviceGetHandleByIndex(0), "GPU-x")
        assert rig.watcher.fetch()
        assert rig.watcher.fetch()
    calls = rig.tap.calls
    assert calls.count("nvmlDeviceRegisterEvents") == calls.count("nvmlEventSetFree") + 1 == 1000


@pytest.mark.parametrize("function", ["nvmlEventSetCreate", "nvmlDeviceRegisterEvents"])
def test_a_failed_start_is_cleaned_up_and_tried_again(rig, function):
    rig.tap.fail_once(function, pynvml.NVML_ERROR_UNKNOWN)
    assert not rig.watcher.fetch()
    assert len(rig.objects) == rig.before
    assert rig.watcher.fetch()
    assert rig.buffer.take().watching == {"GPU-x": True}


def test_another_gpus_loss_costs_no_event(rig):
    rig.watcher.fetch()
    rig.tap.fail_once("nvmlEventSetWait_v2", pynvml.NVML_ERROR_GPU_IS_LOST)
    rig.machine.fault("0", "xid=48")
    assert [rig.watcher.fetch(), rig.watcher.fetch()] == [False, True]
    assert [each.code for each in rig.buffer.take().xids] == [48]


def test_a_storm_that_nobody_reads_is_one_entry_and_blocks_nothing(rig):
    rig.watcher.fetch()
    rig.machine.fault("0", "xid=62")
    rig.machine.fault("0", "xid=45*10000")
    rig.machine.fault("0", "xid=1234")
    rig.watcher.fetch()
    found = [(each.code, each.count) for each in rig.buffer.take().xids]
    assert (found, len(rig.wake_ups)) == ([(62, 1), (45, 10_000), (999, 1)], 1)


def test_a_watcher_that_is_stuck_in_the_driver_is_not_doubled(rig):
    inside, release = threading.Event(), threading.Event()
    rig.tap.bend("nvmlEventSetWait_v2", lambda *_: (inside.set(), release.wait(TIMEOUT)))
    (stuck := threading.Thread(target=rig.watcher.fetch)).start()
    assert inside.wait(TIMEOUT)
    rig.watcher.follow(pynvml.nvmlDeviceGetHandleByIndex(0), "GPU-x")
    assert not rig.watcher.fetch()
    assert "nvmlEventSetFree" not in rig.tap.calls
    rig.machine.fault("0", "xid=31")
    release.set()
    stuck.join()
    rig.watcher.fetch()
    assert [each.code for each in rig.buffer.take().xids] == [31]


def test_one_thread_does_all_until_it_is_stuck():
    release, done, before = threading.Event(), [], set(threading.enumerate())
    pool = ThreadPool(lambda: None, timeout=0)
    pool.put([lambda: done.append(threading.get_ident())] * 8)
    wait_for(lambda: len(done) == 8)
    assert len(set(done)) == 1
    pool.put([release.wait, release.wait, lambda: done.append("third")])
    wait_for(lambda: pool.grow_if_stuck() and "third" in done)
    pool.put([lambda: done.append("later")])
    wait_for(lambda: "later" in done)
    release.set()
    wait_for(lambda: len(set(threading.enumerate()) - before) == 1)


def test_a_partitioned_gpu_registers_once_however_its_slices_change(node):
    node.machine.create("h100")
    node.add_slice(0, "3g.40gb", 0)
    node.start()
    node.cycle()
    assert node.tap.calls.count("nvmlDeviceRegisterEvents") == 1
    instance = node.add_slice(0, "3g.40gb", 4)
    node.machine.fault("0:4", "xid=31")
    assert xids(node.cycle(), gi=instance) == {31: 1}
    assert "nvmlDeviceRegisterEvents" not in node.tap.calls


def test_a_stuck_registration_costs_neither_values_nor_the_others_xids(machine, serve):
    machine.create("h100*2")
    machine.fault("0", "stall=nvmlDeviceRegisterEvents")
    agent = serve()
    agent.until(lambda scrape: scrape.find("DCGM_FI_PROF_GR_ENGINE_ACTIVE", gpu=0))
    machine.fault("1", "xid=31")
    scrape = agent.until(lambda scrape: xids(scrape, gpu=1))
    assert (healthy(scrape), scrape.find("DCGM_FI_DEV_XID_ERRORS", gpu=0)) == ([1, 1], [])


def test_only_a_partitioned_gpus_events_are_waited_for(node):
    node.machine.create("h100*2")
    node.add_slice(1, "1g.10gb", 0)
    node.start()
    node.cycle()
    waits = []
    node.tap.bend("nvmlEventSetWait_v2", lambda *args: waits.append(args[2].value))
    whole, partitioned = (ListeningGpuTask(reader, deque()) for reader in node.readers)
    whole.begin_listening()()
    assert waits == [0]
    partitioned.begin_listening()()
    wait_for(lambda: 1000 in waits)
    assert partitioned.begin_listening() is None
    partitioned.reader.has_slices = False
    wait_for(partitioned.begin_listening)


def test_a_bug_in_one_fetch_does_not_end_the_fetching(node, capsys):
    node.machine.create("h100")
    node.start()
    node.cycle()
    task = ListeningGpuTask(node.readers[0], deque())
    node.tap.hooks["nvmlEventSetWait_v2"] = lambda *_: 1 / 0
    for _ in range(2):
        task.begin_listening()()
    del node.tap.hooks["nvmlEventSetWait_v2"]
    node.machine.fault("0", "xid=31")
    task.begin_listening()()
    assert [each.code for each in node.events.take().xids] == [31]
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_the_running_agent_hears_a_storm_from_a_gpu_that_hangs(machine, serve):
    machine.create("h100*2")
    machine.add_slice("0", "7g.80gb", 0)
    agent = serve("--interval", "1h")
    agent.until(lambda scrape: scrape.value("DCGM_FI_DEV_XID_ERRORS", gpu=0, gi=None) == 0)
    machine.fault("0", "hang")
    machine.fault("0:0", "xid=31")
    for fault in ("xid=119", *(f"xid={code}*100" for code in range(200, 300))):
        machine.fault("0", fault)
    scrape = agent.until(lambda scrape: sum(xids(scrape).values()) == 10_002)
    assert (healthy(scrape), issues(scrape)[0]) == ([0, 0, 1], ("xid_119", "reset"))
    assert "XID 119" in agent.log
    assert len(agent.log.splitlines()) < 50


def test_a_driver_that_refuses_the_unavailable_event_still_reports_xids(node):
    node.machine.create("h100")
    node.machine.load_driver("550.90.07")
    node.start()
    node.cycle()
    node.machine.fault("0", "xid=62")
    assert xids(node.cycle()) == {62: 1}


@pytest.mark.parametrize("also", ["nothing", "kernel log", "XID event"])
@pytest.mark.parametrize(("fault", "code"), [("gsp-timeout=0.001", 119), ("fallen-off", 79)])
def test_the_unavailable_event_counts_once_as_the_xid_that_caused_it(node, fault, code, also):
    node.machine.create("h100*2")
    node.start()
    node.cycle()
    node.machine.fault("0", fault)
    if also == "kernel log":
        log_xid(node, 0, code)
        node.agent.health.read_kernel_log(at_once=True)
    elif also == "XID event":
        node.machine.fault("0", f"xid={code}")
    scrape = node.cycle()
    assert (xids(scrape), issues(scrape)[0][0]) == ({code: 1}, f"xid_{code}")


def test_the_code_in_an_unavailable_event_is_believed(rig):
    rig.watcher.fetch()
    rig.machine.fault("0", "gsp-timeout=0.001")
    rig.tap.bend("nvmlEventSetWait_v2", lambda _, out, __: setattr(out._obj, "eventData", 175))
    rig.watcher.fetch()
    assert [each.code for each in rig.buffer.take().xids] == [175]


def test_a_gpu_that_times_out_is_not_asked_about_each_event(rig):
    rig.watcher.fetch()
    for _ in range(3):
        rig.machine.fault("0", "gsp-timeout=0.001")
        rig.watcher.fetch()
    assert [(each.code, each.count) for each in rig.buffer.take().xids] == [(119, 3)]
    assert sum("Temperature" in each for each in rig.tap.calls) == 1
