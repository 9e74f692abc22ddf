"""The fields that DCGM 4.7 and later also have under a new name and in a new unit."""

from gpuwarden.model import units

# By the classic name, the new name and its unit. Both are without DCGM_FI_DEV_.
# --names translates between these, which are in dcgm-exporter's default set.
TRANSLATED = {
    "SM_CLOCK": ("SM_CLOCK_HERTZ", units.HERTZ),
    "MEM_CLOCK": ("MEMORY_CLOCK_HERTZ", units.HERTZ),
    "TOTAL_ENERGY_CONSUMPTION": ("GPU_ENERGY_JOULES_TOTAL", units.JOULES),
    "GPU_UTIL": ("GPU_UTIL_RATIO", units.RATIO_OF_PERCENT),
    "MEM_COPY_UTIL": ("MEMORY_UTIL_RATIO", units.RATIO_OF_PERCENT),
    "ENC_UTIL": ("ENC_UTIL_RATIO", units.RATIO_OF_PERCENT),
    "DEC_UTIL": ("DEC_UTIL_RATIO", units.RATIO_OF_PERCENT),
    "FB_TOTAL": ("FB_CAPACITY_BYTES", units.BYTES),
    "FB_FREE": ("FB_FREE_BYTES", units.BYTES),
    "FB_USED": ("FB_USED_BYTES", units.BYTES),
    "FB_RESERVED": ("FB_RESERVED_BYTES", units.BYTES),
    "NVLINK_BANDWIDTH_TOTAL": ("NVLINK_THROUGHPUT_BYTES_PER_SECOND", units.BYTES_PER_SECOND_OF_KIB),
}
_THROTTLED_BY = {
    **{each: each for each in ("POWER", "THERMAL", "SYNC_BOOST", "LOW_UTIL", "RELIABILITY")},
    "BOARD_LIMIT": "LIMIT",
    "TOTAL_APP_CLOCKS": "APP",
    "TOTAL_BASE_CLOCKS": "BASE",
}
_SMOOTHING = {
    "MAX_PERCENT_TMP_FLOOR_SETTING": ("MAX_TMP_FLOOR_RATIO", units.RATIO_OF_PERCENT),
    "MIN_PERCENT_TMP_FLOOR_SETTING": ("MIN_TMP_FLOOR_RATIO", units.RATIO_OF_PERCENT),
    "HW_CIRCUITRY_PERCENT_LIFETIME_REMAINING": ("LIFETIME_REMAINING_RATIO", units.RATIO_OF_PERCENT),
    **{
        f"{whose}_{old}": (f"{whose}_{new}", unit)
        for whose in ("PROFILE", "ADMIN_OVERRIDE")
        for old, new, unit in (
            ("PERCENT_TMP_FLOOR", "TMP_FLOOR_RATIO", units.RATIO_OF_PERCENT),
            ("RAMP_DOWN_HYST_VAL", "RAMP_DOWN_HYST_SECONDS", units.SECONDS_OF_MS),
        )
    },
}
_LINK_TRAFFIC = {
    **{f"{way}_BANDWIDTH_TOTAL": way for way in ("TX", "RX")},
    **{
        f"{old}BANDWIDTH_L{link}": f"{new}_L{link}"
        for old, new in (("", "THROUGHPUT"), ("TX_", "TX"), ("RX_", "RX"))
        for link in range(18)
    },
    "THROUGHPUT_PER_LINK": "THROUGHPUT_PER_LINK",
    **{f"{way}_THROUGHPUT_PER_LINK": f"{way}_PER_LINK" for way in ("TX", "RX")},
}
# These are served only where a counters file spells the new name.
ON_REQUEST = {
    "BAR1_TOTAL": ("BAR1_CAPACITY_BYTES", units.BYTES),
    "BAR1_USED": ("BAR1_USED_BYTES", units.BYTES),
    "BAR1_FREE": ("BAR1_FREE_BYTES", units.BYTES),
    "VIDEO_CLOCK": ("VIDEO_CLOCK_HERTZ", units.HERTZ),
    "APP_SM_CLOCK": ("SM_APP_CLOCK_HERTZ", units.HERTZ),
    "APP_MEM_CLOCK": ("MEMORY_APP_CLOCK_HERTZ", units.HERTZ),
    "MAX_SM_CLOCK": ("SM_MAX_CLOCK_HERTZ", units.HERTZ),
    "MAX_MEM_CLOCK": ("MEMORY_MAX_CLOCK_HERTZ", units.HERTZ),
    "MAX_VIDEO_CLOCK": ("VIDEO_MAX_CLOCK_HERTZ", units.HERTZ),
    "FAN_SPEED": ("FAN_SPEED_RATIO", units.RATIO_OF_FAN_PERCENT),
    "C2C_MAX_BANDWIDTH": ("C2C_MAX_BANDWIDTH_BYTES_PER_SECOND", units.BYTES_PER_SECOND_OF_MB),
    "NVLINK_PPCNT_RECOVERY_TIME_BETWEEN_LAST_TWO": (
        "NVLINK_PPCNT_RECOVERY_LAST_GAP_SECONDS",
        units.SECONDS_OF_MS,
    ),
    **{
        f"{old}_VIOLATION": (f"GPU_{new}_THROTTLE_SECONDS_TOTAL", units.SECONDS_OF_NS)
        for old, new in _THROTTLED_BY.items()
    },
    **{
        f"CLOCKS_EVENT_REASON_{old}_SLOWDOWN_NS": (
            f"GPU_{new}_THROTTLE_SECONDS_TOTAL",
            units.SECONDS_OF_NS,
        )
        for old, new in (
            ("SW_THERM", "SW_THERMAL"),
            ("HW_THERM", "HW_THERMAL"),
            ("HW_POWER_BRAKE", "HW_POWER_BRAKE"),
        )
    },
    **{
        f"NVLINK_{old}": (f"NVLINK_{new}_BYTES_PER_SECOND", units.BYTES_PER_SECOND_OF_KIB)
        for old, new in _LINK_TRAFFIC.items()
    },
    **{
        f"PWR_SMOOTHING_{old}": (f"PWR_SMOOTHING_{new}", unit)
        for old, (new, unit) in _SMOOTHING.items()
    },
}
# The same, but without DCGM_FI_PROF_.
PROFILED = {
    name: (f"{name}_RATIO", units.RATIO_OF_PERCENT)
    for name in (f"{a}MEM_CACHE_{b}" for a in ("HOST", "PEER") for b in ("HIT", "MISS"))
}
