"""The DCGM_EXP_* families, and the fields that they are derived from."""

from gpuwarden.model import catalogue
from gpuwarden.model.counters import Counter
from gpuwarden.model.field import Kind

XID_COUNT, XID_TOTAL = "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_XID_ERRORS_TOTAL"
CLOCK_COUNT, CLOCK_TOTAL = "DCGM_EXP_CLOCK_EVENTS_COUNT", "DCGM_EXP_CLOCK_EVENTS_TOTAL"
HEALTH_STATUS, PEERS = "DCGM_EXP_GPU_HEALTH_STATUS", catalogue.PEERS

CLOCK_REASONS = "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"
RECOVERY_ACTION = "DCGM_FI_DEV_GET_GPU_RECOVERY_ACTION"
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
# The health watches judge these by how fast they grow.
GROWING = (THERMAL_TIME, POWER_TIME, *CRC_ERRORS, *LINK_ERRORS)

# The types override a counters file's. The stock files call a count within a window a counter,
# which misleads rate().
DERIVED = (
    Counter(XID_COUNT, Kind.GAUGE, "XID errors within the time window."),
    Counter(XID_TOTAL, Kind.COUNTER, "XID errors since the node booted."),
    Counter(CLOCK_COUNT, Kind.GAUGE, "Readings within the time window that had this clock event."),
    Counter(CLOCK_TOTAL, Kind.COUNTER, "Number of times that this clock event began."),
    Counter(
        HEALTH_STATUS, Kind.GAUGE, "Result of the health watch: 0 pass, 10 warning, 20 failure."
    ),
    Counter(PEERS, Kind.GAUGE, "0 if NVLink reaches the peer GPU, otherwise the reason's code."),
)
NAMES = frozenset(each.name for each in DERIVED)
FIELDS_OF = {
    CLOCK_COUNT: (CLOCK_REASONS,),
    CLOCK_TOTAL: (CLOCK_REASONS,),
    HEALTH_STATUS: (*GROWING, INFOROM_VALID),
    PEERS: (PEERS,),
}
