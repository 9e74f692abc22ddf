"""The demo's node, with its moving loads and its pods."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpuwarden.sim import SimError, kubelet
from gpuwarden.sim.machine import Machine


class Pod(NamedTuple):
    """A pod with one container, on the device `GPU` or `GPU:START`."""

    device: str
    namespace: str
    name: str
    container: str
    # The container's devices, in the kubelet's encoding.
    held: bytes

    def encode(self) -> bytes:
        return kubelet.pod(self.namespace, self.name, **{self.container: self.held})


def build(machine: Machine, *more_gpus: str) -> None:
    machine.create(",".join(("h100*2,b200,a100,t4", *more_gpus)), seed=machine.own_seed())
    for start, profile in ((0, "1g.10gb"), (1, "1g.10gb"), (2, "2g.20gb"), (4, "3g.40gb")):
        machine.add_slice("1", profile, start)
    for start in (0, 4):
        machine.add_slice("3", "3g.20gb", start)


def wave(number: int, now: float) -> float:
    """Return a load that has a period of its own for each number, and rests at 0 and at 1."""
    return round(min(1.0, max(0.0, 0.5 + 0.6 * math.sin(now / (6 + 2 * number) + 2 * number))), 2)


def move_loads(machine: Machine, now: float) -> None:
    devices = []
    for gpu in machine.describe()["gpus"]:
        slices = [f"{gpu['index']}:{each['start']}" for each in gpu["slices"]]
        devices += slices if gpu["mig"] else [str(gpu["index"])]
    for number, device in enumerate(devices):
        ratio = wave(number, now)
        machine.load(device, ratio, memory=int(ratio * 4 * 2**30))


@contextlib.contextmanager
def every_second(step: Callable[[float], None]) -> Iterator[None]:
    """Keep calling `step` with the time, from a thread of its own."""
    stop = threading.Event()

    def keep_stepping() -> None:
        while True:
            with contextlib.suppress(SimError):  # someone changed the machine under us
                step(time.time())
            if stop.wait(1):
                return

    thread = threading.Thread(target=keep_stepping, daemon=True)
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
        pods += [pod.encode() for gpu in machine.describe()["gpus"] for pod in pods_on(gpu)]
    return kubelet.reply(pods)


def pods_on(gpu: dict[str, Any]) -> Iterator[Pod]:
    index = str(gpu["index"])
    if gpu["model"] == "t4":
        for replica in range(2):
            held = kubelet.plugin_devices("nvidia.com/gpu.shared", f"{gpu['uuid']}::{replica}")
            yield Pod(index, "notebooks", f"notebook-{index}-{replica}", "main", held)
    elif not gpu["mig"]:
        held = kubelet.plugin_devices("nvidia.com/gpu", gpu["uuid"])
        yield Pod(index, "research", f"training-{index}", "trainer", held)
    for part in (each for each in gpu["slices"] if each["uuid"]):
        name = f"inference-{index}-{part['start']}"
        if gpu["model"] == "a100":
            held = kubelet.plugin_devices(f"nvidia.com/mig-{part['profile']}", part["uuid"])
        else:
            slug = part["profile"].replace(".", "").replace("+", "-")
            device = f"gpu-{gpu['minor']}-mig-{slug}-{part['profile_id']}-{part['start']}"
            held = kubelet.dra_claim("serving", f"{name}-gpu", ("gpu.nvidia.com", "demo", device))
        yield Pod(f"{index}:{part['start']}", "serving", name, "server", held)
