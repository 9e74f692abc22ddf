"""How long a reading is kept when only a health check or `status` needs its field.

Each time is a little under a multiple of the default interval. Other fields are read each cycle.
"""

_COUNTERS = (
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS",
    "DCGM_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP_NS",
    "DCGM_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN_NS",
    "DCGM_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN_NS",
    "DCGM_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS",
    "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL",
    "DCGM_FI_DEV_PCIE_REPLAY_COUNTER",
)
# A check waits 30 s before it believes these, and so sees several readings.
_STATES = (
    "DCGM_FI_DEV_FABRIC_MANAGER_STATUS",
    "DCGM_FI_DEV_FABRIC_HEALTH_MASK",
    "DCGM_FI_DEV_FABRIC_HEALTH_SUMMARY",
    "DCGM_FI_DEV_NVLINK_COUNT_EFFECTIVE_BER_FLOAT",
    "DCGM_FI_DEV_PCIE_LINK_GEN",
    "DCGM_FI_DEV_PCIE_LINK_WIDTH",
)
_WEAR = (
    "DCGM_FI_DEV_THRESHOLD_SRM",
    "DCGM_FI_DEV_MEMORY_UNREPAIRABLE_FLAG",
    "DCGM_FI_DEV_RETIRED_SBE",
    "DCGM_FI_DEV_RETIRED_DBE",
)
_SETTINGS = ("DCGM_FI_DEV_ENFORCED_POWER_LIMIT",)
STATE_PERIOD = 14.0
PERIODS = (
    dict.fromkeys(_COUNTERS, 4.0)
    | dict.fromkeys(_STATES + _SETTINGS, STATE_PERIOD)
    | dict.fromkeys(_WEAR, 44.0)
)
