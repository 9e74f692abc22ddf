"""The options for Kubernetes, and the settings that are made from them."""

import re
from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from gpuwarden.base import options as parse
from gpuwarden.base.errors import InputError
from gpuwarden.base.options import Option
from gpuwarden.base.patterns import Pattern
from gpuwarden.base.text import quoted

DEFAULT_SOCKET = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
SERVICE_ACCOUNT_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
DEFAULT_NAMESPACE = "gpuwarden"
MAX_MPS_CLIENTS = 48
# The ConfigMap that pauses the fleet, and the label of the fleet's Leases.
PAUSE, LEASE_LABEL = "gpuwarden-pause", "gpuwarden/lease"
# The node's annotation, and the name under which the API server notes when it was written.
SUMMARY, SUMMARY_MANAGER = "gpuwarden/summary", "gpuwarden-summary"


class KubernetesSettings(Struct, frozen=True, kw_only=True):
    # None turns Kubernetes off.
    socket: Path | None
    # If a configured socket is missing, the source is down. A missing default means no kubelet.
    socket_is_configured: bool
    node: str
    # With `has_api` and no file, the pod's service account is used.
    kubeconfig: Path | None
    has_api: bool
    watch_pods: bool
    pod_labels: tuple[Pattern, ...]
    node_name_from_pod: bool = False
    # On a simulated machine, where no option asks for Kubernetes.
    is_off_by_default: bool = False
    # The kubelet is the demo's, and its pods are invented.
    is_demo: bool = False
    # So is the API server, which only has pods. The demo brings its own fence.
    has_demo_api: bool = False
    # Of the fleet's Leases and its pause.
    namespace: str = DEFAULT_NAMESPACE
    # Whether a cordon takes the place of the node's taint.
    cordon: bool = False
    # Whether a repair pauses the GPU Operator's clients of the driver.
    gpu_operator: bool = False


class MigStrategy(StrEnum):
    MIXED = "mixed"
    SINGLE = "single"


class Sharing(StrEnum):
    TIME_SLICING = "time-slicing"
    MPS = "mps"


class AllocateBy(StrEnum):
    ENVVAR = "envvar"
    CDI = "cdi"
    NODES = "nodes"


class PluginSettings(Struct, frozen=True, kw_only=True):
    """What the device plugin offers, and how."""

    folder: Path
    host_root: Path
    mig_strategy: MigStrategy
    replicas: int
    sharing: Sharing
    rename_shared: bool
    allocate_by: AllocateBy
    cdi_kind: str
    driver_dir: Path | None
    mps_pipe_dir: Path
    mps_control: str


def pause_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/configmaps/{PAUSE}"


def _label_patterns(given: str) -> tuple[str, ...]:
    for pattern in parse.labels(given):
        if not re.fullmatch(r"[A-Za-z0-9_./*?-]+", pattern):
            raise InputError(
                f"{quoted(pattern)} is not a label key; write team or app.kubernetes.io/*"
            )
    return parse.labels(given)


def _cdi_kind(given: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*/[A-Za-z][A-Za-z0-9_.-]*", given):
        raise InputError(
            f"{quoted(given)} is not a CDI kind; write VENDOR/CLASS, as in nvidia.com/gpu"
        )
    return given


def parse_namespace(given: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", given):
        raise InputError(f"{quoted(given)} is not a namespace; give a name such as gpuwarden")
    return given


# fmt: off
OPTIONS = (
    Option("kubelet-socket", "PATH", None, parse.text,
           "The kubelet's PodResources socket, if not below /var/lib/kubelet, or 'off'."),
    Option("kubeconfig", "FILE", None, parse.existing_file,
           "The API server's credentials. Default: the pod's service account, else KUBECONFIG."),
    Option("pod-metadata", None, "false", parse.switch,
           "Watch this node's pods, to learn their UIDs and what each uses of a shared device."),
    Option("pod-labels", "KEY,...", "", _label_patterns,
           "The pod labels to put on owners; * is a wildcard. Implies --pod-metadata."),
    Option("node-name-from-pod", None, "false", parse.switch,
           "Use the name of the pod that holds a device as its node's name, for Slurm in a pod."),
    Option("node-events", None, "false", parse.switch,
           "Write a Kubernetes event on this node for each XID."),
    Option("node-condition", None, "false", parse.switch,
           "Keep this Kubernetes node's condition GPUUnhealthy up to date."),
    Option("node-summary", None, "false", parse.switch,
           "Publish a summary of the GPUs on this node's object, for 'gpuwarden cluster status'."),
    Option("repair-requests", None, "false", parse.switch,
           "Carry out the GpuRepair resources that name this node."),
    Option("gpu-operator", None, "false", parse.switch,
           "Pause the GPU Operator's clients of the driver on this node during a repair."),
    Option("cordon", None, "false", parse.switch,
           "Fence a Kubernetes node with a cordon, instead of the taint gpuwarden/fenced."),
    Option("fleet-namespace", "NAME", None, parse_namespace,
           "Where all agents keep their limit and pause. Default: the pod's, else gpuwarden."),
    Option("device-plugin", None, "false", parse.switch,
           "Offer the healthy devices to the kubelet, in place of NVIDIA's plugin."),
    Option("device-plugin-dir", "DIR", "/var/lib/kubelet/device-plugins", parse.path,
           "The kubelet's folder for device plugins."),
    Option("mig-strategy", "mixed|single", "mixed", parse.member_of(MigStrategy),
           "Offer slices as nvidia.com/mig-PROFILE (mixed), or as nvidia.com/gpu (single)."),
    Option("replicas", "N", "1", parse.count,
           "How many containers may share each device."),
    Option("sharing", "time-slicing|mps", "time-slicing", parse.member_of(Sharing),
           "How containers share a device."),
    Option("rename-shared", None, "false", parse.switch,
           "With replicas, end the resource names in .shared."),
    Option("allocate-by", "envvar|cdi|nodes", "envvar", parse.member_of(AllocateBy),
           "How a container gets its devices: NVIDIA_VISIBLE_DEVICES, CDI names or device files."),
    Option("cdi-kind", "VENDOR/CLASS", "nvidia.com/gpu", _cdi_kind,
           "The 'kind' field of the node's CDI specification, which must name devices by UUID."),
    Option("driver-dir", "DIR", None, parse.host_path,
           "A folder with the driver's libraries, to mount at /usr/local/nvidia in containers."),
    Option("mps-pipe-dir", "DIR", "/tmp/nvidia-mps", parse.host_path,
           "Where the MPS control daemon listens."),
    Option("mps-control", "FILE", "nvidia-cuda-mps-control", parse.text,
           "The program that asks the MPS control daemon whether it runs."),
)
# fmt: on
