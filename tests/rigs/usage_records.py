"""Made-up usage records, and a store to put them in."""

import time

from gpuwarden.model.usage import UsageRecord, UsedGpu
from gpuwarden.usage.settings import UsageSettings
from gpuwarden.usage.store import UsageStore, store_path

# 2026-03-01 03:00 UTC.
START = 1_772_334_000.0


def record(job, user="alice", gpu=0, **changes):
    """An hour of a Slurm job on a GPU that was well used."""
    usual = {
        "id": f"{job}/{gpu}",
        "node_name": "gpu12",
        "owner": {"source": "slurm", "job_id": str(job), "user": user},
        "uid": {"alice": 5001, "bob": 5002}[user],
        "gpu": UsedGpu(index=gpu, uuid=f"GPU-{gpu}", model="NVIDIA H100 80GB HBM3"),
        "start": START,
        "end": START + 3600,
        "is_running": False,
        "gpu_seconds": 3600.0,
        "measured_gpu_seconds": 3600.0,
        "busy_gpu_seconds": 3240.0,
        "energy_joules": 1_800_000.0,
        "peak_memory_bytes": 60 * 2**30,
    }
    return UsageRecord(**usual | changes)


def new_store(folder, clock=time.monotonic, max_age=90 * 86_400, max_mib=128):
    settings = UsageSettings(
        usage=True, usage_max_age=max_age, usage_max_mib=max_mib, owner_totals=False
    )
    return UsageStore(store_path(folder, is_simulated=False), settings, clock)


async def save(store, finished=(), running=(), counters=(), now=START + 3600):
    if not store.is_loaded:
        await store.load()
    for each in finished:
        store.finish(each)
    await store.save(running, counters, now)
