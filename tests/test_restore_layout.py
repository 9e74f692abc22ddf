"""--restore-layout, on a simulated machine that reboots."""

import json
from pathlib import Path

import pytest

from gpuwarden.agent.repairs import layout_restorer
from gpuwarden.model.control import ApplyLayouts
from gpuwarden.repair.layout_requests import parse_layout_or_mode
from rigs.agent import wait_for
from rigs.requests import requests_for
from rigs.slurm import write

SPLIT = "1g.10gb@0,2c.3g.40gb@4,1c.3g.40gb@4"


@pytest.fixture
def site(fast_node):
    fast_node.machine.load("1:0", 0)
    fast_node.variables["GPUWARDEN_HOST_ROOT"] = fast_node.folder / "host"
    fast_node.file = fast_node.folder / "state/layouts.simulated.json"
    boot(fast_node, "first")
    return fast_node


def boot(site, name):
    write(site.folder / "host/proc/sys/kernel/random/boot_id", f"{name}\n")


def reboot(site, name="second"):
    site.machine.reboot()
    boot(site, name)


def apply(site, gpu, layout):
    reply = site.ask(ApplyLayouts((parse_layout_or_mode(layout),), (str(gpu),))).reply()
    return reply.succeeded


def stored(site):
    gpus = json.loads(site.file.read_text())["gpus"]
    return [gpus.get(site.gpu(index)["uuid"], {}).get("layout") for index in (0, 1)]


def rebooted_with(site, *layouts):
    """Store the sample with this machine's UUIDs, as an earlier boot would have."""
    sample = json.loads((Path(__file__).parent / "stored/layouts-1.json").read_text())
    entries = [*sample["gpus"].values()]
    for entry, layout in zip(entries, layouts, strict=False):
        entry["layout"] = layout
    sample["gpus"] = {site.gpu(index)["uuid"]: each for index, each in enumerate(entries)}
    write(site.file, json.dumps(sample))
    reboot(site)


def until_logged(site, agent, text, step=0):
    wait_for(lambda: site.clock.advance(step) or text in agent.log, lambda: agent.log)


def test_what_gpuwarden_applied_comes_back_once_in_each_boot(site):
    assert site.run("mig", "apply", 0, SPLIT).returncode == 0
    before = site.setup()[0]
    reboot(site)
    agent = site.serve("--restore-layout")
    until_logged(site, agent, f"GPU 0: now {SPLIT}")
    wait_for(lambda: "second" in site.file.read_text())
    assert (site.setup()[0], site.gpu(1)["mig"]) == (before, False)
    agent.stop()
    site.machine.load_driver()
    agent = site.serve("--restore-layout")
    assert apply(site, 1, "off")
    agent.stop()
    assert (site.layout(), "has rebooted" in agent.log) == ("", False)
    reboot(site, "third")
    until_logged(site, site.serve("--restore-layout"), f"GPU 0: now {SPLIT}")


def test_only_a_layout_that_was_applied_is_recorded(site):
    site.serve()
    assert apply(site, 0, "4g.40gb")
    assert stored(site) == ["4g.40gb@0", None]
    assert apply(site, 1, "7g.80gb")  # it has that already
    site.machine.load("0:0", 0.5, pid=4_000_002)
    assert not apply(site, 0, "1g.10gb")
    assert stored(site) == ["4g.40gb@0", "7g.80gb@0"]
    site.machine.load("0:0", 0)
    assert apply(site, 0, "on")
    assert apply(site, 1, "off")
    assert stored(site) == ["on", None]


def test_the_first_version_of_the_file_is_restored_but_only_with_the_option(site):
    rebooted_with(site)
    agent = site.serve()
    assert site.run("mig", "show").returncode == 0
    agent.stop()
    assert (site.gpu(0)["mig"], site.gpu(1)["mig"]) == (False, False)
    until_logged(site, site.serve("--restore-layout"), "GPU 1: now MIG on, without slices")
    assert site.layout() == "1g.10gb@0,3g.40gb@4"


def test_it_waits_out_the_pause_and_leaves_others_slices_alone(site):
    rebooted_with(site, "7g.80gb@0", "7g.80gb@0")
    write(pause := site.folder / "state/paused", "")
    agent = site.serve("--restore-layout")
    until_logged(site, agent, "not restored yet: automation is paused")
    site.machine.add_slice("1", "1g.10gb", 0)
    until_logged(site, agent, "GPU 1 already has 1g.10gb@0, not 7g.80gb@0", step=3600)
    assert not site.gpu()["mig"]
    pause.unlink()
    until_logged(site, agent, "GPU 0: now 7g.80gb@0", step=10)
    assert site.layout(1) == "1g.10gb@0"


def test_a_busy_gpu_holds_up_no_other_and_is_given_up(site):
    rebooted_with(site, "7g.80gb@0", "4g.40gb@0")
    site.machine.load("0", 0.5, pid=4_000_002)
    agent = site.serve("--restore-layout")
    until_logged(site, agent, "not restored yet: GPU 0: nothing was changed: PID 4000002")
    assert site.layout(1) == "4g.40gb@0"
    until_logged(site, agent, "run: gpuwarden mig apply 0 7g.80gb@0", layout_restorer.TIMEOUT)
    assert (site.gpu()["mig"], stored(site)) == (False, ["7g.80gb@0", "4g.40gb@0"])


def test_a_damaged_file_restores_nothing(site):
    rebooted_with(site, "big")
    until_logged(site, site.serve("--restore-layout"), "layouts.simulated.json is damaged")
    assert not site.gpu(1)["mig"]


def test_it_shows_as_an_automatic_repair_that_can_be_deleted(site, kubelet_pods, monkeypatch):
    rebooted_with(site, "7g.80gb@0", "4g.40gb@0")
    site.machine.load("0", 0.5, pid=4_000_002)
    with requests_for(site, kubelet_pods, monkeypatch) as requests:
        agent = site.serve("--restore-layout")
        name = requests.automatic()
        status = requests.until(name, "Waiting", text="PID 4000002")
        assert "GPU 1: now 4g.40gb@0" in status["progress"]
        requests.delete(name)
        until_logged(site, agent, "GPU 0 does not get its layout back (it was cancelled)")
