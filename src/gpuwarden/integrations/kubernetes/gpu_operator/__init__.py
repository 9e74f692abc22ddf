"""Works beside the GPU Operator: pauses its clients of the driver, and yields to mig-manager."""

from collections.abc import Callable
from functools import partial

from gpuwarden.integrations import Context, Parts
from gpuwarden.integrations.kubernetes.connection import Connection
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import KubernetesState


def operator_parts(
    settings: KubernetesSettings,
    state: Callable[[], KubernetesState | None],
    connection: Connection,
    context: Context,
) -> Parts:
    """Build the parts. Without --gpu-operator they pause nothing, but undo an earlier pause."""
    # Imported here, since the init container loads this package too.
    from gpuwarden.integrations.kubernetes.gpu_operator.clients import OperatorClients
    from gpuwarden.integrations.kubernetes.gpu_operator.findings import about_operator

    def is_in_use() -> bool:
        return settings.has_api and (settings.gpu_operator or state() is not None)

    clients = OperatorClients(settings, is_in_use, connection, context.clock)
    return Parts(managed_clients=[clients], findings=[partial(about_operator, clients)])
