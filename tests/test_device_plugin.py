"""The device plugin, at its socket."""

import asyncio
import contextlib
import functools
import tempfile
from pathlib import Path

import pytest
from grpclib.exceptions import GRPCError

from gpuwarden.agent.settings import load_settings
from gpuwarden.base.errors import InputError
from gpuwarden.integrations.kubernetes import KubernetesIntegration
from gpuwarden.integrations.kubernetes.plugin import endpoint, plugin
from gpuwarden.model.sample import Outage
from rigs.agent import run, until
from rigs.plugin_host import PluginHost
from rigs.slurm import write

GPU = "nvidia.com/gpu"
VISIBLE = "NVIDIA_VISIBLE_DEVICES"


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(endpoint, "CHECK_PERIOD", 0.02)
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's address
        yield PluginHost(Path(folder))


class _DoneError(Exception):
    pass


@contextlib.asynccontextmanager
async def offering(node, host, **options):
    """Yields a function that reads the node and tells the plugin."""

    def look(*, read=True):
        node.sample() if read else node.agent.observe()

    node.start(device_plugin=True, device_plugin_dir=host.folder, **options)
    try:
        async with host.running(), node.agent.tasks:
            context = node.agent.context._replace(changed=look)
            for output in node.settings.integration(KubernetesIntegration).outputs(context):
                node.agent.outputs.all.append(output)
                output.start()
            await node.agent.repairs.load()
            look()
            await until(lambda: host.health)
            yield look
            raise _DoneError
    except* _DoneError:
        pass


def uuids(node):
    return [gpu["uuid"] for gpu in node.machine.describe()["gpus"]]


def slice_uuids(node, gpu):
    return [each["uuid"] for each in node.machine.describe()["gpus"][gpu]["slices"]]


@in_a_loop
async def test_whole_gpus_with_their_numa_nodes(node, host):
    node.machine.create("h100*3")
    for bus, number in (("1a", 0), ("2b", 1), ("3c", -1)):
        write(node.host_root / f"sys/bus/pci/devices/0000:{bus}:00.0/numa_node", f"{number}\n")
    first, second, third = uuids(node)
    async with offering(node, host):
        assert host.health == {GPU: dict.fromkeys((first, second, third), "Healthy")}
        assert host.numa == {first: 0, second: 1}
        grant = await host.allocate(third, first)
        assert grant == {"env": {VISIBLE: f"{third},{first}"}, "mounts": [], "nodes": [], "cdi": []}
        with pytest.raises(GRPCError, match="no device 'GPU-0'"):
            await host.allocate(first, "GPU-0")


@in_a_loop
async def test_a_request_of_over_16_mib_is_refused_and_the_next_is_served(node, host):
    node.machine.create("t4")
    async with offering(node, host):
        with pytest.raises(GRPCError, match="over 16 MiB"):
            await host.allocate("x" * 16 * 2**20)
        assert (await host.allocate(*uuids(node)))["env"] == {VISIBLE: uuids(node)[0]}


@in_a_loop
async def test_a_fence_leaves_the_health_that_a_gpu_has(node, host):
    node.machine.create("h100*3")
    good, bad, other = uuids(node)
    async with offering(node, host) as look:
        health = node.agent.health
        node.machine.fault(bad, "xid=48")
        for uuid, holder in ((good, "repair"), (good, "operator"), (bad, "repair")):
            health.fence(uuid, holder)
        look()
        await until(lambda: host.usable() == {other})
        for uuid in (good, bad):
            health.lift_fence(uuid, "repair")
        look()
        for uuid, cause in ((good, "fenced"), (bad, r"unhealthy \(xid_48\)")):
            with pytest.raises(GRPCError, match=cause):
                await host.allocate(uuid)
        health.lift_fence(good, "operator")
        look()
        await until(lambda: host.usable() == {good, other})

        node.agent.take(Outage("the driver is gone"))
        look(read=False)
        await until(lambda: list(host.health[GPU].values()) == ["Unhealthy"] * 3)


@in_a_loop
async def test_mixed_follows_the_layout_and_each_slices_health(node, host):
    node.machine.create("h100*2")
    large, small = "nvidia.com/mig-3g.40gb", "nvidia.com/mig-1g.10gb.me"
    async with offering(node, host) as look:
        for start in (0, 4):
            node.add_slice(1, "3g.40gb", start)
        look()
        await until(lambda: host.usable(large) == set(slice_uuids(node, 1)))
        await until(lambda: list(host.health[GPU]) == uuids(node)[:1])
        node.machine.fault("1:0", "xid=95")
        look()
        await until(lambda: host.usable(large) == set(slice_uuids(node, 1)[1:]))

        for start in (0, 4):
            node.machine.remove_slice("1", start)
        node.add_slice(1, "1g.10gb+me", 6)
        node.add_slice(1, "2g.20gb", 4, compute_instances=2)
        look()
        await until(lambda: host.usable(small) and host.health[large] == {})
        await until(lambda: len(host.usable("nvidia.com/mig-1c.2g.20gb")) == 2)
        node.machine.fault("1", "xid=48")
        look()
        await until(lambda: [name for name in host.health if host.usable(name)] == [GPU])


@in_a_loop
async def test_single_offers_one_size_under_the_plain_name(node, host, caplog):
    node.machine.create("h100*2")
    for profile, start in (("1g.10gb", 0), ("1g.10gb", 1), ("3g.40gb", 4)):
        node.add_slice(0, profile, start)
    async with offering(node, host, mig_strategy="single"):
        assert host.health == {GPU: dict.fromkeys(slice_uuids(node, 0)[:2], "Healthy")}
    assert "only the 1g.10gb slices are offered" in caplog.text


