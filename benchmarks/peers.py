"""Compares gpuwarden, nvitop-exporter and the floor, on the same libnvidia-ml.so.1."""

import contextlib
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cluster import cluster
from exporters import Exporter, Program, running
from rigs.agent import COMMAND
from rigs.slurm import write
from timings import verdict

STARTS = 15
PROCESSES = 200
WARM_UP = 5
SECONDS = 120
SECONDS_ALONE = 20
_LIST_GPUS = """
import pynvml
pynvml.nvmlInit()
for index in range(pynvml.nvmlDeviceGetCount()):
    print(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
"""


def start_seconds(program: Program, gpus: int) -> float:
    began = time.perf_counter()
    with running(program) as exporter:
        exporter.await_gpus(gpus)
        return time.perf_counter() - began


def scrape_each_second(exporters: list[Exporter], seconds: int) -> list[list[float]]:
    """In turn, spread over the second."""
    latencies: list[list[float]] = [[] for _ in exporters]
    began = time.monotonic()
    for turn in range(seconds * len(exporters)):
        latencies[turn % len(exporters)].append(exporters[turn % len(exporters)].scrape())
        time.sleep(max(0.0, began + (turn + 1) / len(exporters) - time.monotonic()))
    return latencies


def side_by_side(
    programs: list[Program], gpus: int, encoding: bytes
) -> list[tuple[int, float, float]]:
    """Each one's series, median latency and share of a core."""
    with contextlib.ExitStack() as stack:
        exporters = [stack.enter_context(running(each)) for each in programs]
        for each in exporters:
            each.await_gpus(gpus)
            each.encoding = encoding
        scrape_each_second(exporters, WARM_UP)
        before = [each.cpu_seconds() for each in exporters]
        latencies = scrape_each_second(exporters, SECONDS)
        return [
            (each.series, statistics.median(seconds), (each.cpu_seconds() - earlier) / SECONDS)
            for each, seconds, earlier in zip(exporters, latencies, before, strict=True)
        ]


def memory_alone(program: Program, gpus: int, *must_serve: bytes) -> tuple[float, float]:
    """Alone, since neighbours would bear a part of the pages that they share. With its CPU."""
    with running(program) as exporter:
        exporter.await_gpus(gpus)
        scrape_each_second([exporter], WARM_UP)
        before = exporter.cpu_seconds()
        scrape_each_second([exporter], SECONDS_ALONE)
        if lacking := [each for each in must_serve if each not in exporter.page]:
            sys.exit(f"{program.name} did not serve {lacking}")
        return exporter.mebibytes(), (exporter.cpu_seconds() - before) / SECONDS_ALONE


def main(nvitop_exporter: str, folder: Path) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("the peers must have loopback only; run this with 'make bench'")
    listed = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True)
    if not (uuids := listed.stdout.split()):
        sys.exit("no libnvidia-ml.so.1 with a GPU can be loaded; put one on LD_LIBRARY_PATH")
    serve = [COMMAND, "serve", "--listen=127.0.0.1:PORT", "--interval=1s", f"--state-dir={folder}"]
    # As by default, it keeps looking for Slurm, here among a made-up host's processes.
    for pid in range(1, PROCESSES + 1):
        write(folder / f"host/proc/{pid}/comm", "sleep\n")
    serve += ["--slurm=auto", f"--host-root={folder}/host"]
    floor = [sys.executable, str(Path(__file__).with_name("floor.py")), "PORT"]
    nvitop = [nvitop_exporter, "--hostname=node", "--port=PORT", "--interval=1"]
    programs = [
        Program("gpuwarden", serve, "DCGM_FI_DEV_GPU_TEMP"),
        Program("nvitop-exporter", nvitop, "gpu_temperature_C"),
        Program("floor", floor, "floor_0"),
    ]
    gpus = len(uuids)
    rounds = [[start_seconds(each, gpus) for each in programs] for _ in range(STARTS)]
    start = [statistics.median(each) for each in zip(*rounds, strict=True)]
    series, scrape, cpu = zip(*side_by_side(programs, gpus, b"identity"), strict=True)
    # The floor does not compress.
    _, zipped_scrape, zipped_cpu = zip(*side_by_side(programs[:2], gpus, b"gzip"), strict=True)
    memory = [memory_alone(each, gpus)[0] for each in programs]
    with cluster(folder, uuids) as (flags, plugins):
        in_a_pod = programs[0]._replace(command=serve + flags)
        full_memory, full_cpu = memory_alone(in_a_pod, gpus, b"pod_uid=")
        if len(plugins.usable()) != gpus:
            sys.exit("the device plugin did not offer every GPU")

    print(f"{f'{gpus} GPUs':<16} Series     Scrape      CPU     Memory    Start")
    for n, program in enumerate(programs):
        print(
            f"{program.name:<16} {series[n]:>6} {1000 * scrape[n]:>7.2f} ms {cpu[n]:>8.2%}"
            f" {memory[n]:>6.1f} MiB {start[n]:>6.3f} s"
        )
    for n, program in enumerate(programs[:2]):
        name = f"{program.name}, gzip"
        print(f"{name:<23} {1000 * zipped_scrape[n]:>7.2f} ms {zipped_cpu[n]:>8.2%}")
    print(f"{'gpuwarden in a cluster':<34} {full_cpu:>8.2%} {full_memory:>6.1f} MiB")
    met = [
        verdict("scrape, ours over the floor's", scrape[0] / scrape[2], at_most=1.3),
        verdict("CPU, nvitop-exporter's over ours", cpu[1] / cpu[0], at_least=3),
        verdict("memory in MiB", memory[0], at_most=64),
        verdict("memory in a cluster, in MiB", full_memory, at_most=85),
        verdict("start, ours over the floor's", start[0] / start[2], at_most=2),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
