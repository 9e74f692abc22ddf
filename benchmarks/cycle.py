"""The CPU time of a whole cycle on the simulated machine, less that machine's own.

It has all of one interval: the worker's readings and its fetches of events, their way to the agent,
the kubelet's replies, the processes' cgroups, ownership, usage with its saving, and the page with
its compression.

Its argument is the folder of the released commit, whose own form of this file measures it.
"""

import asyncio
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
import pynvml

from gpuwarden.base import gc_tuning
from gpuwarden.driver.protocol import LENGTH, frame
from gpuwarden.driver.worker.collector import EVENT_PERIOD
from gpuwarden.integrations.kubernetes.kubelet import PERIOD as KUBELET_PERIOD
from gpuwarden.integrations.kubernetes.pod_resources import KnownPods, messages, parse_reply
from gpuwarden.integrations.kubernetes.state import next_listing
from gpuwarden.model.sample import Sample
from gpuwarden.sim import kubelet
from rigs.node import Node, Tap
from rigs.scheduled import ScheduledNode
from timings import verdict

# So that each size is measured for about as long.
GPU_CYCLES = 960
WARM_UP = 3
ROUNDS = 3
EMPTY, FULL, TEN_TIMES = (8, 0, 0), (8, 7, 250), (80, 7, 2500)
_MEASURE = """
import pathlib, sys, tempfile, cycle
cycle.GPU_CYCLES, *size = map(int, sys.argv[1:])
with tempfile.TemporaryDirectory() as folder:
    milliseconds, calls = cycle.measure(cycle.ScheduledNode(pathlib.Path(folder)), *size)
print(milliseconds, calls.total())
"""
_decode = msgspec.msgpack.Decoder(Sample).decode


class Meter:
    """Takes the simulated library's place, and adds up the time that is spent in it."""

    def __init__(self, library: Any) -> None:
        self.seconds = 0.0
        self._library = library

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, name)

        def call(*args: Any) -> Any:
            began = time.thread_time()
            code = function(*args)
            self.seconds += time.thread_time() - began
            return code

        return call


def metering_seconds() -> float:
    """What a Meter adds to each call and does not count: reading that clock is a system call."""
    meter, calls = Meter(SimpleNamespace(nothing=int)), 200
    call, began = meter.nothing, time.thread_time()
    for _ in range(calls):
        call()
    return (time.thread_time() - began - meter.seconds) / calls


def pod_lists(node: Node, count: int) -> Iterator[bytes]:
    """Every pod has a sidecar and a slice: the first under DRA, the rest as replicas.

    From each list to the next, one pod in 250 is replaced.
    """
    slices = [(gpu, each) for gpu in node.machine.describe()["gpus"] for each in gpu["slices"]]
    pods = []
    for number in range(count):
        gpu, part = slices[number % len(slices)]
        held = kubelet.plugin_devices("nvidia.com/gpu", f"{part['uuid']}::{number}")
        if number < len(slices):
            name = f"gpu-{gpu['minor']}-mig-1g10gb-19-{part['start']}"
            held = kubelet.dra_claim("team", f"claim-{number}", ("gpu.nvidia.com", "node", name))
        pods.append(partial(kubelet.pod, "team", main=held, sidecar=b""))
    listed = [pod(f"workload-{number}") for number, pod in enumerate(pods)]
    for turn in itertools.count():
        for number in range(turn % 250, count, 250):
            listed[number] = pods[number](f"workload-{number}-{turn}")
        yield kubelet.reply(listed)


