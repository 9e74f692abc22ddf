"""Runs the health checks, and keeps the failure of one from the others."""

import logging
from collections.abc import Iterable, Sequence
from typing import Generic

from msgspec.structs import replace

from gpuwarden.base.text import brief
from gpuwarden.health.actions import Overrides
from gpuwarden.model import catalogue
from gpuwarden.model.checks import AnyCheck, BaseCheck, Check, NodeState, Stored, Subject
from gpuwarden.model.health import Action, Fault, Figures, GpuHealth, GpuState, Issue, StoredIssue

log = logging.getLogger(__name__)

_NO_FIGURES = Figures()


def check_declarations(checks: Iterable[AnyCheck], taken: Iterable[str]) -> None:
    """Raise ValueError if a check names an unknown field, or a reason that is taken."""
    reasons = set(taken)
    for check in checks:
        name = type(check).__name__
        if unknown := set(check.fields) - catalogue.FIELDS.keys():
            raise ValueError(f"{name} needs {min(unknown)}, which is not in the catalogue")
        for fault in check.faults:
            if fault.reason in reasons or fault.reason.startswith("xid_"):
                raise ValueError(f"{name} declares the reason {fault.reason}, which is taken")
            reasons.add(fault.reason)


class CheckRunner(Generic[Subject, Stored]):
    """Turns the checks' results into the stored issues of a GPU or the node, and describes them."""

    def __init__(
        self,
        checks: Sequence[BaseCheck[Subject, Stored]],
        overrides: Overrides,
        unchecked: Iterable[Fault] = (),
    ) -> None:
        """`unchecked` describes the stored issues that come from elsewhere."""
        self._checks: list[tuple[BaseCheck[Subject, Stored], dict[str, None]]] = [
            (check, dict.fromkeys(each.reason for each in check.faults)) for check in checks
        ]
        declared: list[Fault] = [fault for check in checks for fault in check.faults]
        self._faults = {fault.reason: fault for fault in (*unchecked, *declared)}
        self._overrides = overrides
        self._logged: set[tuple[object, type]] = set()

    def update(
        self, subject: Subject, health: Stored, now: float, wall: float, is_restored: bool
    ) -> str | None:
        """Add the new issues and remove the ended ones. Return how a check has failed, if so."""
        found, failure = self._run(subject, health if is_restored else None, now)
        issues = []
        for issue in health.issues:
            if issue.reason not in found or issue.is_from_earlier_boot:
                found.pop(issue.reason, None)
                issues.append(issue)
            elif fault := found.pop(issue.reason):
                issues.append(self._stored(fault, issue.since))
        health.issues = issues + [self._stored(fault, wall) for fault in found.values() if fault]
        return failure

    def clear(
        self, subject: Subject | None, health: Stored, now: float, *, was_reset: bool
    ) -> None:
        """Remove every issue that no check finds any more. A reset cures none that needs more."""
        for check, _ in self._checks:
            try:
                check.clear(subject, health, was_reset=was_reset)
            except Exception as error:
                self._failure(check, error)
        found = self._run(subject, health, now)[0] if subject else {}

        def stays(issue: StoredIssue) -> bool:
            has_ended = issue.reason in found and not issue.is_from_earlier_boot
            is_graver = self.fault_of(issue).action in (Action.REBOOT, Action.REPLACE)
            return bool(found.get(issue.reason)) or (was_reset and is_graver and not has_ended)

        health.issues = list(filter(stays, health.issues))

    def lasting(self, issues: Iterable[StoredIssue]) -> list[StoredIssue]:
        """Return the issues that outlive a reboot. The slices do not, so each is the GPU's."""
        kept = (each for each in issues if self.fault_of(each).action is Action.REPLACE)
        return [replace(each, slice=None, is_from_earlier_boot=True) for each in kept]

    def fault_of(self, issue: StoredIssue) -> Fault:
        """Describe a stored issue with its present action, even if its check no longer exists."""
        if issue.xid is not None:
            logged = issue.action if issue.has_logged_action else None
            return Fault(issue.reason, *self._overrides.xid_rule(issue.xid, logged))
        fault = self._faults.get(issue.reason) or Fault(issue.reason, issue.action, issue.reason)
        meaning, remedy = issue.meaning or fault.meaning, issue.remedy or fault.remedy
        fault = replace(fault, action=issue.action, meaning=meaning, remedy=remedy)
        return self._overrides.applied_to(fault)

    def describe(self, stored: Iterable[StoredIssue], gpu_index: int | str) -> list[Issue]:
        """List one issue for each reason, without the XIDs whose action has been lowered."""
        issues: dict[str, Issue] = {}
        for each in stored:
            fault = self.fault_of(each)
            if each.reason not in issues and (each.xid is None or fault.action.needs_operator):
                issues[each.reason] = issue = fault.as_issue(gpu_index, each.since, each.xid)
                if each.slice:
                    subject = f"{issue.subject} slice {each.slice.instance_id}"
                    issues[each.reason] = replace(issue, subject=subject)
        return list(issues.values())

    def _run(
        self, subject: Subject, stored: Stored | None, now: float
    ) -> tuple[dict[str, Fault | None], str | None]:
        """Return the fault or None of each reason whose check can tell, and any failure."""
        found: dict[str, Fault | None] = {}
        failure = None
        for check, reasons in self._checks:
            try:
                if (faults := check.run(subject, stored, now)) is None:
                    continue
                for fault in faults:
                    if fault.reason not in reasons:
                        raise ValueError(f"it does not declare {fault.reason}")
            except Exception as error:
                failure = self._failure(check, error)
                continue
            found |= reasons
            for fault in faults:
                found[fault.reason] = fault
        return found, failure

    def _stored(self, fault: Fault, since: float) -> StoredIssue:
        declared = self._faults[fault.reason]
        return StoredIssue(
            *(fault.reason, fault.action, since),
            meaning="" if fault.meaning == declared.meaning else fault.meaning,
            remedy="" if fault.remedy == declared.remedy else fault.remedy,
        )

    def _failure(self, check: object, error: Exception) -> str:
        """Log the error once, and return its description."""
        if (check, type(error)) not in self._logged:
            self._logged.add((check, type(error)))
            log.error("the health check %s has failed", type(check).__name__, exc_info=error)
        return f"{type(check).__name__} has failed ({brief(repr(error))})"


class GpuCheckRunner(CheckRunner[GpuState, GpuHealth]):
    """Also makes the calls that only a GPU's checks have."""

    def __init__(self, checks: Sequence[Check], overrides: Overrides) -> None:
        super().__init__(checks, overrides)
        self._comparing = [e for e in checks if type(e).compare is not Check.compare]
        self._figuring = [e for e in checks if type(e).add_figures is not Check.add_figures]

    def compare(self, node: NodeState, now: float) -> str | None:
        """Show the whole node to the checks. Return how one has failed, if so."""
        failure = None
        for check in self._comparing:
            try:
                check.compare(node, now)
            except Exception as error:
                failure = self._failure(check, error)
        return failure

    def figures(self, gpu: GpuState) -> Figures:
        figures = _NO_FIGURES
        for check in self._figuring:
            try:
                figures = check.add_figures(gpu, figures)
            except Exception as error:
                self._failure(check, error)
        if not (figures.suspected or figures.excused):
            return figures
        suspected, excused = self._fatal(figures.suspected), self._fatal(figures.excused)
        return replace(figures, suspected=suspected, excused=excused)

    def _fatal(self, faults: Iterable[Fault]) -> tuple[Fault, ...]:
        return tuple(e for e in map(self._overrides.applied_to, faults) if e.action.is_fatal)
