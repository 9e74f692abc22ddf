"""Watches this node's GpuRepair resources, and carries them out."""

from gpuwarden.integrations import Context
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.model.output import Output


class RepairRequests(Output):
    name = "repair_requests"

    def __init__(self, settings: KubernetesSettings, context: Context) -> None:
        self._settings, self._context = settings, context
