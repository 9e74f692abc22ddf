"""Prometheus's CPU time for the usage dashboard on a month of 1,000 GPUs, and for its rule."""

import json
import random
import sys
import time
import urllib.parse
import urllib.request

import yaml

from backfill import cpu_seconds, lines, prometheus_with
from rigs.dashboards import FOLDER, queries
from timings import report

HOUR, DAY, STEP = 3600, 86_400, 300
NOW = int(time.time()) // DAY * DAY
BEGIN = NOW - 38 * DAY
NODES, GPUS, TEAMS = 125, 8, 40
FAMILIES = ("gpu_seconds", "measured_gpu_seconds", "busy_gpu_seconds", "energy_joules")


def history():
    """Every hour, each node gives its GPUs to eight of its teams. So 1,000 counters always move."""
    chance = random.Random(1)
    for node in range(NODES):
        holders = [chance.sample(range(TEAMS), GPUS) for _ in range(BEGIN, NOW, HOUR)]
        for team in range(TEAMS):
            labels = {"node_name": node, "source": "slurm", "account": (node + team) % 100}
            recorded, total = [(BEGIN, 0)], 0
            for hour, teams in enumerate(holders):
                at = BEGIN + hour * HOUR
                if team in teams:
                    recorded += [(at + e, total + e) for e in range(STEP, HOUR + 1, STEP)]
                    total += HOUR
                elif at - recorded[-1][0] >= DAY:
                    recorded.append((at, total))
            daily = [(at, BEGIN) for at in range(BEGIN, NOW, DAY)]
            for of, samples in (("gpu_seconds", recorded), ("start_timestamp_seconds", daily)):
                yield lines("gpuwarden:team:counter", labels | {"start": BEGIN, "of": of}, samples)
            scrapes = [(at, BEGIN) for at in range(NOW - 2 * STEP, NOW, 15)]
            for name in ("start_timestamp_seconds", *(f"{each}_total" for each in FAMILIES)):
                yield lines(f"gpuwarden_usage_{name}", labels, scrapes)


def timed(server, title, expr):
    form, seconds = urllib.parse.urlencode({"query": expr, "time": NOW}).encode(), []
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(3):
        began = cpu_seconds(server)
        with direct.open(f"{server.url}/api/v1/query", form, 120) as response:
            found = json.load(response)["data"]["result"]
        seconds.append(cpu_seconds(server) - began)
    report(title, seconds)
    return sum(float(each["value"][1]) for each in found)


def main():
    groups = yaml.safe_load((FOLDER.parent / "rules/recording.yaml").read_text())["groups"]
    shown = queries({}, span=30 * DAY, dashboards=["usage"])
    column = next(each.expr for each in shown if (each.title, each.name) == ("Usage", "GPU-hours"))
    with prometheus_with(history()) as server:
        hours = timed(server, "A month's GPU-hours by account", column)
        timed(server, "The rule that reads them", f"count({groups[-1]['rules'][0]['expr']})")
    truth = NODES * GPUS * 30 * 24
    print(f"{hours:,.1f} GPU-hours, of a true {truth:,}")
    return abs(hours - truth) > 0.1


if __name__ == "__main__":
    sys.exit(main())
