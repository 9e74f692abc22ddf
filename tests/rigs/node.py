"""The whole way of the data in one process, on a clock that only the test moves."""

import asyncio
import atexit
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pynvml

from gpuwarden.agent.core import Agent
from gpuwarden.agent.settings import load_settings
from gpuwarden.driver.protocol import DropBaseline
from gpuwarden.driver.supervisor import Supervisor
from gpuwarden.driver.worker.gpu import GpuReader
from gpuwarden.driver.worker.xids import XidBuffer
from gpuwarden.health import host_reader
from gpuwarden.model.sample import Sample
from gpuwarden.sim.machine import Machine
from gpuwarden.sim.nvml import Library
from gpuwarden.sim.nvml.gpm import SampleBuffer
from rigs.scrape import Scrape

# A new loop for each call would cost as much as the rest of a cycle.
_loop = asyncio.new_event_loop()
atexit.register(_loop.close)


def finish(coroutine):
    """Run a coroutine to its end, also from inside another event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    try:
        return _loop.run_until_complete(coroutine)
    finally:
        for task in (left := asyncio.all_tasks(_loop)):
            task.cancel()
        if left:
            _loop.run_until_complete(asyncio.wait(left))


class Tap:
    """Lies between pynvml and the simulated library, to count calls and to bend answers."""

    def __init__(self, library):
        self.library = library
        self.calls = []
        self.hooks = {}

    def __getattr__(self, name):
        real = getattr(self.library, name)

        def call(*args):
            self.calls.append(name)
            hook = self.hooks.get(name)
            return hook(real, *args) if hook else real(*args)

        return call

    def fail(self, name, code):
        self.hooks[name] = lambda *_: code

    def fail_once(self, name, code, *, after=0):
        codes = iter([None] * after + [code])
        self.hooks[name] = lambda real, *args: next(codes, None) or real(*args)

    def bend(self, name, change):
        """Let `change` see the arguments after the real call has filled them in."""

        def hook(real, *args):
            code = real(*args)
            change(*args)
            return code

        self.hooks[name] = hook

    def bend_metric(self, metric_id, **members):
        def change(request):
            for metric in request._obj.metrics[: request._obj.numMetrics]:
                if metric_id in (None, metric.metricId):
                    for member, value in members.items():
                        setattr(metric, member, value)

        self.bend("nvmlGpmMetricsGet", change)

    @property
    def live_buffers(self):
        objects = self.library.session.objects.values()
        return sum(isinstance(each, SampleBuffer) for each in objects)


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.now = 1000.0
        self.machine = Machine(folder / "machine", self.clock)
        self.host_root = folder / "host"
        self.boot("first")
        self.kernel_log = self.host_root / "dev/kmsg"
        self.kernel_log.parent.mkdir()
        self.kernel_log.touch()
        self.tap = self.agent = None
        self.environ = {}

    def clock(self):
        return self.now

    def boot(self, boot_id):
        path = self.host_root / "proc/sys/kernel/random/boot_id"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(boot_id + "\n")

    def counters(self, *rows):
        path = self.folder / "counters.csv"
        path.write_text("".join(f"{row if ',' in row else row + ', gauge'}\n" for row in rows))
        return path

    def start(self, **options):
        flags = {"node-name": "node", "state-dir": self.folder, "host-root": self.host_root}
        flags |= {name.replace("_", "-"): value for name, value in options.items()}
        self.settings = load_settings(
            {name: str(value) for name, value in flags.items() if value is not None},
            {"GPUWARDEN_SIM": str(self.machine.folder), "PATH": os.defpath} | self.environ,
        )
        if self.agent:
            self.agent.health.close()
            self.agent.history.close()
        # The real wiring, but not started: the test plays the worker, and calls each stage itself.
        with mock.patch.object(Supervisor, "drop_baseline", self.drop_baseline):
            self.agent = Agent(self.settings, self.clock)
        finish(self.agent.health.load())
        finish(self.agent.known_gpus.load())
        self.host_due = self.now
        self.replace_worker()

    def replace_worker(self):
        self.stop()
        pynvml.nvmlLib = self.tap = Tap(Library(self.machine.folder, self.clock))
        pynvml.nvmlInit()
        self.reading = self.agent.read_config(self.settings)
        self.events = XidBuffer()
        indexes = range(pynvml.nvmlDeviceGetCount())
        self.readers = [
            GpuReader(index, self.reading, self.events, self.clock) for index in indexes
        ]

    def source_named(self, name):
        return next((each for each in self.agent.owners.sources if each.name == name), None)

    def drop_baseline(self, *device):
        for reader in self.readers:
            reader.drop_baseline(DropBaseline(*device))

    def stop(self):
        if self.tap:
            self.tap.library.nvmlShutdown()
        pynvml.nvmlLib = self.tap = None
        pynvml._nvmlGetFunctionPointer_cache.clear()

    def cycle(self, count=1, seconds=None):
        for _ in range(count):
            self.now += self.settings.interval if seconds is None else seconds
            self.agent.publish(self.sample())
        return self.scrape()

    def sample(self):
        self.tap.calls.clear()
        reports = tuple(reader.read() for reader in self.readers)
        self.pass_on_events()
        origins = self.agent.processes.origins(pid for each in reports for pid in each.pids)
        sample = Sample(self.now, len(reports), reports)
        self.agent.cycle.origins.take(sample, origins)
        self.agent.cycle.take(sample)
        finish(self.agent.known_gpus.save())
        seen = self.agent.observe()
        # In the agent, a task of its own does this.
        if self.agent.health.host.is_asked or self.now >= self.host_due:
            self.host_due = self.now + host_reader.PERIOD
            finish(self.agent.health.host.read())
            seen = self.agent.observe()
        return seen

    def pass_on_events(self):
        """In the worker, the collector has this done every second."""
        for reader in self.readers:
            reader.xids.fetch()
        self.agent.take(self.events.take())

    def scrape(self):
        return Scrape(self.agent.page.body.plain.decode())

    def add_slice(self, gpu, profile, start, load=0, **more):
        """Returns the instance id."""
        self.machine.add_slice(str(gpu), profile, start, **more)
        self.machine.load(f"{gpu}:{start}", load)
        slices = self.machine.describe()["gpus"][gpu]["slices"]
        return next(each["gi"] for each in slices if each["start"] == start)
