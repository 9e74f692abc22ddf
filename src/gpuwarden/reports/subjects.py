"""Turns the ids and names that people have into the owners that a report is about."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.reports.promql import JOB_FILES, SLURM, OwnerSelection, equal, one_of

# By the sign between the two numbers of an id, as in 17_0 and 23+1, their labels.
_COMPOUND_IDS = {"_": ("array_job_id", "array_task_id"), "+": ("het_job_id", "het_job_offset")}
_JOB_IDENTITY = ("source", "user", "account", "partition", "cluster")


class Subject(NamedTuple):
    """The job, the jobs or the pod that a report is about."""

    kind: str
    name: str
    # This matches only allocations, since use without an allocation is never billed.
    owners: OwnerSelection
    # The labels that tell jobs or pods of the same name apart.
    identity: tuple[str, ...]
    # What the user should check if nothing is found.
    advice: str


class Member(NamedTuple):
    """One of a subject's jobs, such as a task of an array. A pod has no `job_id`."""

    cluster: str
    job_id: str


def job(job_id: str, among: OwnerSelection, *, is_raw: bool = False) -> Subject:
    """Choose a job. Unless the id is raw, that includes its array's tasks or its components."""
    if not job_id:
        raise InputError("the job id is empty; give one")
    # Other schedulers' ids may look like Slurm's compound ones.
    alternatives: list[tuple[str, ...]] = [(equal("job_id", job_id),)]
    found = None if is_raw else re.fullmatch(r"([0-9]+)(?:([_+])([0-9]+))?", job_id)
    for sign, (whole, part) in _COMPOUND_IDS.items():
        if found and found[2] in (None, sign):
            narrower = (equal(part, found[3]),) if found[2] else ()
            alternatives.append((f'job_id!="{job_id}"', equal(whole, found[1]), *narrower))
    owners = among.where(one_of("source", (SLURM, JOB_FILES))).any_of(*alternatives)
    return Subject("job", job_id, owners, _JOB_IDENTITY, "the id (such as 4711, 17_0 or 23+1)")


def jobs_of(user: str, among: OwnerSelection) -> Subject:
    if not user:
        raise InputError("--user is empty; give a user's name")
    owners = among.where(equal("source", SLURM), equal("user", user))
    return Subject("job of", user, owners, _JOB_IDENTITY, "the user's name")


def pod(name: str, among: OwnerSelection) -> Subject:
    namespace, pod = split_pod_name(name)
    owners = among.with_label("namespace", namespace).with_label("pod", pod)
    return Subject("pod", name, owners, ("source", "pod_uid", "cluster"), "the name")


def split_pod_name(text: str) -> tuple[str, str]:
    """Split NAMESPACE/NAME. Raises InputError."""
    namespace, _, name = text.partition("/")
    if not namespace or not name or "/" in name:
        raise InputError(f"{quoted(text)} does not name a pod; write NAMESPACE/NAME")
    return namespace, name


def member_of(labels: Mapping[str, str]) -> Member:
    return Member(labels.get("cluster", ""), labels.get("job_id", ""))


def slurm_id(labels: Mapping[str, str]) -> str:
    """Return a job's id as squeue prints it."""
    for sign, (whole, part) in _COMPOUND_IDS.items():
        if whole in labels and part in labels:
            return f"{labels[whole]}{sign}{labels[part]}"
    return labels.get("job_id", "")
