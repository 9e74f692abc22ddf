import pytest

from booted_node import MACHINE, BootedNode
from rigs.docs import example

# The simulated driver keeps its state in files.
_SIMULATION = f"[Service]\nEnvironment=GPUWARDEN_SIM={MACHINE}\nReadWritePaths={MACHINE}\n"


@pytest.fixture(scope="session")
def installed():
    """The node after the lines of the systemd page, and what their `status` has printed."""
    node = BootedNode()
    try:
        node.write("/etc/systemd/system/gpuwarden.service.d/simulation.conf", _SIMULATION)
        lines = example("systemd.md", "pip install")
        assert lines.startswith(example("guide-slurm.md", "pip install"))
        before, enable, after = lines.partition("systemctl enable")
        node.sh(f"cd /root/gpuwarden\n{before}gpuwarden sim new 'h100*4'", timeout=240)
        yield node, node.sh(enable + after)
    finally:
        node.power_off()


@pytest.fixture
def node(installed):
    """The node without options, stored state or a running agent."""
    node, _ = installed
    node.since = node.sh("date +@%s.%6N").strip()
    node.sh(
        """
        cd /etc/systemd/system
        systemctl stop 'gpuwarden.*' 'test-*' 'nvidia-*'
        rm -rf /etc/default/gpuwarden /etc/gpuwarden /var/lib/gpuwarden
        rm -f gpuwarden.service.d/override.conf gpuwarden.socket sockets.target.wants/*
        systemctl daemon-reload
        systemctl reset-failed
        gpuwarden sim new 'h100*4'
        """
    )
    yield node
    assert "Traceback" not in node.log()
