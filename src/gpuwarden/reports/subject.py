"""The job or pod that a report is about."""

from typing import NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.reports.promql import JOB_FILES, KUBELET, SLURM, equal, one_of


class Subject(NamedTuple):
    """A job or pod, and how to find its series."""

    kind: str
    name: str
    # These match only allocations, since use without an allocation is never billed.
    matchers: tuple[str, ...]
    # The labels that tell jobs or pods of the same name apart.
    identity: tuple[str, ...]
    # What the user should check if nothing is found.
    advice: str


def job(job_id: str, filters: tuple[str, ...]) -> Subject:
    if not job_id:
        raise InputError("the job id is empty; give one")
    return Subject(
        "job",
        job_id,
        (one_of("source", (SLURM, JOB_FILES)), equal("job_id", job_id), *filters),
        ("source", "user", "account", "partition", "cluster"),
        "the id (for an array task, sacct's JobIDRaw)",
    )


def pod(name: str, filters: tuple[str, ...]) -> Subject:
    namespace, _, pod = name.partition("/")
    if not namespace or not pod:
        raise InputError(f"{quoted(name)} does not name a pod; write NAMESPACE/NAME")
    return Subject(
        "pod",
        name,
        (equal("source", KUBELET), equal("namespace", namespace), equal("pod", pod), *filters),
        ("source", "pod_uid", "cluster"),
        "the name, the scrape's honor_labels",
    )
