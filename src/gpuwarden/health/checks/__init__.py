"""The built-in health checks, one file each. An integration adds its own through `Parts`."""

from gpuwarden.health.checks import (
    driver_library,
    driver_stall,
    ecc,
    ecc_storm,
    fabric,
    fabric_manager,
    gpu_count,
    memory_repair,
    nvlink_errors,
    nvlinks_down,
    pcie_replays,
    pcie_width,
    reachability,
    recovery_action,
    slowdown,
    worn_memory,
)
from gpuwarden.health.interconnect import Interconnect
from gpuwarden.model.checks import Check, NodeCheck


def builtin_checks(interconnect: Interconnect) -> list[Check]:
    """Create the checks that every GPU gets. Issues found together are shown in this order."""
    return [
        reachability.ReachabilityCheck(),
        recovery_action.RecoveryActionCheck(),
        ecc.UncorrectableEccCheck(),
        *memory_repair.CHECKS,
        *worn_memory.CHECKS,
        ecc_storm.EccStormCheck(),
        fabric.FabricCheck(interconnect),
        nvlinks_down.NvLinksDownCheck(interconnect),
        nvlink_errors.NvLinkErrorsCheck(),
        pcie_width.PcieWidthCheck(),
        pcie_replays.PcieReplaysCheck(),
        *slowdown.create_checks(),
    ]


def builtin_node_checks(interconnect: Interconnect) -> list[NodeCheck]:
    """Create the checks of the node itself."""
    return [
        driver_library.LibraryMismatchCheck(),
        driver_stall.DriverStallCheck(),
        fabric_manager.FabricManagerCheck(interconnect),
        gpu_count.ExpectedGpusCheck(),
        gpu_count.EarlierGpusCheck(),
    ]
