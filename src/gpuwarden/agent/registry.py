"""The list of integrations. No other module outside their folders imports one."""

from gpuwarden.integrations import Integration
from gpuwarden.integrations.host_processes import HostProcessIntegration
from gpuwarden.integrations.job_files import JobFileIntegration
from gpuwarden.integrations.kubernetes import KubernetesIntegration
from gpuwarden.integrations.slurm import SlurmIntegration
from gpuwarden.integrations.web import WebIntegration

# The demo and dcgm-exporter's flags look at the settings of these two.
__all__ = ["INTEGRATIONS", "HostProcessIntegration", "KubernetesIntegration"]

# A source of owners sees the results of those before it: Slurm can run in a pod.
INTEGRATIONS: list[type[Integration]] = [
    WebIntegration,
    KubernetesIntegration,
    SlurmIntegration,
    JobFileIntegration,
    HostProcessIntegration,
]
