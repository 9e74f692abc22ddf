"""The fence and the limiter of one Kubernetes node, without the rest of an agent."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from gpuwarden.integrations.kubernetes.connection import Connection
from gpuwarden.integrations.kubernetes.dra_driver import DraDriver
from gpuwarden.integrations.kubernetes.fence import KubernetesFence
from gpuwarden.integrations.kubernetes.fleet import LeaseLimiter
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import KubernetesState
from rigs.settings import context_of


def parts_for(kubeconfig, clock, node="node", *, has_own_plugin=False):
    """Use them under `asyncio.run`, whose end closes their connection."""
    settings = KubernetesSettings(
        socket=Path(kubeconfig.parent, "pod-resources/kubelet.sock"),
        socket_is_configured=True,
        node=node,
        kubeconfig=kubeconfig,
        has_api=True,
        watch_pods=False,
        pod_labels=(),
    )
    tasks = SimpleNamespace(supervise=lambda _, run: asyncio.ensure_future(run()))
    context = context_of(tasks)._replace(clock=clock, list_processes=lambda: asyncio.sleep(0, []))
    connection = Connection(settings, tasks)
    driver = DraDriver(settings, KubernetesState, context, connection)
    return SimpleNamespace(
        fence=KubernetesFence(settings, KubernetesState, connection, driver, has_own_plugin),
        limiter=LeaseLimiter(settings, connection, clock, lambda: True, lambda: True),
    )
