"""A real Prometheus on loopback, and made-up history to fill it with."""

import json
import math
import os
import re
import subprocess
import urllib.parse
import urllib.request
from collections import defaultdict
from dataclasses import dataclass, field

from rigs.agent import TIMEOUT, direct, wait_for
from rigs.programs import needed


def go_environment():
    """Return an environment in which Go's garbage collector runs seldom, to save CPU time."""
    return os.environ | {"GOGC": "800", "GOMEMLIMIT": "512MiB"}


def require_prometheus():
    for program in ("prometheus", "promtool"):
        needed(program, "prometheus")


class Prometheus:
    def __init__(self, folder, *flags, history=None, config=None, prefix=""):
        require_prometheus()
        folder.mkdir(exist_ok=True)
        if history:
            (folder / "history").write_text(history.text())
            backfill = ["promtool", "tsdb", "create-blocks-from", "--max-block-duration=2000h"]
            backfill += ["openmetrics", folder / "history", folder / "data"]
            done = subprocess.run(
                backfill, capture_output=True, text=True, timeout=TIMEOUT, env=go_environment()
            )
            assert done.returncode == 0, done.stderr
        (folder / "config.yml").write_text(json.dumps(config or {}))
        self._log = folder / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [
                    "prometheus",
                    f"--config.file={folder / 'config.yml'}",
                    f"--storage.tsdb.path={folder / 'data'}",
                    "--storage.tsdb.retention.time=1y",
                    "--web.listen-address=127.0.0.1:0",
                    f"--web.route-prefix={prefix or '/'}",
                    *flags,
                ],
                stderr=log,
                env=go_environment(),
            )
        try:
            self._logged("Server is ready")
            self.address = self._logged(r'"Listening on".* address=(\S+)')[1]
        except BaseException:
            self.stop()
            raise
        self.url = f"http://{self.address}{prefix}"

    def _logged(self, pattern):
        return wait_for(lambda: re.search(pattern, self._log.read_text()), self._log.read_text)

    def query(self, expression):
        form = urllib.parse.urlencode({"query": expression}).encode()
        with direct.open(f"{self.url}/api/v1/query", form, TIMEOUT) as response:
            return json.load(response)["data"]["result"]

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


@dataclass
class Hold:
    """An owner from `start` up to `end`. With a `share`, the load is its own part."""

    start: int
    end: int
    labels: dict
    load: float = 0
    memory: int = 0
    share: float | None = None
    proven: bool = False


@dataclass
class Device:
    holds: list[Hold]
    instance_id: str = ""
    size: float = 1
    # Pairs of times. While it warms up the counter is served; while unmeasured it is not.
    unmeasured: list = field(default_factory=list)
    warming: list = field(default_factory=list)


def _overlap(start, end, other_start, other_end):
    return max(0, min(end, other_end) - max(start, other_start))


def _in(time, stretches):
    return any(start <= time < end for start, end in stretches)


