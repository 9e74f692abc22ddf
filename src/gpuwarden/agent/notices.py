"""Lists the conditions of the sources and GPUs, and logs each once however long it lasts."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from gpuwarden.driver.gpu_table import GpuRecord
from gpuwarden.model import catalogue
from gpuwarden.model.devices import ProfilingState, Status
from gpuwarden.model.diagnosis import MORE_RIGHTS, Notice, note, warning
from gpuwarden.model.health import NODE, Issue
from gpuwarden.model.sample import NO_PERMISSION
from gpuwarden.model.selector import Selector
from gpuwarden.model.snapshot import Device, NodeVerdict, SourceStatus, distinct_issues
from gpuwarden.model.units import Drop

log = logging.getLogger(__name__)

NO_HOST_PIDS = note(
    "each owner's use of a shared device, and use without an allocation, are not shown; "
    "run the agent with hostPID"
)
_OUTAGE_QUIET = 30.0
_FIRST_CORRECT_DCGM = (2, 4, 5)


def about_source(source: SourceStatus) -> Iterator[Notice]:
    release = source.version and tuple(map(int, re.findall(r"[0-9]+", source.version)))
    if release and release < _FIRST_CORRECT_DCGM:
        yield warning(
            f"DCGM {source.version} under-reads busy A100 slices; upgrade it to 2.4.5 or later"
        )
    if not source.up:
        yield Notice(
            ("source", source.name, source.problem),
            logging.INFO if source.declined else logging.WARNING,
            f"the source {source.name} is down: {source.problem}",
            f"the source {source.name} is up again",
            _OUTAGE_QUIET,
        )


def about_health(devices: Sequence[Device]) -> Iterator[Notice]:
    for device, issue in distinct_issues(devices):
        yield _about_issue(issue.subject if issue.inherited else device.title, issue)


def about_node(node: NodeVerdict) -> Iterator[Notice]:
    for issue in (*node.issues, *node.issues_of_missing):
        title = "the node" if issue.subject == NODE else issue.subject
        yield _about_issue(title, issue)


def _about_issue(title: str, issue: Issue) -> Notice:
    state = "is unhealthy" if issue.action.is_fatal else "has an issue"
    return Notice(
        ("health", title, issue.reason, issue.action),
        logging.WARNING,
        f"{title} {state}: {issue.reason} (action: {issue.action}): {issue.message}",
        f"{title} no longer has {issue.reason}",
        _OUTAGE_QUIET,
    )


def about_gpus(
    records: Sequence[GpuRecord], selector: Selector, last_xid: Callable[[str], int | None]
) -> Iterator[Notice]:
    for record in records:
        gpu = record.gpu
        if not selector.concerns(gpu):
            continue
        title = gpu.title
        if record.problem:
            xid = last_xid(gpu.uuid)
            clue = f"its last XID was {xid}" if xid else "see the kernel log"
            text = f"{title} is down: {record.problem}"
            if record.status not in (None, Status.PASSED_ON):  # else the cause is not the GPU's
                text += f"; {clue}"
            resolved_text = f"GPU {gpu.index} is back"
            yield Notice(("down", gpu.index), logging.WARNING, text, resolved_text, _OUTAGE_QUIET)
        elif problem := record.report.layout_problem:
            lack = "some slices"
            if record.report.partitioned is None:
                lack = "memory, activity and slices, since its MIG mode is unknown"
            text = f"{title} may lack {lack}: {problem}{_remedy_for(problem)}"
            yield Notice(("layout", gpu.index), logging.WARNING, text)


def about_selection(devices: Sequence[Device], selector: Selector) -> Iterator[Notice]:
    seen: set[int | str] = set()
    for device in devices:
        seen.update(
            (device.gpu.index, device.gpu.uuid, *(device.slice.uuids if device.slice else ()))
        )
    unmatched = (selector.boards | selector.whole_gpus | selector.slice_uuids) - seen
    if unmatched or not devices:
        which = ", ".join(sorted(map(str, unmatched))[:10]) or "anything"
        text = f"--devices does not match {which} now; compare it with 'nvidia-smi -L'"
        yield Notice(("selection", which), logging.WARNING, text)


def about_rights(devices: Sequence[Device]) -> Iterator[Notice]:
    if any(device.up and device.slice and not device.slice.placement for device in devices):
        text = f"slices lack their placements and their own XIDs; {MORE_RIGHTS}"
        yield Notice(("rights",), logging.INFO, text)


def about_devices(devices: Sequence[Device], served: Mapping[str, str]) -> Iterator[Notice]:
    """Name the absent fields. `served` has the metric name of each configured field."""
    for device in devices:
        if device.up:
            yield from _about_profiling(device)
            yield from _about_absences(device, served)
        else:
            yield Notice(("profiling", device.title))


def _remedy_for(reason: str) -> str:
    return f"; {MORE_RIGHTS}" if reason == NO_PERMISSION else ""


def _about_profiling(device: Device) -> Iterator[Notice]:
    readings, title = device.readings, device.title
    if readings.profiling is ProfilingState.FAILING:
        yield Notice(
            ("profiling", title),
            logging.WARNING,
            f"profiling of {title} is failing: {readings.profiling_problem}; its other metrics "
            "go on, and it is tried again at intervals",
            f"profiling of {title} has stopped failing",
        )
    elif readings.profiling is ProfilingState.UNSUPPORTED:
        yield note(f"GPU {device.gpu.index} has no profiling: {readings.profiling_problem}")


def _about_absences(device: Device, served: Mapping[str, str]) -> Iterator[Notice]:
    # Profiled fields are judged a cycle later, and should not make the others repeat.
    by_reason = defaultdict(list)
    for field, reason in device.readings.absent.items():
        # A missing baseline is routine, and profiling has a notice of its own.
        if field in served and reason != Drop.NO_BASELINE and not reason.startswith("profiling"):
            by_reason[reason, catalogue.FIELDS[field].is_profiled].append(served[field])
    for (reason, _), names in by_reason.items():
        yield note(f"{device.title} lacks {', '.join(names)}: {reason}{_remedy_for(reason)}")


class ConditionLog:
    """Logs a condition when it begins and when it ends."""

    def __init__(self) -> None:
        self._standing: dict[tuple[object, ...], Notice] = {}
        self._quiet_until: dict[tuple[object, ...], float] = {}

    def announce(self, notices: Iterable[Notice], now: float, *, partial: bool = False) -> None:
        """Take the present conditions. With `partial`, a missing one is unknown, not over."""
        current = {notice.key: notice for notice in notices}
        self._quiet_until = {key: end for key, end in self._quiet_until.items() if end > now}
        over = [] if partial else [key for key in self._standing if key not in current]
        for resolved_text in dict.fromkeys(self._standing.pop(key).resolved_text for key in over):
            # An outage that only changed its cause is not over.
            if resolved_text and all(
                notice.resolved_text != resolved_text for notice in current.values()
            ):
                log.info(resolved_text)
        for key, notice in current.items():
            if notice.text and key not in self._standing and key not in self._quiet_until:
                log.log(notice.level, notice.text)
                self._standing[key] = notice
                self._quiet_until[key] = now + notice.quiet_seconds
