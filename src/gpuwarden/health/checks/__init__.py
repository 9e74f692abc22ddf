"""The built-in health checks, one file each. An integration adds its own through `Parts`."""

from gpuwarden.health.checks import (
    driver_library,
    driver_stall,
    ecc,
    gpu_count,
    memory_repair,
    reachability,
    recovery_action,
)
from gpuwarden.model.checks import Check, NodeCheck


def builtin_checks() -> list[Check]:
    """Create the checks that every GPU gets. Issues found together are shown in this order."""
    return [
        reachability.ReachabilityCheck(),
        recovery_action.RecoveryActionCheck(),
        ecc.UncorrectableEccCheck(),
        *memory_repair.CHECKS,
    ]


def builtin_node_checks() -> list[NodeCheck]:
    """Create the checks of the node itself."""
    return [
        driver_library.LibraryMismatchCheck(),
        driver_stall.DriverStallCheck(),
        gpu_count.ExpectedGpusCheck(),
        gpu_count.EarlierGpusCheck(),
    ]
