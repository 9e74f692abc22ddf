"""Runs the health checks, and keeps the failure of one from the others."""

import logging
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpuwarden.base.text import brief
from gpuwarden.model import catalogue
from gpuwarden.model.health import Check, Fault, GpuHealth, GpuState, StoredIssue
from gpuwarden.model.xids import XidRule, rule_for

log = logging.getLogger(__name__)


class CheckRunner:
    """Turns the checks' results into a GPU's stored issues."""

    def __init__(self, checks: Sequence[Check]) -> None:
        """Raises ValueError if a check names an unknown field, or a reason that is taken."""
        self._checks = [(check, dict.fromkeys(e.reason for e in check.faults)) for check in checks]
        self._faults: dict[str, Fault] = {}
        self._logged: set[tuple[Check, type]] = set()
        for check in checks:
            name = type(check).__name__
            if unknown := set(check.fields) - catalogue.FIELDS.keys():
                raise ValueError(f"{name} needs {min(unknown)}, which is not in the catalogue")
            for fault in check.faults:
                if fault.reason in self._faults or fault.reason.startswith("xid_"):
                    raise ValueError(f"{name} declares the reason {fault.reason}, which is taken")
                self._faults[fault.reason] = fault

    def update(
        self, gpu: GpuState, health: GpuHealth, now: float, wall: float, is_restored: bool
    ) -> str | None:
        """Add the new issues and remove the ended ones. Return how a check has failed, if so."""
        found, problem = self._run(gpu, health if is_restored else None, now)
        issues = []
        for issue in health.issues:
            if issue.reason not in found:
                issues.append(issue)
            elif fault := found.pop(issue.reason):
                issues.append(self._stored(fault, issue.since))
        health.issues = issues + [self._stored(fault, wall) for fault in found.values() if fault]
        return problem

    def clear(
        self, gpu: GpuState | None, health: GpuHealth, now: float, *, was_reset: bool
    ) -> None:
        """Remove every issue that no check finds any more."""
        for check, _ in self._checks:
            try:
                check.clear(gpu, health, was_reset=was_reset)
            except Exception as error:
                self._log_failure(check, error)
        found = self._run(gpu, health, now)[0] if gpu else {}
        health.issues = [each for each in health.issues if found.get(each.reason)]

    def fault_of(self, issue: StoredIssue, xid_overrides: Mapping[int, XidRule]) -> Fault:
        """Describe a stored issue, even if its check no longer exists."""
        if issue.xid is not None:
            return Fault(issue.reason, *rule_for(issue.xid, xid_overrides))
        fault = self._faults.get(issue.reason) or Fault(issue.reason, issue.action, issue.reason)
        meaning, remedy = issue.meaning or fault.meaning, issue.remedy or fault.remedy
        return replace(fault, action=issue.action, meaning=meaning, remedy=remedy)

    def _run(
        self, gpu: GpuState, stored: GpuHealth | None, now: float
    ) -> tuple[dict[str, Fault | None], str | None]:
        """By reason, the fault or None. The reasons of a check that cannot tell are left out."""
        found: dict[str, Fault | None] = {}
        problem = None
        for check, reasons in self._checks:
            try:
                if (faults := check.run(gpu, stored, now)) is None:
                    continue
                for fault in faults:
                    if fault.reason not in reasons:
                        raise ValueError(f"it does not declare {fault.reason}")
            except Exception as error:
                self._log_failure(check, error)
                problem = (
                    f"{type(check).__name__} failed on GPU {gpu.gpu.index} ({brief(repr(error))}), "
                    "so that GPU is not reported as healthy; see the log, and report the bug"
                )
                continue
            found |= reasons
            for fault in faults:
                found[fault.reason] = fault
        return found, problem

    def _stored(self, fault: Fault, since: float) -> StoredIssue:
        declared = self._faults[fault.reason]
        return StoredIssue(
            *(fault.reason, fault.action, since),
            meaning="" if fault.meaning == declared.meaning else fault.meaning,
            remedy="" if fault.remedy == declared.remedy else fault.remedy,
        )

    def _log_failure(self, check: Check, error: Exception) -> None:
        if (check, type(error)) not in self._logged:
            self._logged.add((check, type(error)))
            log.error("the health check %s has failed", type(check).__name__, exc_info=error)
