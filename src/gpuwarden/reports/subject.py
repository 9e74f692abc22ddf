"""The job or pod that a report is about."""

from typing import NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.model.owners import JOB_FILES, KUBELET, SLURM
from gpuwarden.reports.promql import equal, one_of


class Subject(NamedTuple):
    kind: str
    name: str
    # They match allocations only: use without one is never billed.
    matchers: tuple[str, ...]
    # The labels in which namesakes differ.
    identity: tuple[str, ...]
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
        raise InputError(f"{quoted(name)} is no pod; write NAMESPACE/NAME")
    return Subject(
        "pod",
        name,
        (equal("source", KUBELET), equal("namespace", namespace), equal("pod", pod), *filters),
        ("source", "pod_uid", "cluster"),
        "the name, that the scrape has honor_labels",
    )
