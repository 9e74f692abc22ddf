"""The demo's node, with its moving loads and its pods."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from gpuwarden.sim import SimError, kubelet
from gpuwarden.sim.machine import Machine


def build(machine: Machine) -> None:
    machine.create("h100*2,b200,a100,t4", seed=machine.own_seed())
    for start, profile in ((0, "1g.10gb"), (1, "1g.10gb"), (2, "2g.20gb"), (4, "3g.40gb")):
        machine.add_slice("1", profile, start)
    for start in (0, 4):
        machine.add_slice("3", "3g.20gb", start)


def move_loads(machine: Machine, now: float) -> None:
    """Give each device a wave of its own length, which rests at idle and at full load."""
    devices = []
    for gpu in machine.describe()["gpus"]:
        slices = [f"{gpu['index']}:{each['start']}" for each in gpu["slices"]]
        devices += slices if gpu["mig"] else [str(gpu["index"])]
    for number, device in enumerate(devices):
        wave = 0.5 + 0.6 * math.sin(now / (6 + 2 * number) + 2 * number)
        ratio = round(min(1.0, max(0.0, wave)), 2)
        machine.load(device, ratio, memory=int(ratio * 4 * 2**30))


@contextlib.contextmanager
def moving_loads(machine: Machine) -> Iterator[None]:
    """Change the loads every second, from a thread of its own."""
    stop = threading.Event()

    def keep_moving() -> None:
        while True:
            with contextlib.suppress(SimError):  # someone changed the machine under us
                move_loads(machine, time.time())
            if stop.wait(1):
                return

    thread = threading.Thread(target=keep_moving, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def pod_list(machine: Machine) -> bytes:
    """Encode the kubelet's reply: a pod on each device, with every kind of allocation."""
    pods = [kubelet.pod("kube-system", "proxy", proxy=b"")]
    with contextlib.suppress(SimError):
        pods += [pod for gpu in machine.describe()["gpus"] for pod in _pods_on(gpu)]
    return kubelet.reply(pods)


def _pods_on(gpu: dict[str, Any]) -> Iterator[bytes]:
    index = gpu["index"]
    if gpu["model"] == "t4":
        for replica in range(2):
            held = kubelet.plugin_devices("nvidia.com/gpu.shared", f"{gpu['uuid']}::{replica}")
            yield kubelet.pod("notebooks", f"notebook-{index}-{replica}", main=held)
    elif not gpu["mig"]:
        held = kubelet.plugin_devices("nvidia.com/gpu", gpu["uuid"])
        yield kubelet.pod("research", f"training-{index}", trainer=held)
    for part in (each for each in gpu["slices"] if each["uuid"]):
        name = f"inference-{index}-{part['start']}"
        if gpu["model"] == "a100":
            held = kubelet.plugin_devices(f"nvidia.com/mig-{part['profile']}", part["uuid"])
        else:
            slug = part["profile"].replace(".", "").replace("+", "-")
            device = f"gpu-{gpu['minor']}-mig-{slug}-{part['profile_id']}-{part['start']}"
            held = kubelet.dra_claim("serving", f"{name}-gpu", ("gpu.nvidia.com", "demo", device))
        yield kubelet.pod("serving", name, server=held)
