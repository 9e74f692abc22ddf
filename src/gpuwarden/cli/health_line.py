"""Sums up a node's status in one line, for `gpuwarden health check`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from gpuwarden.model.diagnosis import SEE_DOCTOR
from gpuwarden.model.status import GpuStatus, IssueStatus, NodeStatus
from gpuwarden.model.status_words import sentence


class ExitStatus(IntEnum):
    """The name begins the line, and the value is the exit status."""

    OK = 0
    UNHEALTHY = 1
    UNKNOWN = 2


class HealthLine(NamedTuple):
    """What the command prints, and how it exits."""

    exit_status: ExitStatus
    text: str

    def __str__(self) -> str:
        return f"{self.exit_status.name}: {self.text}"


def health_line_of(status: NodeStatus) -> HealthLine:
    """Judge the node. What is unhealthy outranks what is unknown."""
    issues = _issues(status)
    if fatal := [each for each in issues if each.action.is_fatal]:
        return HealthLine(ExitStatus.UNHEALTHY, _gravest(fatal))
    if doubt := _doubt(status):
        return HealthLine(ExitStatus.UNKNOWN, doubt)
    count = sum(not gpu.passed_on for gpu in status.gpus)
    text = f"{count} {'GPU is' if count == 1 else 'GPUs are'} fit for work."
    if is_under_repair(status):
        text = "no GPU is unhealthy, and a repair is running."
    # A missing GPU is named even if --issue-actions has made it harmless.
    of_missing = [each for gpu in status.missing_gpus for each in gpu.issues]
    if warnings := [each for each in issues if each.action.needs_operator or each in of_missing]:
        text += f" Warning: {_gravest(warnings)}"
    return HealthLine(ExitStatus.OK, text)


def is_under_repair(status: NodeStatus) -> bool:
    return any(gpu.repair_step for gpu in status.gpus)


def _issues(status: NodeStatus) -> list[IssueStatus]:
    devices = (each for gpu in status.gpus for each in (gpu, *gpu.slices))
    return [
        *status.node_issues,
        *(issue for gpu in status.missing_gpus for issue in gpu.issues),
        *(issue for device in devices for issue in device.issues),
    ]


def _gravest(issues: Sequence[IssueStatus]) -> str:
    """Describe the issue whose remedy covers the others, or the oldest of several such."""
    first = min(issues, key=lambda each: (-each.action.gravity, each.since))
    more = f" Run 'gpuwarden status' for {len(issues) - 1} more." if issues[1:] else ""
    return sentence(first) + more


def _doubt(status: NodeStatus) -> str | None:
    """Say why the node cannot be called fit, if it cannot."""
    unknown = [gpu for gpu in status.gpus if not (gpu.passed_on or _is_known_healthy(gpu))]
    # A reset closes the driver too, but then the GPUs keep their health states.
    if status.problem and (unknown or not status.gpus):
        return status.problem
    sources = (each for each in status.sources if each.name in ("health_file", "health_checks"))
    cause = next((each.problem for each in sources if each.problem), None)
    if unknown:
        indexes = ", ".join(str(gpu.index) for gpu in unknown)
        cause = unknown[0].problem or cause or SEE_DOCTOR
        return f"the health of GPU {indexes} is unknown: {cause}"
    if not status.node_healthy:
        return f"the health of the node itself is unknown: {cause or SEE_DOCTOR}"
    for gpu in status.gpus:
        if gpu.fenced and not gpu.repair_step:
            return f"GPU {gpu.index} is still fenced after a repair that failed; {SEE_DOCTOR}"
        # An agent soon knows. The command alone would call the GPU fit every time.
        if gpu.suspected and not status.from_agent:
            return (
                f"GPU {gpu.index} shows {gpu.suspected[0]}, and only an agent can tell whether "
                "that lasts; start 'gpuwarden serve'"
            )
    return None


def _is_known_healthy(gpu: GpuStatus) -> bool:
    # A GPU of which only the slices are watched has no health state of its own.
    return all(each.healthy for each in gpu.slices or (gpu,))
