"""The built-in health checks, one file each. An integration adds its own through `Parts.checks`."""

from gpuwarden.health.checks import ecc, memory_repair, reachability, recovery_action
from gpuwarden.model.health import Check


def builtin_checks() -> list[Check]:
    """Create the checks that every agent runs. Issues found together are shown in this order."""
    return [
        reachability.ReachabilityCheck(),
        recovery_action.RecoveryActionCheck(),
        ecc.UncorrectableEccCheck(),
        *memory_repair.CHECKS,
    ]
