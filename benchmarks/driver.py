"""What the agent asks of the driver, and what a slow driver or a lost GPU costs it.

Its argument is the folder of the released commit. Calls are counted on the simulated machine. CPU
time is measured on NVIDIA's mock NVML, named by LD_LIBRARY_PATH and MOCK_NVML_CONFIG.
"""

import asyncio
import compileall
import contextlib
import json
import operator
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from exporters import Exporter, Program, running
from gpuwarden.driver.gpu_search import LONGEST_PAUSE, GpuResponses, ProbeWorker
from gpuwarden.driver.process import START_LIMIT, Launcher
from gpuwarden.driver.protocol import ReadConfig
from gpuwarden.model.catalogue import DEFAULT_NAMES
from gpuwarden.model.devices import Gpu, Status
from gpuwarden.model.sample import GpuReport, Sample
from gpuwarden.model.selector import EVERYTHING
from gpuwarden.sim import kubelet
from rigs.agent import environment
from rigs.slurm import write
from timings import verdict

GPUS = 8
INTERVAL = 5
WARM_UP = 15
# Each period at which the worker reads something divides this.
SECONDS = 90
SEARCHES = 10
NAMES = ("now", "released")
DRIVERS = ("instant", "slow", "lost")
_TOTALS = struct.Struct("2q")
HERE = Path(__file__).parent
_MAKE_MACHINE = """
import json, pathlib, sys
from gpuwarden.sim.machine import Machine
machine, gpus, slices, is_busy = Machine(pathlib.Path(sys.argv[1])), *map(int, sys.argv[2:])
machine.create(f"h100*{gpus}")
for gpu in range(gpus):
    for start in range(slices):
        machine.add_slice(str(gpu), "1g.10gb", start)
    for number, device in enumerate([f"{gpu}:{e}" for e in range(slices)] or [str(gpu)]):
        machine.load(device, is_busy / 2, pid=1000 + 10 * gpu + number, memory=2**30)
print(json.dumps([e["uuid"] for g in machine.describe()["gpus"] for e in g["slices"] or [g]]))
"""


class Node(NamedTuple):
    name: str
    slices: int = 0
    is_busy: bool = True
    has_scheduler: bool = False


class Cost(NamedTuple):
    cpu: float
    # The part of it that the slow library takes to lock and to sleep.
    delay: float
    # The time for which that lock is held.
    held: float


NODES = (
    Node("idle GPUs", is_busy=False),
    Node("a user's process on each GPU"),
    Node("a pod on each GPU", has_scheduler=True),
    Node("a pod on each of 56 slices", slices=7, has_scheduler=True),
)


def agent(
    tree: Path, folder: Path, *flags: str, imports: Sequence[Path] = (), **variables: object
) -> contextlib.AbstractContextManager[Exporter]:
    """Run that tree's agent with its defaults, which include every check and the usage records."""
    variables["PYTHONPATH"] = os.pathsep.join(map(str, (tree / "src", *imports)))
    command = ["env", *(f"{name}={value}" for name, value in variables.items())]
    command += [sys.executable, "-m", "gpuwarden", "serve", "--listen=127.0.0.1:PORT"]
    command += [f"--state-dir={folder}/state", f"--host-root={folder}/host", *flags]
    write(folder / "host/proc/sys/kernel/random/boot_id", "first\n")
    write(folder / "host/dev/kmsg", "")
    return running(Program(folder.name, command, "DCGM_FI_DEV_GPU_TEMP"))


