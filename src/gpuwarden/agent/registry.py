"""The list of integrations. No other module outside their folders imports one."""

from collections.abc import Mapping

from gpuwarden.integrations import EntityIntegration, Integration
from gpuwarden.integrations.grace import GraceIntegration
from gpuwarden.integrations.host_processes import HostProcessIntegration
from gpuwarden.integrations.job_files import JobFileIntegration
from gpuwarden.integrations.kubernetes import KubernetesIntegration
from gpuwarden.integrations.nvswitch import SwitchIntegration
from gpuwarden.integrations.slurm import SlurmIntegration
from gpuwarden.integrations.web import WebIntegration
from gpuwarden.model.entities import EntityField

# The demo and dcgm-exporter's flags look at the settings of these two.
__all__ = ["INTEGRATIONS", "HostProcessIntegration", "KubernetesIntegration", "entity_fields"]

# A source of owners sees the results of those before it: Slurm can run in a pod.
INTEGRATIONS: list[type[Integration]] = [
    WebIntegration,
    KubernetesIntegration,
    SlurmIntegration,
    JobFileIntegration,
    HostProcessIntegration,
    SwitchIntegration,
    GraceIntegration,
]


def entity_fields(name: str) -> Mapping[str, EntityField]:
    """Give the fields of the integration whose names begin as this one does, if there is one."""
    of_entities = (each for each in INTEGRATIONS if issubclass(each, EntityIntegration))
    return next((each.fields() for each in of_entities if name.startswith(each.prefixes)), {})
