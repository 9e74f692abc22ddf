"""Compares the server's CPU time for a month's bill of 1,000 GPUs with `report idle` for 8."""

import json
import subprocess
import sys
import time
from datetime import UTC, datetime

from backfill import cpu_seconds, lines, prometheus_with
from rigs.agent import COMMAND

HOUR, DAY = 3600, 86_400
MONTH = 30 * DAY
START = int(time.time()) // DAY * DAY - 32 * DAY
NODES, TEAMS = 125, 4
# Every 15 s would be 430 million samples. The report reads one chunk of each series at each look,
# whatever the interval, so only the nodes that it must read in full are scraped that often.
RARE, OFTEN = 288, 15
BRIEF_NODES = 5


def series(name, labels, times, value):
    return lines(f"gpuwarden_{name}", labels, ((START + at, value(at)) for at in times))


def counters(node, account, first, last, scrapes):
    """Yield the series of a team that holds two GPUs from `first` to `last`."""
    labels = {"node_name": node, "source": "slurm", "model": "H100", "account": account}
    times = [at for at in scrapes if first <= at < last + 7 * DAY]
    yield series("usage_start_timestamp_seconds", labels, times, lambda _: START + first)
    rates = {"gpu_seconds": 2, "measured_gpu_seconds": 2, "busy_gpu_seconds": 1}
    for name, rate in (rates | {"energy_joules": 700}).items():
        yield series(
            f"usage_{name}_total", labels, times, lambda at, r=rate: r * (min(at, last) - first)
        )


def fleet():
    """On each node, one of four teams makes way for another in the middle of the month."""
    scrapes = range(-RARE, MONTH + RARE, RARE)
    for n in range(NODES):
        node, change = f"gpu{n}", 10 * DAY + n * HOUR
        for team in range(1, TEAMS):
            yield from counters(node, f"team{(n + team) % 40}", -DAY, 2 * MONTH, scrapes)
        yield from counters(node, "early", -DAY, change, scrapes)
        yield from counters(node, "late", change, 2 * MONTH, scrapes)
        for gpu in range(8):
            for at in range(0, MONTH, 6 * HOUR):
                job = {"UUID": f"GPU-{n}-{gpu}", "source": "slurm", "job_id": f"{n}{gpu}{at}"}
                yield series("owner_info", job | {"node_name": node}, [at], lambda _: 1)
    for n in range(BRIEF_NODES):
        first = (1 + 5 * n) * DAY + HOUR
        times = range(first, first + DAY + 1, OFTEN)
        yield from counters(f"cloud{n}", "cloud", first, first + DAY, times)


def one_node():
    """Eight GPUs run jobs of 3 minutes, as an agent without counters shows them."""
    scrapes = range(0, MONTH, OFTEN)
    for gpu in range(8):
        device = {"node_name": "gpu0", "gpu": gpu, "UUID": f"GPU-{gpu}"}
        yield series("device_info", device, scrapes, lambda _: 1)
        yield series("device_share_ratio", device, scrapes, lambda _: 1)
        yield series("device_busy_seconds_total", device, scrapes, lambda at: at / 2)
        yield series("device_read_timestamp_seconds", device, scrapes, lambda at: START + at)
        for at in range(0, MONTH, 180):
            job = {"source": "slurm", "job_id": f"{gpu}-{at}", "account": "short"}
            yield series("owner_info", device | job, range(at, at + 180, OFTEN), lambda _: 1)


def cost(history, kind):
    """Run a report on this history. Return its JSON, the server's CPU time and the wall time."""
    with prometheus_with(history) as server:
        since, until = (datetime.fromtimestamp(START + e, UTC).isoformat() for e in (0, MONTH))
        command = [COMMAND, "report", kind, "--by", "account", "--json", "--since", since]
        command += ["--until", until, "--prometheus", server.url]
        before, began = cpu_seconds(server), time.monotonic()
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        return found, cpu_seconds(server) - before, time.monotonic() - began


def main():
    bill, of_bill, wall = cost(fleet(), "usage")
    hours, truth = bill["total"]["gpu_hours"], 8 * NODES * 720 + 2 * BRIEF_NODES * 24
    print(f"report usage, 1,000 GPUs: {of_bill:.1f} s of the server's CPU, {wall:.1f} s in all")
    print(f"  {hours:,.1f} GPU-hours, of a true {truth:,}", flush=True)
    _, of_idle, wall = cost(one_node(), "idle")
    print(f"report idle from scrapes, 8 GPUs: {of_idle:.1f} s of CPU, {wall:.1f} s in all")
    return of_bill >= of_idle or abs(hours - truth) > 0.1


if __name__ == "__main__":
    sys.exit(main())