class History:
    """What agents would have served. It has no staleness markers, as after an outage."""

    def __init__(self, origin):
        self.origin = origin
        # Families that relabelling drops from now on.
        self.dropped = ()
        # Whether scrapes have `honor_labels` from now on, and devices say if they are allocated.
        self.honors_labels = True
        self.tells_allocated = False
        self.model = "H100"
        self._samples = defaultdict(list)

    def board(self, name, devices, times, *, interval=5, restart=math.inf, metered=True, **target):
        """Add a GPU that is scraped at `times`. It draws 100 W, and 300 W more under full load."""
        target = {"job": "gpuwarden", "instance": f"{name}:9400", "node_name": name} | target
        board = {"gpu": "0", "UUID": f"GPU-{name}"} | target
        for time in times:
            read = int(time // interval * interval)
            work = sum(
                device.size * hold.load * _overlap(hold.start, hold.end, -math.inf, read)
                for device in devices
                for hold in device.holds
            )
            if metered:
                self._add("board_energy_joules_total", board, time, 1e6 + 100 * read + 300 * work)
            if devices[0].instance_id:
                self._add("device_info", board | {"model": self.model}, time, 1)
                self._add("device_read_timestamp_seconds", board, time, self.origin + read)
            for device in devices:
                self._device(device, board, time, read, restart if read >= restart else -math.inf)

    def missing_gpu(self, name, bus, times, **more):
        """Add a GPU that NVML does not list to the node `name`."""
        labels = {"job": "gpuwarden", "instance": f"{name}:9400", "node_name": name} | more
        for time in times:
            self._add("device_info", labels | {"pci_bus_id": bus}, time, 1)

    def totals(self, node, holds, times, run=0, unmeasured=(), **target):
        """Add the totals of an owner that has one hold on each of some whole GPUs of a node."""
        target = {"job": "gpuwarden", "instance": f"{node}:9400", "node_name": node} | target
        own = {name: text for name, text in holds[0].labels.items() if name != "container"}
        labels = self._scraped(own | {"run": str(run)}, target)
        start, end = holds[0].start, holds[-1].end
        for time in (each for each in times if start <= each < end + 600):
            held = [_overlap(x.start, x.end, start, time) for x in holds]
            measured = [
                seconds - sum(_overlap(x.start, min(x.end, time), *gap) for gap in unmeasured)
                for x, seconds in zip(holds, held, strict=True)
            ]
            busy = sum(x.load * seconds for x, seconds in zip(holds, measured, strict=True))
            values = {"start_timestamp_seconds": self.origin + start}
            values["gpu_seconds_total"] = sum(held)
            values["measured_gpu_seconds_total"] = sum(measured)
            if sum(measured):
                values["busy_gpu_seconds_total"] = busy
                values["energy_joules_total"] = 100 * sum(measured) + 300 * busy
                values["peak_memory_bytes"] = max(x.memory for x in holds if x.start <= time)
            if time >= end:
                values["end_timestamp_seconds"] = self.origin + end
            for name, value in values.items():
                self._add(f"owner_{name}", labels, time, value)

    def series(self, name, gpu, times, value, **labels):
        """Add a series of the GPU `gpu`, whose value is a function of time. None is absent."""
        target = {"job": "gpuwarden", "instance": f"{gpu}:9400", "node_name": gpu}
        labels = target | {"gpu": "0", "UUID": f"GPU-{gpu}"} | labels
        for time in (each for each in times if value(each) is not None):
            self._add(name, labels, time, value(time))

    def _scraped(self, own, target):
        if self.honors_labels:
            return target | own
        return target | {f"exported_{k}" if k in target else k: text for k, text in own.items()}

    def _device(self, device, board, time, read, counting_since):
        labels, info = board, {"model": self.model}
        if device.instance_id:
            labels = board | {"GPU_I_ID": device.instance_id}
            info["profile"] = f"{round(device.size * 7)}g"
        holds = [hold for hold in device.holds if hold.start <= read < hold.end]
        self._add("device_read_timestamp_seconds", labels, time, self.origin + read)
        self._add("device_info", labels | info, time, 1)
        self._add("device_share_ratio", labels, time, device.size)
        self._add("device_memory_used_bytes", labels, time, sum(hold.memory for hold in holds))
        if _in(read, [(start + 1, end + 1) for start, end in device.warming]):
            self._add("profiling_state", labels | {"state": "warming"}, time, 1)
        if not _in(read, device.unmeasured):
            busy = 0
            for hold in device.holds:
                start, end = max(hold.start, counting_since), min(hold.end, read)
                blind = sum(_overlap(start, end, *x) for x in device.unmeasured + device.warming)
                busy += hold.load * (max(0, end - start) - blind)
            self._add("device_busy_seconds_total", labels, time, round(busy, 6))
        # Owners do not wait for the next reading.
        listed = [hold for hold in device.holds if hold.start <= time < hold.end]
        if self.tells_allocated:
            self._add("device_allocated", labels, time, int(bool(listed)))
        for hold in listed:
            owner = self._scraped(hold.labels, labels)
            self._add("owner_info", owner, time, 1)
            if hold.share:
                self._add("owner_share_ratio", owner, time, hold.share)
            if hold.proven:
                self._add("owner_memory_bytes", owner, time, hold.memory)
                self._add("owner_utilization_ratio", owner, time, hold.load)

    def _add(self, name, labels, time, value):
        if name not in self.dropped:
            self._samples[name, tuple(labels.items())].append(f" {value} {self.origin + time}\n")

    def text(self):
        lines = []
        for (name, labels), samples in sorted(self._samples.items()):
            pairs = ",".join(f'{label}="{_escaped(text)}"' for label, text in labels)
            lines += [f"gpuwarden_{name}{{{pairs}}}{sample}" for sample in samples]
        return "".join(lines) + "# EOF\n"


def _escaped(text):
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
