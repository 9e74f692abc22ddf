"""Compares gpuwarden, its released commit, nvitop-exporter and the floor, on one NVML.

Its arguments are the folder of the released commit, and the program nvitop-exporter.
"""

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

STARTS = 11
PROCESSES = 200
WARM_UP = 5
SECONDS = 60
SECONDS_WITH_GZIP = 10
SECONDS_ALONE = 10
OURS, RELEASED, NVITOP, FLOOR = range(4)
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
    programs: list[Program], gpus: int, encoding: bytes, duration: int
) -> list[tuple[int, float, float]]:
    """Each one's series, median latency and share of a core."""
    with contextlib.ExitStack() as stack:
        exporters = [stack.enter_context(running(each)) for each in programs]
        for each in exporters:
            each.await_gpus(gpus)
            each.encoding = encoding
        scrape_each_second(exporters, WARM_UP)
        before = [each.cpu_seconds() for each in exporters]
        latencies = scrape_each_second(exporters, duration)
        return [
            (each.series, statistics.median(seconds), (each.cpu_seconds() - earlier) / duration)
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


def agent(name: str, source: Path, folder: Path, *flags: str) -> Program:
    """As by default, it keeps looking for Slurm, here among a made-up host's processes."""
    command = ["env", f"PYTHONPATH={source}", COMMAND, "serve", "--listen=127.0.0.1:PORT"]
    command += ["--interval=1s", f"--state-dir={tempfile.mkdtemp(dir=folder)}"]
    command += ["--slurm=auto", f"--host-root={folder}/host", *flags]
    return Program(name, command, "DCGM_FI_DEV_GPU_TEMP")


def in_a_cluster(name: str, source: Path, folder: Path, uuids: list[str]) -> tuple[float, float]:
    with cluster(Path(tempfile.mkdtemp(dir=folder)), uuids) as (flags, plugins):
        figures = memory_alone(agent(name, source, folder, *flags), len(uuids), b"pod_uid=")
        if len(plugins.usable()) != len(uuids):
            sys.exit(f"the device plugin of {name} did not offer every GPU")
    return figures


def main(released: Path, nvitop_exporter: str, folder: Path) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("the peers must have loopback only; run this with 'make bench'")
    listed = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True)
    if not (uuids := listed.stdout.split()):
        sys.exit("no libnvidia-ml.so.1 with a GPU can be loaded; put one on LD_LIBRARY_PATH")
    for pid in range(1, PROCESSES + 1):
        write(folder / f"host/proc/{pid}/comm", "sleep\n")
    # One job holds a GPU, so that the agent keeps a usage record.
    write(folder / "jobs/0", "1\n")
    jobs = f"--hpc-job-mapping-dir={folder}/jobs"
    sources = {"gpuwarden": Path(__file__).parents[1] / "src", "released": released / "src"}
    floor = [sys.executable, str(Path(__file__).with_name("floor.py")), "PORT"]
    nvitop = [nvitop_exporter, "--hostname=node", "--port=PORT", "--interval=1"]
    programs = [
        *(agent(name, source, folder, jobs) for name, source in sources.items()),
        Program("nvitop-exporter", nvitop, "gpu_temperature_C"),
        Program("floor", floor, "floor_0"),
    ]
    gpus = len(uuids)
    rounds = [[start_seconds(each, gpus) for each in programs] for _ in range(STARTS)]
    start = [statistics.median(each) for each in zip(*rounds, strict=True)]
    unused = agent("gpuwarden without the job", sources["gpuwarden"], folder)
    plain = side_by_side([*programs, unused], gpus, b"identity", SECONDS)
    series, scrape, cpu = zip(*plain, strict=True)
    # The floor does not compress.
    with_gzip = side_by_side(programs[:FLOOR], gpus, b"gzip", SECONDS_WITH_GZIP)
    memory = [memory_alone(programs[OURS], gpus, b"gpuwarden_usage_gpu_seconds_total{")[0]]
    memory += [memory_alone(each, gpus)[0] for each in programs[RELEASED:]]
    clusters = [in_a_cluster(name, source, folder, uuids) for name, source in sources.items()]

    print(f"{f'{gpus} GPUs':<16} Series     Scrape      CPU     Memory    Start")
    for n, program in enumerate(programs):
        print(
            f"{program.name:<16} {series[n]:>6} {1000 * scrape[n]:>7.2f} ms {cpu[n]:>8.2%}"
            f" {memory[n]:>6.1f} MiB {start[n]:>6.3f} s"
        )
    for program, (_, seconds, share) in zip(programs[:FLOOR], with_gzip, strict=True):
        print(f"{f'{program.name}, gzip':<23} {1000 * seconds:>7.2f} ms {share:>8.2%}")
    print(f"{unused.name:<34} {cpu[-1]:>8.2%}")
    for name, (mebibytes, share) in zip(sources, clusters, strict=True):
        print(f"{f'{name} in a cluster':<34} {share:>8.2%} {mebibytes:>6.1f} MiB")
    met = [
        verdict("scrape, ours over the floor's", scrape[OURS] / scrape[FLOOR], at_most=1.3),
        verdict("CPU, nvitop-exporter's over ours", cpu[NVITOP] / cpu[OURS], at_least=3),
        verdict("memory in MiB", memory[OURS], at_most=64),
        verdict("memory in a cluster, in MiB", clusters[OURS][0], at_most=85),
        verdict("start, ours over the floor's", start[OURS] / start[FLOOR], at_most=2),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2], Path(scratch))