def scrape_for(exporters: Collection[Exporter], seconds: int) -> None:
    began = time.monotonic()
    for turn in range(1, seconds // INTERVAL + 1):
        time.sleep(max(0.0, began + turn * INTERVAL - time.monotonic()))
        for each in exporters:
            each.scrape()


@contextlib.contextmanager
def counting_agent(tree: Path, folder: Path, node: Node) -> Iterator[Exporter]:
    """Run an agent on a machine of its own tree's simulator. Its calls go to the file `calls`."""
    write(folder / "calls", "")
    shape = map(str, (folder / "machine", GPUS, node.slices, int(node.is_busy)))
    command = [sys.executable, "-c", _MAKE_MACHINE, *shape]
    uuids = json.loads(subprocess.check_output(command, env=environment(PYTHONPATH=tree / "src")))
    held = (kubelet.plugin_devices("nvidia.com/gpu", each) for each in uuids)
    reply = kubelet.reply(kubelet.pod("team", f"pod-{n}", main=e) for n, e in enumerate(held))

    async def list_pods() -> bytes:
        return reply

    socket = folder / "kubelet.sock"
    with (
        kubelet.running_kubelet(socket, list_pods),
        agent(
            *(tree, folder, f"--kubelet-socket={socket if node.has_scheduler else 'off'}"),
            imports=[HERE / "counting"],
            GPUWARDEN_SIM=folder / "machine",
            NVML_CALLS=folder / "calls",
        ) as exporter,
    ):
        exporter.await_gpus(GPUS)
        yield exporter
        assert exporter.page.count(b'pod="pod-') >= node.has_scheduler * len(uuids)


def in_a_minute(calls: Counter[str]) -> Counter[str]:
    """For one GPU. Its power is read once a cycle, which tells how many the log has caught."""
    minutes = calls["nvmlDeviceGetPowerUsage"] * INTERVAL / 60
    assert abs(minutes / GPUS * 60 - SECONDS) <= INTERVAL
    return Counter({name: count / minutes for name, count in calls.items()})


def judge_calls(node: Node, ours: Counter[str], theirs: Counter[str]) -> bool:
    print(f"NVML calls for each GPU and minute, with {node.name}")
    for name, calls in zip(NAMES, (ours, theirs), strict=True):
        print(f"    {name}: {calls.total():.0f}, {calls['nvmlEventSetWait_v2']:.0f} for events")
    changes = {name: ours[name] - theirs[name] for name in sorted(ours | theirs)}
    print("   ", ", ".join(f"{n:+.0f} {name[4:]}" for name, n in changes.items() if abs(n) >= 1))
    return verdict("    now over released", ours.total() / theirs.total(), at_most=1)


def build_slow_library(folder: Path) -> None:
    places = (Path(each) for each in os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    real = next((e for place in places for e in place.glob("libnvidia-ml.so.1")), None)
    if not (real and "MOCK_NVML_CONFIG" in os.environ):
        sys.exit("name NVIDIA's mock NVML in LD_LIBRARY_PATH and MOCK_NVML_CONFIG")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", real], text=True)
    names = re.findall(r" T (nvml\w+)$", symbols, re.MULTILINE)
    write(folder / "functions.h", "".join(f"FORWARD({each})\n" for each in names))
    options = ["-O2", "-shared", "-fPIC", f"-I{folder}", f'-DREAL_LIBRARY="{real.resolve()}"']
    output = folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", *options, "-o", output, HERE / "slow_nvml.c"], check=True)


@contextlib.contextmanager
def mock_agent(tree: Path, folder: Path, driver: str, slow_library: Path) -> Iterator[Exporter]:
    """Run an agent on a mock of its own, whose driver is one of `DRIVERS`."""
    write(folder / "totals", "\0" * _TOTALS.size)
    config = shutil.copy(os.environ["MOCK_NVML_CONFIG"], folder)
    variables = {"MOCK_NVML_CONFIG": config, "SLOW_NVML_TOTALS": folder / "totals"}
    if driver == "slow":
        variables["LD_LIBRARY_PATH"] = slow_library
    with agent(tree, folder, **variables) as exporter:
        exporter.await_gpus(GPUS)
        if driver == "lost":
            lost = {"version": 1, "devices": {"3": {"failure": {"mode": "lost"}}}}
            write(folder / "overrides.yaml", json.dumps(lost))
        yield exporter
        assert exporter.gpus == GPUS - (driver == "lost")


def cost_so_far(exporter: Exporter, folder: Path) -> Cost:
    held, delay = _TOTALS.unpack((folder / "totals").read_bytes())
    return Cost(exporter.cpu_seconds(), delay / 1e9, held / 1e9)


def search_seconds() -> float:
    """The CPU time of one search for a lost GPU, which is too rare to fall into the run."""
    worker = ProbeWorker(Launcher(None), ReadConfig(INTERVAL, EVERYTHING, DEFAULT_NAMES))
    (seen := GpuResponses(EVERYTHING)).note(Sample(0, GPUS, (GpuReport(Gpu(3), Status.LOST),)))
    before = sum(os.times()[:4])
    for _ in range(SEARCHES):
        assert asyncio.run(worker.probe(seen, START_LIMIT))
    return (sum(os.times()[:4]) - before) / SEARCHES


def judge_cpu(costs: dict[tuple[str, str], Cost]) -> list[bool]:
    print("CPU       Instant  1 ms a call  (the delay's own)  Lost GPU  Lock held")
    for name in NAMES:
        instant, slow, lost = (costs[name, each] for each in DRIVERS)
        print(
            f"{name:<8} {instant.cpu:>8.3%} {slow.cpu:>12.3%} {slow.delay:>18.3%}"
            f" {lost.cpu:>9.3%} {slow.held:>10.2%}"
        )
    instant, slow, lost = (costs["now", each] for each in DRIVERS)
    search = search_seconds()
    print(f"a search for the lost GPU, every {LONGEST_PAUSE:g} s: {search:.2f} s of CPU")
    print(f"1 ms a call less the delay, over instant: {(slow.cpu - slow.delay) / instant.cpu:.2f}")
    searching = lost.cpu + search / LONGEST_PAUSE
    return [
        verdict("CPU with 1 ms a call, over instant", slow.cpu / instant.cpu, at_most=1.3),
        verdict("CPU with a lost GPU, over healthy", searching / instant.cpu, at_most=1.5),
    ]


def main(released: Path, scratch: Path) -> None:
    build_slow_library(library := scratch / "library")
    trees = dict(zip(NAMES, (HERE.parent, released), strict=True))
    counted = {(e, name): scratch / f"{name}{n}" for n, e in enumerate(NODES) for name in NAMES}
    timed = {(name, each): scratch / f"{name}-{each}" for name in NAMES for each in DRIVERS}
    compileall.compile_dir(HERE.parent / "src", quiet=1)  # as in an installed package
    with contextlib.ExitStack() as stack:
        exporters = {}
        for (node, name), folder in counted.items():
            exporters[folder] = stack.enter_context(counting_agent(trees[name], folder, node))
        for (name, driver), folder in timed.items():
            exporters[folder] = stack.enter_context(
                mock_agent(trees[name], folder, driver, library)
            )
        scrape_for(exporters.values(), WARM_UP)
        for folder in counted.values():
            os.truncate(folder / "calls", 0)
        before = {key: cost_so_far(exporters[folder], folder) for key, folder in timed.items()}
        scrape_for(exporters.values(), SECONDS)
        calls = {key: Counter((e / "calls").read_text().split()) for key, e in counted.items()}
        after = {key: cost_so_far(exporters[folder], folder) for key, folder in timed.items()}
    met = [judge_calls(node, *(in_a_minute(calls[node, e]) for e in NAMES)) for node in NODES]
    spent = {key: map(operator.sub, after[key], before[key]) for key in timed}
    met += judge_cpu({key: Cost(*(e / SECONDS for e in each)) for key, each in spent.items()})
    sys.exit(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(temporary))
