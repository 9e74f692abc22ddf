"""DCGM's worker and its stand-in in the test's process, on the node's clock."""

import os
import time

from msgspec.structs import replace

from gpuwarden.driver.worker.dcgm.collector import DcgmCollector, DcgmProfiler
from gpuwarden.driver.worker.dcgm.engine import Engine
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.model.sample import Outage
from gpuwarden.sim.dcgm import Library

SHARED, EMBEDDED = "/simulated.sock", None


class DcgmNode:
    def __init__(self, node, monkeypatch):
        self.node, self.machine = node, node.machine
        # How far the engine's clock is ahead of ours.
        self.skew = 0
        monkeypatch.setattr(time, "monotonic", node.clock)
        monkeypatch.setattr(time, "time", lambda: 1_700_000_000 + node.now)
        monkeypatch.setattr(os, "environ", dict(os.environ))

    def create(self, models, version="4.6.0"):
        self.machine.create(models, dcgm=True)
        self.machine.set_dcgm("run", version)

    def start(self, address=SHARED, *, alone=True, **options):
        """Wire the agent with DCGM as its only source, or as a second one that profiles."""
        node = self.node
        node.start(dcgm_only=alone, dcgm_engine=address, interval="1s", **options)
        supervisor = node.agent.supervisor
        if not alone:
            node.agent.add_dcgm()
            supervisor = node.agent.cycle.dcgm.supervisor
            node.agent.cycle.dcgm.add_gpus({gpu["uuid"] for gpu in self.machine.describe()["gpus"]})
        # The supervisor is not started. This rig plays its worker.
        self._config, self._take = supervisor.config, supervisor._deliver
        self._collector = None

    def replace_worker(self, xids_known_until):
        self._config = replace(self._config, xids_known_until=xids_known_until)
        self._collector = None

    @property
    def engine(self):
        (engine,) = self.library.engines.values()
        return engine

    def poll(self):
        """Let the worker read once. Like the supervisor, start a new one after a failure."""
        self.problem = ""
        try:
            if not self._collector:
                self.library = Library(self.machine.folder, lambda: time.time() + self.skew)
                engine = Engine(self.library, self._config.engine)
                kind = DcgmProfiler if self.node.agent.cycle.dcgm else DcgmCollector
                self._collector = kind(engine, self._config, self._take)
            self._collector.poll()
        except DriverGoneError as error:
            self._collector, self.problem = None, str(error)
            self._take(Outage(self.problem))

    def run(self, seconds):
        """Run for that long, and return the scrape after each half second."""
        node, scrapes = self.node, []
        for _ in range(round(2 * seconds)):
            node.now += 0.5
            self.poll()
            node.agent.publish(node.sample() if node.agent.cycle.dcgm else node.agent.observe())
            scrapes.append(node.scrape())
        return scrapes

    def after(self, seconds):
        return self.run(seconds)[-1]

    def log_xid(self, gpu, code, seconds_ago=0):
        bus = self.machine.describe()["gpus"][gpu]["pci_bus_id"][4:-2].lower()
        stamp = round((self.node.now - seconds_ago) * 1e6)
        with (self.machine.folder / "kmsg").open("a") as log:
            log.write(f"4,1,{stamp},-;NVRM: Xid (PCI:{bus}): {code}, pid=1, name=job\n")
