"""Times the start and the scrapes of `gpuwarden serve` on a simulated 8 x H100 node."""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpuwarden.sim.machine import Machine
from timings import report

STARTS = 10
SCRAPES = 200
GPUS = 8
GIVE_UP = 30.0


def scrape(connection: http.client.HTTPConnection) -> bytes:
    connection.request("GET", "/metrics")
    return connection.getresponse().read()


def wait_for_every_gpu(connection: http.client.HTTPConnection) -> None:
    deadline = time.monotonic() + GIVE_UP
    while time.monotonic() < deadline:
        try:
            if scrape(connection).count(b"\nDCGM_FI_DEV_GPU_TEMP{") == GPUS:
                return
        except ConnectionError:
            connection.close()
        time.sleep(0.002)
    sys.exit("the agent served no metrics")


def one_run(folder: Path) -> tuple[float, list[float]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("gpuwarden")), "serve", "--log-level", "error"]
    command += ["--listen", f"127.0.0.1:{port}", "--state-dir", str(folder)]
    command += ["--kubelet-socket", "off", "--slurm", "off"]
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=GIVE_UP)
    began = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | {"GPUWARDEN_SIM": str(folder)}) as agent:
        try:
            wait_for_every_gpu(connection)
            start, scrapes = time.perf_counter() - began, []
            for _ in range(SCRAPES):
                began = time.perf_counter()
                scrape(connection)
                scrapes.append(time.perf_counter() - began)
        finally:
            connection.close()
            agent.terminate()
    return start, scrapes


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Machine(Path(folder)).create(f"h100*{GPUS}")
        runs = [one_run(Path(folder)) for _ in range(STARTS)]
    report("start to first metrics", [start for start, _ in runs])
    report("scrape", [each for _, scrapes in runs for each in scrapes])


if __name__ == "__main__":
    main()
