"""The series that reports read, and the pieces that queries are made of."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted

# The values of the label `source` that stand for allocations.
KUBELET, SLURM, JOB_FILES = "kubelet", "slurm", "job_files"

OWNER = "gpuwarden_owner_info"
OWNER_SHARE = "gpuwarden_owner_share_ratio"
OWNER_MEMORY = "gpuwarden_owner_memory_bytes"
OWNER_UTILISATION = "gpuwarden_owner_utilization_ratio"
INFO = "gpuwarden_device_info"
SIZE = "gpuwarden_device_share_ratio"
BUSY = "gpuwarden_device_busy_seconds_total"
MEMORY = "gpuwarden_device_memory_used_bytes"
CAPACITY = "gpuwarden_device_memory_total_bytes"
ENERGY = "gpuwarden_board_energy_joules_total"
PROFILING = "gpuwarden_profiling_state"
READ_AT = "gpuwarden_device_read_timestamp_seconds"
ALLOCATED = "gpuwarden_device_allocated"
THROTTLED = "gpuwarden_device_throttled_seconds_total"
ISSUE = "gpuwarden_health_issue"
ISSUE_INFO = "gpuwarden_health_issue_info"
XIDS = "gpuwarden_xid_errors_total"
LAST_XID = "gpuwarden_xid_last_timestamp_seconds"

DEVICE = "UUID, GPU_I_ID"
# The labels that tell one pod's series on one device apart. Each series has its own share.
HOLDER_LABELS = ("container", "dra_claim_name", "dra_device_name")
# A scrape's target may have these labels too. They then stand on every series that lacks them.
# Without `honor_labels` they stand on all series, and the owner's are renamed to exported_NAME.
POD_LABELS = ("namespace", "pod", "container")

# Scrapes further apart than this prove nothing about the time between them.
LONGEST_GAP = 150
# Owners can change between readings. So the reading that an owner first appears with counts as
# its own only if it is at most this old, which is just over the default interval.
YOUNG_READING = 6


def equal(label: str, text: str) -> str:
    """Return a matcher for exactly this value. Raises InputError."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the {label} {quoted(text)} is not valid UTF-8; correct it") from error
    # PromQL knows all of JSON's escapes, apart from surrogate pairs.
    return f"{label}={json.dumps(text, ensure_ascii=False)}"


def one_of(label: str, texts: Iterable[str]) -> str:
    pattern = "|".join(map(re.escape, sorted(set(texts))))
    return f"{label}=~{json.dumps(pattern, ensure_ascii=False)}"


def select(name: str, *matchers: str) -> str:
    return f"{name}{{{', '.join(matchers)}}}"


@dataclass(frozen=True)
class OwnerSelection:
    """Chooses owners' series, however they were scraped.

    A selector cannot say "or", so this has several sets of matchers. No series fits two of them.
    """

    choices: tuple[tuple[str, ...], ...] = ((),)
    # The POD_LABELS that it asks for. On a family that lacks one, it would match the target's.
    pod_labels: frozenset[str] = frozenset()

    def where(self, *matchers: str) -> Self:
        return self.any_of(matchers)

    def with_label(self, name: str, text: str) -> Self:
        """Keep the owners whose own label has this value. Raises InputError."""
        if name not in POD_LABELS:
            return self.where(equal(name, text))
        pods, exported = self.where(equal("source", KUBELET)), f"exported_{name}"
        plain = pods.where(equal(name, text), equal(exported, ""))
        # Every owner but a pod has no value.
        other = pods.where(equal(exported, text)) if text else self.where(f'source!="{KUBELET}"')
        return type(self)(plain.choices + other.choices, self.pod_labels | {name})

    def any_of(self, *alternatives: tuple[str, ...]) -> Self:
        """Keep the series that fit one of these sets of matchers, which exclude each other."""
        choices = tuple((*ours, *more) for ours in self.choices for more in alternatives)
        return replace(self, choices=choices)

    def selectors(self, name: str) -> list[str]:
        return [select(name, *choice) for choice in self.choices]

    def query(self, name: str, around: Callable[[str], str] = str) -> str:
        """Query the chosen series of a family. `around` puts a range or offset on a selector."""
        return f"({' or '.join(map(around, self.selectors(name)))})"


def parse_labels(pairs: Iterable[str]) -> OwnerSelection:
    """Choose the owners that have each NAME=VALUE of --label. Raises InputError."""
    given = set()
    for pair in pairs:
        found = re.fullmatch(r"(?!__)([A-Za-z_][A-Za-z0-9_]*)=(.*)", pair, re.DOTALL)
        if not found:
            raise InputError(f"--label: {quoted(pair)} is not NAME=VALUE; write cluster=east")
        given.add((found[1], found[2]))
    selection = OwnerSelection()
    for name in POD_LABELS:
        if sum(each == name for each, _ in given) > 1:
            raise InputError(f"--label: no owner has two values of {name}; give one")
    for name, text in sorted(given):
        selection = selection.with_label(name, text)
    return selection


def owner_label(name: str) -> str:
    """Return the label in which `with_owner_labels` puts the owner's own value of `name`."""
    return f"owner_{name}" if name in POD_LABELS else name


def with_owner_labels(query: str, names: Iterable[str]) -> str:
    """Add `owner_label(name)` to a query's series, which must still have their `source`.

    Overwriting the label itself would fail on two series that differ only in their target.
    """
    for name in (each for each in names if each in POD_LABELS):
        for value, label, pattern in (
            ("$1", name, "(.+)"),
            ("$1", f"exported_{name}", "(.+)"),
            ("", "source", f"{SLURM}|{JOB_FILES}"),
        ):
            arguments = ", ".join(map(json.dumps, (owner_label(name), value, label, pattern)))
            query = f"label_replace({query}, {arguments})"
    return query


def owner_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Return a series's labels with the owner's namespace, pod and container, not the target's."""
    own = dict(labels)
    for name in POD_LABELS:
        plain, exported = own.pop(name, ""), own.pop(f"exported_{name}", "")
        if labels.get("source") == KUBELET and (exported or plain):
            own[name] = exported or plain
    return own


def device_of(labels: Mapping[str, str]) -> tuple[str, str]:
    """Identify a series's device. Not by `instance` or `gpu`, which can change during a job."""
    return labels.get("UUID", ""), labels.get("GPU_I_ID", "")
