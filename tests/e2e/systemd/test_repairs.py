"""Repairs under the unit, with the addition that the systemd page gives for them."""

import json
from pathlib import Path

import pytest

from booted_node import MACHINE
from rigs.docs import example

pytestmark = pytest.mark.timeout(300)  # the first test installs

_CLIENT = Path(__file__).parents[2] / "rigs/nvml_client.py"
_HOOKS = "/etc/gpuwarden/hooks"
_HOOK = f"{_HOOKS}/nv-hostengine"


def start_client(node, unit, name):
    """Start a service that has the driver open."""
    node.write("/srv/client.py", _CLIENT.read_text())
    command = f"/opt/gpuwarden/bin/python /srv/client.py {MACHINE} {name}"
    node.write(f"/etc/systemd/system/{unit}.service", f"[Service]\nExecStart={command}\n")
    node.sh(f"systemctl daemon-reload && systemctl start {unit}")
    node.until(lambda: node.run(f"pgrep --exact {name}").returncode == 0)
    return node.show("MainPID", unit)


def layout(node):
    return [(each["profile"], each["start"]) for each in node.gpu(0)["slices"]]


def test_a_reset_stops_and_starts_another_service_through_a_hook(node):
    node.allow_repairs()
    node.write(_HOOK, example("repair.md", _HOOK), 0o755)
    node.configure(interval="500ms", hooks_dir=_HOOKS)
    node.sh("gpuwarden mig apply 0 '3g.40gb*2'")
    before, pid = layout(node), start_client(node, "nvidia-dcgm", "nv-hostengine")
    assert len(before) == 2
    node.sh("gpuwarden reset 0 --yes")
    assert (node.gpu(0)["resets"], layout(node)) == (1, before)
    assert node.show("MainPID", "nvidia-dcgm") not in (pid, "0")
    assert "otification message" not in node.log()


def test_a_stop_in_mid_repair_puts_everything_back(node):
    node.allow_repairs()
    unit = "nvidia-persistenced"  # the hardest to start meanwhile, as the page explains
    node.write(_HOOK, "#!/bin/sh\n" + example("systemd.md", "--job-mode"), 0o755)
    # It holds the reset until the agent has been told to stop.
    smi = """#!/bin/sh
        touch /var/lib/gpuwarden/resetting
        until [ "$(systemctl is-active gpuwarden)" = deactivating ]; do sleep 0.1; done
        exec /opt/gpuwarden/bin/python -m gpuwarden.sim.smi "$@"
        """
    node.write("/etc/gpuwarden/smi", smi, 0o755)
    node.sh("gpuwarden sim slice add 0 3g.40gb 4")
    node.configure(interval="500ms", hooks_dir=_HOOKS, nvidia_smi="/etc/gpuwarden/smi")
    pid = start_client(node, unit, "nv-hostengine")
    node.sh("gpuwarden reset 0 --yes >/tmp/reset.log 2>&1 &")
    node.until(node.path("/var/lib/gpuwarden/resetting").exists)
    assert node.show("ActiveState", unit) == "inactive"

    node.sh("systemctl stop gpuwarden")
    assert (node.show("Result"), node.show("ExecMainStatus")) == ("success", "0")
    assert (node.gpu(0)["resets"], layout(node)) == (1, [("3g.40gb", 4)])
    assert node.show("MainPID", unit) not in (pid, "0")
    journal = node.path("/var/lib/gpuwarden/repair.simulated.json").read_text()
    assert not json.loads(journal).get("repair"), node.log()
