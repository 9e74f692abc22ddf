"""Switches and Grace CPUs beside the agent of `node`, whose sources the test plays."""

import time
from unittest import mock

from gpuwarden.driver.worker.dcgm.engine import Engine
from gpuwarden.driver.worker.dcgm.switches import SwitchCollector
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.sim.dcgm import Library
from rigs.dcgm import SHARED, DcgmNode
from rigs.node import finish


def start_feed(node, name):
    """Build the agent's sources without running them, and return the feed of that name."""
    entities = node.agent.cycle.entities
    with mock.patch.object(node.agent.tasks, "supervise"):
        entities.keep_reading()
    return entities.feeds.get(name)


def findings(node):
    """Return what `doctor` says of the entities, as one text."""
    found = finish(node.agent.cycle.entities.findings())
    return "\n".join(f"{each.level}: {each.text}; {each.remedy}" for each in found)


class SwitchNode(DcgmNode):
    """The switches' worker and the simulated DCGM in the test's process."""

    def start(self, *rows, **options):
        counters = self.node.counters("DCGM_FI_DEV_GPU_TEMP", *rows) if rows else None
        self.node.start(**{"counters": counters, "dcgm_engine": SHARED, "interval": "1s"} | options)
        self.source, self._collector = start_feed(self.node, "nvswitch").source, None

    def poll(self):
        try:
            if not self._collector:
                self.library = Library(self.machine.folder, lambda: time.time() + self.skew)
                engine = Engine(self.library, self.source.config.engine)
                self._collector = SwitchCollector(engine, self.source.config, self.source._take)
            self._collector.poll()
        except DriverGoneError as error:
            self._collector = None
            self.source._take(error.outage)

    def after(self, seconds):
        for _ in range(round(2 * seconds)):
            self.node.now += 0.5
            self.poll()
        return self.node.cycle(seconds=0)


class GraceHost:
    """The files of a host with two Grace CPUs of three cores each, and a GPU's NUMA node."""

    def __init__(self, root):
        self.root = root
        self.ticks = {core: [1000] * 10 for core in range(6)}
        self.write("sys/devices/soc0/soc_id", "jep106:036b:0241")
        self.write("sys/devices/system/node/has_cpu", "0-1")
        self.write("sys/devices/system/node/node2/cpulist", "")
        for socket, (cores, package) in enumerate((("0-2", 36), ("3,4-5", 3690))):
            self.write(f"sys/devices/system/node/node{socket}/cpulist", cores)
            for core in range(3 * socket, 3 * socket + 3):
                folder = f"sys/devices/system/cpu/cpu{core}"
                self.write(f"{folder}/topology/physical_package_id", package)
                self.write(f"{folder}/cpufreq/scaling_cur_freq", 3_100_000 + core)
            self._add_sensors(socket)
        self.spend()

    def _add_sensors(self, socket):
        # The kernel's numbers of zones and meters say nothing of the socket.
        zone, other = (f"sys/class/thermal/thermal_zone{n - socket}" for n in (1, 3))
        self.write(f"{other}/device/description", f"Thermal Zone Skt{socket} TJMin")
        self.write(f"{other}/temp", 20_000)
        self.write(f"{zone}/device/description", f"Thermal Zone Skt{socket} TJMax")
        self.write(f"{zone}/temp", 43_900 + 1000 * socket)
        for number, (kind, limit) in enumerate((("critical", 104_500), ("passive", 95_000))):
            self.write(f"{zone}/trip_point_{number}_type", kind)
            self.write(f"{zone}/trip_point_{number}_temp", limit)
        meters = {"Module": 410, "Grace": 95, "CPU": 70, "SysIO": 2}
        for number, (kind, watts) in enumerate(meters.items()):
            meter = f"sys/class/hwmon/hwmon{4 * socket + number}/device"
            self.write(f"{meter}/power1_oem_info", f"{kind} Power Socket {socket}")
            self.write(f"{meter}/power1_average", (watts + socket) * 10**6 + 500_000)
            self.write(f"{meter}/power1_cap", (watts + 155) * 10**6)

    def write(self, name, content):
        path, draft = self.root / name, self.root / "draft"
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f"{content}\n")
        draft.replace(path)

    def spend(self, *default, **by_core):
        """Add ticks, in the order of /proc/stat's columns. `core2=` gives that core its own."""
        for core, ticks in self.ticks.items():
            for column, more in enumerate(by_core.get(f"core{core}", default)):
                ticks[column] += more
        lines = [f"cpu{core} {' '.join(map(str, e))}" for core, e in self.ticks.items()]
        self.write("proc/stat", "\n".join(["cpu  1 2 3 4 5 6 7 8 9 10", *lines, "ctxt 77"]))
