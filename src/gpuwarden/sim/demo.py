"""The demo's node, with its moving loads and its pods."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from gpuwarden.sim import SimError, kubelet
from gpuwarden.sim.machine import Machine

_GPUS = "h100*2,b200,a100,t4"
_SLICES = (
    ("1", "1g.10gb", 0),
    ("1", "1g.10gb", 1),
    ("1", "2g.20gb", 2),
    ("1", "3g.40gb", 4),
    ("3", "3g.20gb", 0),
    ("3", "3g.20gb", 4),
)
_STEP = 1.0


def build(machine: Machine) -> None:
    machine.create(_GPUS)
    for gpu, profile, start in _SLICES:
        machine.add_slice(gpu, profile, start)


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
    """Keep changing the loads from a thread of its own."""
    stop = threading.Event()

    def keep_moving() -> None:
        while True:
            with contextlib.suppress(SimError):  # someone changed the machine under us
                move_loads(machine, time.time())
            if stop.wait(_STEP):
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
