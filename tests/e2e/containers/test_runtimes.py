"""Real containers of Podman and containerd, whose processes use a simulated GPU."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from gpuwarden.sim.machine import Machine
from rigs.agent import Agent, wait_for
from rigs.lab import GIB, host_owners

# The rig's /run and /var/lib are empty, and its own.
FOLDER = Path("/run/e2e")
IMAGE, PODMAN_SOCKET, CONTAINERD_SOCKET = (FOLDER / e for e in ("image", "podman", "containerd"))
PODMAN = (
    *("podman", "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none"),
    "--runtime=runc",
)
CTR = ("ctr", "--address", CONTAINERD_SOCKET)
CONTAINERD_CONFIG = f"""version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "{CONTAINERD_SOCKET}"
"""


@pytest.fixture(autouse=True)
def is_in_the_rig():
    assert os.environ.get("E2E_ISOLATED") == "yes", "run these tests with 'make e2e'"


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path / "machine")
    machine.create("h100")
    return machine


def output_of(*command):
    # Through files, since a container's monitor would keep a pipe open.
    with (FOLDER / "output").open("w") as output, (FOLDER / "errors").open("w") as errors:
        status = subprocess.call(command, stdout=output, stderr=errors, timeout=60)
    assert status == 0, (FOLDER / "errors").read_text()
    return (FOLDER / "output").read_text().strip()


@contextlib.contextmanager
def serving(socket, *command):
    with (Path(os.environ["E2E_LOGS"]) / f"{socket.name}.log").open("w") as log:
        daemon = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        wait_for(socket.is_socket)
        yield
    finally:
        daemon.kill()
        daemon.wait()


def assert_owners(machine, expected, *options):
    agent = Agent(machine.folder.parent, *options, GPUWARDEN_SIM=machine.folder)
    try:
        agent.until(lambda scrape: host_owners(scrape, "memory_bytes") == expected)
    finally:
        agent.stop()


def test_podmans_containers_by_id_and_by_name(machine):
    ids = []
    for gib, (name, user) in enumerate({"train": "0", "notebook.1": "54321"}.items(), 1):
        # The rig has no cgroups for limits, and may not raise its own.
        limits = ("--pids-limit=-1", "--ulimit=host", "--network=none")
        options = (*limits, "--detach", "--name", name, "--user", user, "--rootfs", IMAGE)
        ids.append(output_of(*PODMAN, "run", *options, "/bin/sleep", "300"))
        pid = output_of(*PODMAN, "inspect", "--format={{.State.Pid}}", name)
        machine.load("0", 0.1, int(pid), gib * GIB)
    # Its monitor is outside the container.
    monitor = output_of(*PODMAN, "inspect", "--format={{.State.ConmonPid}}", "train")
    machine.load("0", 0.1, int(monitor), 3 * GIB)
    by_id = {f"root/{ids[0][:12]}": GIB, f"54321/{ids[1][:12]}": 2 * GIB, "root": 3 * GIB}
    assert_owners(machine, by_id)
    by_name = {"root/train": GIB, "54321/notebook.1": 2 * GIB, "root": 3 * GIB}
    with serving(PODMAN_SOCKET, *PODMAN, "system", "service", "-t0", f"unix://{PODMAN_SOCKET}"):
        assert_owners(machine, by_name, "--container-runtime-socket", PODMAN_SOCKET)


def test_containerds_containers_by_id(machine):
    (config := FOLDER / "containerd.toml").write_text(CONTAINERD_CONFIG)
    with serving(CONTAINERD_SOCKET, "containerd", "--config", config):
        for gib, name in enumerate(("render", "ab" * 32), 1):
            options = ("--detach", "--null-io", "--cpu-shares=0", f"--pid-file={FOLDER / 'pid'}")
            output_of(*CTR, "run", *options, "--rootfs", IMAGE, name, "/bin/sleep", "300")
            machine.load("0", 0.1, int((FOLDER / "pid").read_text()), gib * GIB)
        expected = {"root/render": GIB, "root/abababababab": 2 * GIB}
        assert_owners(machine, expected)
        # Its socket speaks gRPC, which costs only the names.
        options = ("--container-runtime-socket", CONTAINERD_SOCKET)
        assert_owners(machine, expected, *options)
