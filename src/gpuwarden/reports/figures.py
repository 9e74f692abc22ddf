"""The rows and totals of the reports on jobs and pods. The field names are keys of the JSON."""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct


class Accuracy(StrEnum):
    # From the agent's totals.
    EXACT = "exact"
    # One of several devices whose sum is exact. Scrapes tell how it divides among them.
    DIVIDED = "divided"
    # From scrapes alone, or from totals whose end was never scraped.
    ESTIMATE = "estimate"


class HoldPeriod(Struct):
    start: str
    end: str


class DeviceUse(Struct, kw_only=True):
    """What one run used of one device, or without `uuid` of one node. None means unknown."""

    node_name: str | None
    gpu: str | None = None
    uuid: str | None = None
    gpu_instance_id: str | None = None
    model: str | None = None
    profile: str | None = None
    held_seconds: float = 0.0
    shared_seconds: float | None = None
    gpu_hours: float | None = None
    mean_activity: float | None = None
    activity_measured_seconds: float = 0.0
    peak_memory_bytes: int | None = None
    memory_total_bytes: int | None = None
    energy_joules: float | None = None
    energy_measured_seconds: float | None = None
    energy_is_estimate: bool = False
    tenures: list[HoldPeriod] = []
    timeline: list[float | None]
    id: str | None = None
    run: int = 0
    accuracy: Accuracy = Accuracy.ESTIMATE


class Total(Struct):
    gpu_hours: float | None
    mean_activity: float | None
    peak_memory_bytes: int | None
    energy_joules: float | None
    energy_is_estimate: bool


class RunFigures(Struct, kw_only=True):
    """One run of a job or pod, on all of its nodes."""

    # As squeue prints it, and as sacct's JobIDRaw. A pod has neither.
    id: str | None
    job_id: str | None
    job_name: str | None
    run: int
    account: str | None
    partition: str | None
    cluster: str | None
    nodes: list[str]
    start: str
    end: str
    seconds: float
    is_running: bool
    gpu_hours: float | None
    mean_activity: float | None
    peak_memory_bytes: int | None
    energy_joules: float | None
    energy_is_estimate: bool
    is_estimate: bool


def total_of(rows: Sequence[DeviceUse]) -> Total:
    """Add up rows. Activity is weighted by their hours, however much of those was measured."""
    peaks = [each.peak_memory_bytes for each in rows if each.peak_memory_bytes is not None]
    return Total(
        gpu_hours=rounded(_sum([each.gpu_hours for each in rows]), 6),
        mean_activity=rounded(_mean_activity(rows), 4),
        peak_memory_bytes=max(peaks) if len(peaks) == len(rows) else None,
        energy_joules=rounded(_sum([each.energy_joules for each in rows]), 1),
        energy_is_estimate=any(each.energy_is_estimate for each in rows),
    )


def rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


def _mean_activity(rows: Sequence[DeviceUse]) -> float | None:
    known = [(each, each.mean_activity) for each in rows if each.mean_activity is not None]
    has_sizes = all(each.gpu_hours is not None for each, _ in known)
    terms = [((x.gpu_hours or 0) if has_sizes else x.held_seconds, mean) for x, mean in known]
    hours = sum(weight for weight, _ in terms)
    return sum(weight * mean for weight, mean in terms) / hours if hours else None


def _sum(terms: Sequence[float | None]) -> float | None:
    """Add up the terms, or return None if any is unknown."""
    known = [term for term in terms if term is not None]
    return sum(known, 0.0) if len(known) == len(terms) else None
