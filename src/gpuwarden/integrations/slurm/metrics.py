"""The gpuwarden_slurm_* families."""

from gpuwarden.model.families import Family
from gpuwarden.model.field import Kind
from gpuwarden.model.snapshot import SlurmFindings

CONTRADICTED_JOBS = Family(
    "gpuwarden_slurm_contradicted_jobs",
    Kind.GAUGE,
    "Running jobs that use another device than their GRES indexes name in the agent's map.",
)


def slurm_families(findings: SlurmFindings, node_name: str) -> tuple[Family, ...]:
    series = ((("node_name", node_name),), len(findings.contradicted))
    return (CONTRADICTED_JOBS._replace(series=[series]),)
