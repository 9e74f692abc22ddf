"""The settings for the kubelet, the API server and the device plugin."""

from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from gpuwarden.base.patterns import Pattern

DEFAULT_SOCKET = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
SERVICE_ACCOUNT_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
MAX_MPS_CLIENTS = 48


class KubernetesSettings(Struct, frozen=True, kw_only=True):
    """How the kubelet and the API server are reached."""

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
