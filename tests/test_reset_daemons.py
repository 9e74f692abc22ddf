"""A reset that could not talk to one of the driver's daemons is refused before it begins."""

import pytest

from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.model.owners import Origin
from gpuwarden.repair.procedures.reset_checks import unreachable_daemons
from rigs.slurm import write

SOCKET = "run/nvidia-persistenced/socket"


def test_it_is_refused_until_the_socket_of_persistenced_is_mounted(fast_node):
    root = fast_node.machine.folder
    fast_node.client("nvidia-persistenced")
    write(root / SOCKET, "")
    done = fast_node.run("reset", 0, "--yes")
    said = done.stdout + done.stderr
    assert (done.returncode != 0, "1/7" in said) == (True, False), said
    assert f"/var/{SOCKET}" in said
    (root / "var").mkdir()
    (root / "var/run").symlink_to("../run")
    done = fast_node.run("reset", 0, "--dry-run")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "minors", "needs_fabric_manager", "listens", "blocks"),
    [
        ("nvidia-persiste", {0}, False, True, True),
        ("nvidia-persiste", {1}, True, True, False),
        ("nvidia-persiste", {0}, False, False, False),
        ("nv-fabricmanage", set(), True, True, True),
        ("nv-fabricmanage", {0}, False, True, False),
    ],
)
def test_a_stale_socket_blocks_only_a_reset_that_needs_its_daemon(
    tmp_path, name, minors, needs_fabric_manager, listens, blocks
):
    for folder in ("nvidia-persistenced", "nvidia-fabricmanager"):
        write(tmp_path / f"var/run/{folder}/socket", "")
        if listens:
            write(tmp_path / f"proc/7/root{tmp_path}/run/{folder}/socket", "")
    daemons = [NamedProcess(7, name, frozenset(minors), Origin())]
    found = unreachable_daemons(
        daemons, {0}, tmp_path, tmp_path, needs_fabric_manager=needs_fabric_manager
    )
    assert len(found) == blocks