@in_a_loop
async def test_replicas_are_spread_and_fail_together(node, host):
    node.machine.create("t4*2")
    shared, (first, second) = f"{GPU}.shared", uuids(node)
    async with offering(node, host, replicas=3, rename_shared=True, allocate_by="cdi") as look:
        ids = {f"{uuid}::{replica}" for uuid in (first, second) for replica in range(3)}
        assert host.usable(shared) == ids
        assert await host.prefer(ids - {f"{second}::0"}, 1, shared) == [f"{first}::0"]
        assert await host.prefer(ids - {f"{first}::0"}, 2, shared) == [
            f"{second}::0",
            f"{first}::1",
        ]
        grant = await host.allocate(f"{first}::0", f"{first}::2", resource=shared)
        assert (grant["env"], grant["cdi"]) == ({VISIBLE: "void"}, [f"{GPU}={first}"])
        node.machine.fault(first, "lost")
        look()
        await until(lambda: host.usable(shared) == {each for each in ids if second in each})


@pytest.mark.parametrize("table", ["capabilities", "mig-minors"])
@in_a_loop
async def test_device_nodes_go_by_minor_and_include_a_slices_capabilities(node, host, table):
    node.machine.create("h100*2")
    instance = node.add_slice(0, "3g.40gb", 4)
    files = ["nvidiactl", "nvidia-uvm", "nvidia1", "nvidia-caps/nvidia-cap147"]
    files += ["nvidia-caps/nvidia-cap148", "nvidia-modeset"]
    for name in files:
        write(node.host_root / "dev" / name, "")
    driver, parts = node.host_root / "proc/driver", {f"gi{instance}": 147, f"gi{instance}/ci0": 148}
    if table == "capabilities":
        for part, minor in parts.items():
            text = f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\n"
            write(driver / f"nvidia/capabilities/gpu1/mig/{part}/access", text)
    else:
        lines = [f"gpu1/{part}/access {minor}\n" for part, minor in parts.items()]
        write(driver / "nvidia-caps/mig-minors", "".join(["config 1\n", *lines]))
    resource = "nvidia.com/mig-3g.40gb"
    async with offering(node, host, allocate_by="nodes", driver_dir="/opt/nv"):
        await until(lambda: len(host.health) == 2)
        grant = await host.allocate(*slice_uuids(node, 0), resource=resource)
        assert grant["nodes"] == [(f"/dev/{name}", f"/dev/{name}", "rw") for name in files]
        assert grant["mounts"] == [("/usr/local/nvidia", "/opt/nv", True)]
        with pytest.raises(GRPCError, match="dev/nvidia0 does not exist"):
            await host.allocate(uuids(node)[1])


@in_a_loop
async def test_mps_has_limits_and_needs_its_daemon(node, host, monkeypatch):
    monkeypatch.setattr(plugin, "MPS_PERIOD", 0.02)
    node.machine.create("h100*2")
    control, pipes = node.folder / "control", node.folder / "pipes"
    write(pipes / "answer", "echo 100.0")
    write(
        control,
        '#!/bin/sh\nread question\n[ "$question" = get_default_active_thread_percentage ] &&\n'
        '. "$CUDA_MPS_PIPE_DIRECTORY/answer"\n',
    )
    control.chmod(0o755)
    first, second = uuids(node)
    options = {"sharing": "mps", "replicas": 3, "mps_control": control, "mps_pipe_dir": pipes}
    async with offering(node, host, **options):
        ids = await host.prefer(host.usable() - {f"{second}::0"}, 2)
        assert ids == [f"{first}::0", f"{first}::1"]
        grant = await host.allocate(*ids)
        assert grant["mounts"] == [(str(pipes), str(pipes))]
        assert grant["env"] == {
            VISIBLE: first,
            "CUDA_MPS_PIPE_DIRECTORY": str(pipes),
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "66",
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={81559 * 2 // 3}M",
        }
        with pytest.raises(GRPCError, match="one device"):
            await host.allocate(f"{first}::0", f"{second}::0")

        monkeypatch.setattr(plugin, "MPS_TIMEOUT", 0.5)
        for failure in ("exit 1", "sleep 600"):
            write(pipes / "answer", failure)
            await until(lambda: not host.usable())
            write(pipes / "answer", "echo 100.0")
            await until(lambda: len(host.usable()) == 6)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"sharing": "mps", "replicas": "49"}, "48 clients"),
        ({"replicas": "0"}, "not a valid count"),
        ({"driver-dir": "nv"}, "not an absolute path"),
        ({"node-condition": "on"}, "--node-condition needs the API server"),
    ],
)
def test_bad_options_are_refused(flags, cause):
    with pytest.raises(InputError, match=cause):
        load_settings({"device-plugin": "on"} | flags, {})


@in_a_loop
async def test_the_running_agent_waits_for_the_kubelet_and_survives_its_restart(
    machine, serve, host, tmp_path
):
    machine.create("h100*2")
    agent = serve("--device-plugin", "--device-plugin-dir", host.folder, "--interval", "1h")
    agent.until(lambda scrape: scrape.value("gpuwarden_source_up", source="device_plugin") == 0)
    async with host.running():
        await until(lambda: len(host.usable()) == 2)
        machine.fault("0", "xid=48")
        await until(lambda: len(host.usable()) == 1)
    async with host.running():
        await until(lambda: host.health)
        assert len(host.usable()) == 1
        assert run("health", "clear", 0, "--state-dir", tmp_path / "state").returncode == 0
        await until(lambda: len(host.usable()) == 2)
        assert await asyncio.to_thread(agent.stop) == 0
        assert [path.name for path in host.folder.iterdir()] == ["kubelet.sock"]
    assert "Traceback" not in agent.log
