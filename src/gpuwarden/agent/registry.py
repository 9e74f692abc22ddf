"""The list of integrations. No other module outside their folders imports one."""

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.integrations import EntityIntegration, Integration
from gpuwarden.integrations.grace import GraceIntegration
from gpuwarden.integrations.host_processes import HostProcessIntegration
from gpuwarden.integrations.job_files import JobFileIntegration
from gpuwarden.integrations.kubernetes import KubernetesIntegration
from gpuwarden.integrations.nvswitch import SwitchIntegration
from gpuwarden.integrations.slurm import SlurmIntegration
from gpuwarden.integrations.web import WebIntegration
from gpuwarden.model.counters import Counter
from gpuwarden.model.field import Kind

# The demo and dcgm-exporter's flags look at the settings of these two.
__all__ = ["INTEGRATIONS", "HostProcessIntegration", "KubernetesIntegration", "entity_counter"]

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


def entity_counter(name: str, kind: str, help_text: str) -> Counter | None:
    """Make the counter of a row that names a field of an integration. Raises InputError."""
    fields = (each.field(name) for each in INTEGRATIONS if issubclass(each, EntityIntegration))
    if (field := next(filter(None, fields), None)) is None:
        return None
    if kind in ("histogram", "summary", "untyped"):  # dcgm-exporter takes these too
        kind = field.kind
    if kind not in tuple(Kind):
        raise InputError(f"{name} has the type {quoted(kind)}, use gauge, counter or label")
    if field.kind is Kind.LABEL and kind != Kind.LABEL:
        raise InputError(f"{name} is text, so its type must be label")
    return Counter(name, Kind(kind), help_text or field.help)
