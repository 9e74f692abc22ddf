"""What it takes to look like dcgm-exporter."""

from typing import NamedTuple

from msgspec import Struct

from gpuwarden.model import catalogue
from gpuwarden.model.field import Kind


class ExporterOptions(Struct, frozen=True, kw_only=True):
    host_name: str
    slices_replace_gpu: bool
    old_namespace: bool
    dashes_in_model: bool
    with_replicas: bool
    with_dra: bool
    with_pod_uid: bool
    xid_window_ms: int
    clock_window_ms: int
    # Whether /health fails while there is no GPU to serve.
    requires_gpus: bool = False


class Derived(NamedTuple):
    """A DCGM_EXP_* family, and the fields that it is made of."""

    kind: Kind
    help: str
    needs: tuple[str, ...] = ()


XID_COUNT, XID_TOTAL = "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_XID_ERRORS_TOTAL"
CLOCK_COUNT, CLOCK_TOTAL = "DCGM_EXP_CLOCK_EVENTS_COUNT", "DCGM_EXP_CLOCK_EVENTS_TOTAL"
HEALTH_STATUS = "DCGM_EXP_GPU_HEALTH_STATUS"

CLOCK_REASONS = "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"
PCIE_REPLAYS = "DCGM_FI_DEV_PCIE_REPLAY_COUNTER"
PCIE_GENERATION, PCIE_LANES = "DCGM_FI_DEV_PCIE_LINK_GEN", "DCGM_FI_DEV_PCIE_LINK_WIDTH"
THERMAL_TIME, POWER_TIME = "DCGM_FI_DEV_THERMAL_VIOLATION", "DCGM_FI_DEV_POWER_VIOLATION"
INFOROM_VALID = "DCGM_FI_DEV_INFOROM_CONFIG_VALID"
CRC_ERRORS = tuple(f"DCGM_FI_DEV_NVLINK_CRC_{kind}_ERROR_COUNT_TOTAL" for kind in ("FLIT", "DATA"))
LINK_ERRORS = tuple(
    f"DCGM_FI_DEV_NVLINK_{name}"
    for name in (
        *("REPLAY_ERROR_COUNT_TOTAL", "RECOVERY_ERROR_COUNT_TOTAL", "COUNT_RX_ERRORS"),
        *("COUNT_LOCAL_LINK_INTEGRITY_ERRORS", "COUNT_LINK_RECOVERY_EVENTS"),
        *("COUNT_RX_SYMBOL_ERRORS", "COUNT_EFFECTIVE_ERRORS"),
    )
)
GROWING = (PCIE_REPLAYS, THERMAL_TIME, POWER_TIME, *CRC_ERRORS, *LINK_ERRORS)

DERIVED = {
    XID_COUNT: Derived(Kind.GAUGE, "XIDs within the window."),
    XID_TOTAL: Derived(Kind.COUNTER, "XIDs since the boot."),
    CLOCK_COUNT: Derived(
        Kind.GAUGE, "Readings within the window that had this clock event.", (CLOCK_REASONS,)
    ),
    CLOCK_TOTAL: Derived(Kind.COUNTER, "How often this clock event began.", (CLOCK_REASONS,)),
    HEALTH_STATUS: Derived(
        Kind.GAUGE,
        "0 passes, 10 warns and 20 fails.",
        (*GROWING, PCIE_GENERATION, PCIE_LANES, INFOROM_VALID),
    ),
    catalogue.PEERS: Derived(
        Kind.GAUGE, "Whether NVLink reaches the peer: 0 if so, else why not.", (catalogue.PEERS,)
    ),
}
