"""The demo's pods: one on each device, each kind of allocation once or more."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gpuwarden.sim import SimError, kubelet
from gpuwarden.sim.machine import Machine


def pod_list(machine: Machine) -> bytes:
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
