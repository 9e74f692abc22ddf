"""From a simulated GPU through the agent and a scraping Prometheus to a report."""

import json
import tempfile
import time
from pathlib import Path

import pytest

from gpuwarden.sim import demo, kubelet
from gpuwarden.sim.kubelet import running_kubelet
from rigs.agent import run, wait_for
from rigs.pods import listed_pods
from rigs.prometheus import Prometheus, require_prometheus


def scraping(folder, agent, **labels):
    targets = [{"targets": [agent.url.removeprefix("http://")], "labels": labels}]
    scrape = {"job_name": "gpuwarden", "scrape_interval": "300ms", "static_configs": targets}
    return Prometheus(folder / "prometheus", config={"scrape_configs": [scrape]})


def test_running_pods_are_reported_with_their_loads(tmp_path, machine, serve):
    require_prometheus()
    machine.create("h100*2")
    machine.load("1", 0.9, 4242, 2**31, False)

    async def list_pods():
        return demo.pod_list(machine)

    with tempfile.TemporaryDirectory() as short, running_kubelet(Path(short, "k"), list_pods):
        agent = serve("--interval", "1s", "--kubelet-socket", Path(short, "k"))
        with scraping(tmp_path, agent) as server:
            wait_for(lambda: server.query("count_over_time(gpuwarden_owner_info[1m]) > 12"))
            idle, busy = (
                json.loads(run("report", "pod", name, "--json", "--prometheus", server.url).stdout)
                for name in ("research/training-0", "research/training-1")
            )
    assert idle["total"]["mean_activity"] == 0
    assert busy["total"]["mean_activity"] == pytest.approx(0.9, abs=0.03)
    assert busy["total"]["peak_memory_bytes"] >= 2**31 > idle["total"]["peak_memory_bytes"]
    assert busy["total"]["energy_joules"] > idle["total"]["energy_joules"] > 0


def test_totals_match_the_records_across_a_restart_and_an_outage(tmp_path, machine, serve):
    """Prometheus starts last, without honor_labels. One pod has ended by then."""
    require_prometheus()
    machine.create("h100*2")
    gpus = [each["uuid"] for each in machine.describe()["gpus"]]
    machine.load("1", 0.9, 4242, 2**31, False)

    def has(family, name):
        return lambda scrape: scrape.find(f"gpuwarden_owner_{family}", pod=name)

    with tempfile.TemporaryDirectory() as short, listed_pods(Path(short, "k")) as pods:
        options = ("--owner-totals", "--kubelet-socket", pods.socket)
        agent = serve(*options)
        began = time.time()
        for name, uuid in zip(("brief", "long"), gpus, strict=True):
            pods.give(name, kubelet.plugin_devices("nvidia.com/gpu", uuid))
        agent.until(has("info", "brief"))
        seen = time.time()
        del pods[1]
        agent.until(has("end_timestamp_seconds", "brief"))
        agent.stop()
        agent = serve(*options)
        with scraping(tmp_path, agent, namespace="gpu-operator", pod="agent") as server:

            def report(name):
                done = run("report", "pod", f"ns/{name}", "--json", "--prometheus", server.url)
                assert done.returncode == 0, done.stderr
                return json.loads(done.stdout)

            wait_for(lambda: server.query("count_over_time(gpuwarden_owner_info[1m]) > 3"))
            running = report("long")
            removed = time.time()
            del pods[1]
            ended = 'gpuwarden_owner_end_timestamp_seconds{exported_pod="long"}'
            wait_for(lambda: server.query(ended))
            longest = time.time() - began
            reports = {name: report(name) for name in ("brief", "long")}
            usage = run(
                "usage",
                "--json",
                GPUWARDEN_SIM=machine.folder,
                GPUWARDEN_STATE_DIR=tmp_path / "state",
            )

    assert (running["is_estimate"], running["runs"][0]["is_running"]) == (False, True)
    for name, found in reports.items():
        [record] = [x for x in json.loads(usage.stdout)["records"] if x["owner"]["pod"] == name]
        assert (found["is_estimate"], found["runs"][0]["is_running"]) == (False, False)
        assert found["total"]["gpu_hours"] * 3600 == pytest.approx(record["gpu_seconds"], abs=0.01)
        assert found["total"]["energy_joules"] == pytest.approx(record["energy_joules"], abs=0.1)
    [device] = reports["long"]["devices"]
    assert removed - seen - 2 <= device["held_seconds"] <= longest + 2
    assert (device["gpu"], device["mean_activity"]) == ("1", pytest.approx(0.9, abs=0.05))
    assert reports["brief"]["devices"][0]["gpu"] is None