def measure(node: ScheduledNode, gpus: int, slices: int, pods: int) -> tuple[float, Counter[str]]:
    """The mean milliseconds of a cycle, and the NVML calls of a usual one."""
    node.machine.create(f"h100*{gpus}")
    for gpu in range(gpus):
        for start in range(slices):
            node.machine.add_slice(str(gpu), "1g.10gb", start)
            node.process(pid := 1000 + gpu * slices + start, f"workload-{pid}", "c" * 64)
            node.machine.load(f"{gpu}:{start}", 0.5, pid=pid, memory=2**30)
    replies, listing, seconds, calls = pod_lists(node, pods), None, [], []
    known: KnownPods = {}
    node.start()
    usage, runner = node.agent.add_usage(), asyncio.Runner()
    node.source_named("kubelet").is_current = lambda: True  # its task does not run here
    runner.run(usage.settle())
    tap: Tap = node.tap
    pynvml.nvmlLib = meter = Meter(tap)
    pynvml._nvmlGetFunctionPointer_cache.clear()
    for reader in node.readers:
        reader.with_processes = bool(pods)
    gc_tuning.tune_gc()  # as the agent and its worker do
    periodic_gc = gc_tuning.PeriodicGc(node.now)
    for _ in range(WARM_UP + GPU_CYCLES // gpus):
        tap.calls.clear()
        reply = next(replies)
        began, meter.seconds = time.thread_time(), 0.0
        for _ in range(round(node.settings.interval / KUBELET_PERIOD) - 1):
            parsed = parse_reply(messages.Reply.FromString(reply), known)
            listing = next_listing(listing, *parsed, node.now, node.now)
        node.now += node.settings.interval
        sample = Sample(node.now, gpus, tuple(reader.read() for reader in node.readers))
        for reader in node.readers * round(node.settings.interval / EVENT_PERIOD):
            reader.xids.fetch()
        origins = node.agent.processes.origins(pid for e in sample.reports for pid in e.pids)
        sample = _decode(frame(sample)[LENGTH.size :])
        node.agent.cycle.origins.take(sample, origins)
        node.agent.cycle.take(sample)
        seen = node.agent.observe()
        parsed = parse_reply(messages.Reply.FromString(reply), known)
        listing = next_listing(listing, *parsed, node.now, node.now)
        node.listing, node.has_kubelet = listing, bool(pods)
        node.agent.publish(seen)
        assert node.agent.page.body.gzipped
        periodic_gc.collect_if_due(node.now)
        spent, began = time.thread_time() - began, time.process_time()
        runner.get_loop().run_until_complete(usage.settle())  # it saves in a thread
        spent += time.process_time() - began
        seconds.append(spent - meter.seconds - len(tap.calls) * metering_seconds())
        calls.append(Counter(tap.calls))
    page = node.agent.page.body.plain
    assert page.count(b"\ngpuwarden_owner_info{") == pods
    assert page.count(b"\nDCGM_FI_PROF_GR_ENGINE_ACTIVE{") == gpus * max(1, slices)
    assert len(usage.running()) >= pods
    runner.close()
    node.stop()
    return 1000 * statistics.mean(seconds[WARM_UP:]), min(calls, key=Counter.total)


def measure_in(tree: Path, size: tuple[int, int, int]) -> tuple[float, int]:
    """Run `measure` in a new process, with the code of that tree."""
    path = os.pathsep.join(str(tree / each) for each in ("src", "tests", "benchmarks"))
    command = [sys.executable, "-P", "-c", _MEASURE, *map(str, (GPU_CYCLES, *size))]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})
    milliseconds, calls = output.split()
    return float(milliseconds), int(calls)


def main(released: Path) -> None:
    """The runs take turns, and the ratios are within a round, since a machine's speed drifts."""
    ours = Path(__file__).parents[1]
    runs = [(ours, EMPTY), (released, FULL), (ours, FULL), (ours, TEN_TIMES)]
    rounds = [[measure_in(*each) for each in runs] for _ in range(ROUNDS)]
    for (tree, (gpus, slices, pods)), *results in zip(runs, *rounds, strict=True):
        milliseconds, calls = map(statistics.median, zip(*results, strict=True))
        size = f"{gpus} GPUs, {gpus * slices} slices, {pods} pods"
        name = "gpuwarden" if tree is ours else "released"
        print(f"{name}, {size}: {milliseconds:.1f} ms, {calls} NVML calls")
    times = [[milliseconds for milliseconds, _ in each] for each in rounds]
    saving = statistics.median(full / earlier for _, earlier, full, _ in times)
    growth = statistics.median(large / full for _, _, full, large in times)
    is_cheap = verdict("a full node's cycle, over the released commit's", saving, at_most=0.7)
    scales = verdict("ten times that size, over it", growth, at_most=12)
    sys.exit(not (is_cheap and scales))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
