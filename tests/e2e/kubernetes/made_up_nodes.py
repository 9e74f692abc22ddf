"""Node objects as large as those of a real fleet under the GPU Operator."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

from fencing import LEASES
from rigs.fleet import SUMMARY, summary_text

NODES = "/api/v1/nodes"
_CONDITIONS = {"Ready": "True"} | dict.fromkeys(
    ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"), "False"
)


def _labels(name):
    labels = {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{each}": "true" for each in range(70)}
    labels |= {f"nvidia.com/gpu.deploy.component-{each}": "true" for each in range(10)}
    labels |= {f"nvidia.com/discovered.fact-{each}": "580.65.06" for each in range(25)}
    return labels | {"kubernetes.io/hostname": name, "nvidia.com/gpu.present": "true"}


def _status(name):
    amounts = {"cpu": "192", "memory": "2Ti", "pods": "250", "nvidia.com/gpu": "8"}
    when = dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), "2025-01-01T00:00:00Z")
    images = (f"registry.example/team/image-{each}" for each in range(50))
    return {
        "capacity": amounts,
        "allocatable": amounts,
        "addresses": [{"type": "Hostname", "address": name}],
        "conditions": [
            {"type": kind, "status": status, "reason": "KubeletSaysSo", "message": "as is", **when}
            for kind, status in _CONDITIONS.items()
        ],
        "nodeInfo": {"kubeletVersion": "v1.34.3", "osImage": "Ubuntu 24.04", "machineID": name},
        "images": [
            {
                "names": [f"{e}@sha256:{hashlib.sha256(e.encode()).hexdigest()}", f"{e}:v1"],
                "sizeBytes": 10**9,
            }
            for e in images
        ],
    }


def add_nodes(cluster, names, *, bare=False):
    """Each has a summary, and the Lease that counts it as a GPU node.

    Unless it is `bare`, it also has 107 labels, 50 images and the rest of a kubelet's status.
    """

    def add(name):
        metadata = {"name": name, "labels": {"made-up": "true"} | ({} if bare else _labels(name))}
        # The summary stays fresh for as long as the rig can run.
        text = summary_text(namespace="gpuwarden", heartbeat_seconds=600)
        cluster.call("POST", NODES, {"metadata": metadata})
        patch = {
            "metadata": {"annotations": {SUMMARY: text}},
            "status": {} if bare else _status(name),
        }
        cluster.call("PATCH", f"{NODES}/{name}/status?fieldManager=gpuwarden-summary", patch)
        labels = {"gpuwarden/lease": "node", "gpuwarden/node": name}
        lease = {"metadata": {"name": f"gpuwarden-node-{name}", "labels": labels}}
        cluster.call("POST", LEASES, lease)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, names))


def remove_nodes(cluster):
    for path in (f"{NODES}?labelSelector=made-up", LEASES):
        cluster.call("DELETE", path, timeout=60)
