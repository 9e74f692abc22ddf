"""The reasons of the built-in issues."""

from gpuwarden.health.checks import builtin_checks, builtin_node_checks
from gpuwarden.health.checks.repeat_offender import RepeatOffenderCheck
from gpuwarden.health.interconnect import Interconnect
from gpuwarden.health.node import OWN_FAULTS
from gpuwarden.model.checks import AnyCheck


def builtin_reasons() -> set[str]:
    """List all that --issue-actions accepts without an integration, apart from XIDs."""
    interconnect = Interconnect()
    checks: list[AnyCheck] = [*builtin_checks(interconnect), *builtin_node_checks(interconnect)]
    checked = {fault.reason for check in checks for fault in check.faults}
    return checked | {fault.reason for fault in (*OWN_FAULTS, *RepeatOffenderCheck.faults)}
