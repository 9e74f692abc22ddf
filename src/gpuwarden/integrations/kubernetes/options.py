"""The options for Kubernetes."""

import re

from gpuwarden.base.errors import InputError
from gpuwarden.base.options import (
    Option,
    count,
    existing_file,
    host_path,
    labels,
    member_of,
    path,
    switch,
    text,
)
from gpuwarden.base.text import quoted
from gpuwarden.integrations.kubernetes.settings import AllocateBy, MigStrategy, Sharing


def _label_patterns(given: str) -> tuple[str, ...]:
    for pattern in labels(given):
        if not re.fullmatch(r"[A-Za-z0-9_./*?-]+", pattern):
            raise InputError(
                f"{quoted(pattern)} is not a label key; write team or app.kubernetes.io/*"
            )
    return labels(given)


def _cdi_kind(given: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*/[A-Za-z][A-Za-z0-9_.-]*", given):
        raise InputError(
            f"{quoted(given)} is not a CDI kind; write VENDOR/CLASS, as in nvidia.com/gpu"
        )
    return given


# fmt: off
OPTIONS = (
    Option("kubelet-socket", "PATH", None, text,
           "The kubelet's PodResources socket, if not below /var/lib/kubelet, or 'off'."),
    Option("kubeconfig", "FILE", None, existing_file,
           "The API server's credentials. Default: the pod's service account, else KUBECONFIG."),
    Option("pod-metadata", None, "false", switch,
           "Watch this node's pods, to learn their UIDs and what each uses of a shared device."),
    Option("pod-labels", "KEY,...", "", _label_patterns,
           "The pod labels to put on owners; * is a wildcard. Implies --pod-metadata."),
    Option("node-name-from-pod", None, "false", switch,
           "Use the name of the pod that holds a device as its node's name, for Slurm in a pod."),
    Option("node-events", None, "false", switch,
           "Write a Kubernetes event on this node for each XID."),
    Option("node-condition", None, "false", switch,
           "Keep this Kubernetes node's condition GPUUnhealthy up to date."),
    Option("device-plugin", None, "false", switch,
           "Offer the healthy devices to the kubelet, in place of NVIDIA's plugin."),
    Option("device-plugin-dir", "DIR", "/var/lib/kubelet/device-plugins", path,
           "The kubelet's folder for device plugins."),
    Option("mig-strategy", "mixed|single", "mixed", member_of(MigStrategy),
           "Offer slices as nvidia.com/mig-PROFILE (mixed), or as nvidia.com/gpu (single)."),
    Option("replicas", "N", "1", count,
           "How many containers may share each device."),
    Option("sharing", "time-slicing|mps", "time-slicing", member_of(Sharing),
           "How containers share a device."),
    Option("rename-shared", None, "false", switch,
           "With replicas, end the resource names in .shared."),
    Option("allocate-by", "envvar|cdi|nodes", "envvar", member_of(AllocateBy),
           "How a container gets its devices: NVIDIA_VISIBLE_DEVICES, CDI names or device files."),
    Option("cdi-kind", "VENDOR/CLASS", "nvidia.com/gpu", _cdi_kind,
           "The 'kind' field of the node's CDI specification, which must name devices by UUID."),
    Option("driver-dir", "DIR", None, host_path,
           "A folder with the driver's libraries, to mount at /usr/local/nvidia in containers."),
    Option("mps-pipe-dir", "DIR", "/tmp/nvidia-mps", host_path,
           "Where the MPS control daemon listens."),
    Option("mps-control", "FILE", "nvidia-cuda-mps-control", text,
           "The program that asks the MPS control daemon whether it runs."),
)
# fmt: on
