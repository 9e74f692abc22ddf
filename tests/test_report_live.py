"""From a simulated GPU through the agent and a scraping Prometheus to a report."""

import json
import tempfile
from pathlib import Path

import pytest

from gpuwarden.sim import demo
from gpuwarden.sim.kubelet import running_kubelet
from rigs.agent import run, wait_for
from rigs.prometheus import Prometheus, require_prometheus


def test_running_pods_are_reported_with_their_loads(tmp_path, machine, serve):
    require_prometheus()
    machine.create("h100*2")
    machine.load("1", 0.9, 4242, 2**31, False)

    async def list_pods():
        return demo.pod_list(machine)

    with tempfile.TemporaryDirectory() as short, running_kubelet(Path(short, "k"), list_pods):
        agent = serve("--interval", "1s", "--kubelet-socket", Path(short, "k"))
        targets = [{"targets": [agent.url.removeprefix("http://")]}]
        scrape = {"job_name": "gpuwarden", "scrape_interval": "300ms", "static_configs": targets}
        with Prometheus(tmp_path / "prometheus", config={"scrape_configs": [scrape]}) as server:
            wait_for(lambda: server.query("count_over_time(gpuwarden_owner_info[1m]) > 12"))
            idle, busy = (
                json.loads(run("report", "pod", name, "--json", "--prometheus", server.url).stdout)
                for name in ("research/training-0", "research/training-1")
            )
    assert idle["total"]["mean_activity"] == 0
    assert busy["total"]["mean_activity"] == pytest.approx(0.9, abs=0.03)
    assert busy["total"]["peak_memory_bytes"] >= 2**31 > idle["total"]["peak_memory_bytes"]
    assert busy["total"]["energy_joules"] > idle["total"]["energy_joules"] > 0
