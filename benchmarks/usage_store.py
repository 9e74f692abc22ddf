"""Measures the store of usage records when its file is full. It takes about a minute."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpuwarden.model.usage import UsageRecord, UsedGpu
from gpuwarden.usage.settings import UsageSettings
from gpuwarden.usage.store import UsageStore, store_path
from gpuwarden.usage.store_types import Selection

MAX_MIB = 128
SETTINGS = UsageSettings(usage=True, usage_max_age=1e9, usage_max_mib=MAX_MIB, owner_totals=False)
GPU = UsedGpu(
    index=0, uuid=f"GPU-{'0' * 36}", model="NVIDIA H100 80GB HBM3", memory_total_bytes=80 * 2**30
)


def record(job, is_running=False):
    user, start = job % 50, 1.8e9 + job * 22.5
    labels = {"user": f"user{user}", "account": "physics", "partition": "gpu"}
    return UsageRecord(
        id=os.urandom(12).hex(),
        node_name="gpu12",
        owner={"source": "slurm", "job_id": str(job), **labels},
        run_id=f"{job}.0",
        details={"job_name": "train-resnet", "run": "0"},
        uid=1000 + user,
        gpu=GPU,
        start=start,
        end=start + 180,
        is_running=is_running,
        gpu_seconds=180.0,
        measured_gpu_seconds=178.123,
        busy_gpu_seconds=150.456,
        energy_joules=91234.567,
        peak_memory_bytes=60 * 2**30,
    )


def own_mib():
    """The resident memory of this process, with all that it shares with others."""
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


async def fill(path):
    store, count = UsageStore(path, SETTINGS), 0
    await store.load()
    while not path.exists() or path.stat().st_size < (MAX_MIB - 1) * 2**20:
        for job in range(count, count := count + 1000):
            store.finish(record(job))
        await store.save([], [], time.time())
    store.close()
    print(f"{MAX_MIB} MiB hold {count} records")


async def use(path):
    before, store = own_mib(), UsageStore(path, SETTINGS)
    await store.load()
    running, began = [record(job, is_running=True) for job in range(8)], time.process_time()
    for job in range(200):
        store.finish(record(10**6 + job))
        await store.save(running, [], time.time())
    print(f"A save takes {(time.process_time() - began) / 200 * 1000:.1f} ms of CPU time")
    print(f"Saving adds {own_mib() - before:.1f} MiB")
    after = 0
    while after is not None:
        after = (await store.page(Selection(), after)).next
    print(f"Saving, and reading all records, add {own_mib() - before:.1f} MiB")


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = store_path(Path(folder), is_simulated=False)
        asyncio.run(fill(path))
        subprocess.run([sys.executable, __file__, path], check=True)
        for args in (["--job", "100000"], ["--user", "user7"], ["--json"]):
            began = time.monotonic()
            command = [sys.executable, "-m", "gpuwarden", "usage", "--state-dir", folder, *args]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"usage {' '.join(args)} takes {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    asyncio.run(use(Path(sys.argv[1]))) if sys.argv[1:] else main()
