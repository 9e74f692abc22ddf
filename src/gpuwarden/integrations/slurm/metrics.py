"""The gpuwarden_slurm_* families."""

from gpuwarden.model.families import Family
from gpuwarden.model.field import Kind

CONTRADICTED_JOBS = Family(
    "gpuwarden_slurm_contradicted_jobs",
    Kind.GAUGE,
    "Running jobs that use another device than their GRES indexes name in the agent's map.",
)
