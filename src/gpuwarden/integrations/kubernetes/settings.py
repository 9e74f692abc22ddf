"""How Kubernetes is reached."""

from pathlib import Path

from msgspec import Struct

from gpuwarden.base.patterns import Pattern

DEFAULT_SOCKET = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
SERVICE_ACCOUNT_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")


class KubernetesSettings(Struct, frozen=True, kw_only=True):
    # None turns Kubernetes off.
    socket: Path | None
    # A configured socket that is missing is an outage; a missing default means no kubelet.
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
