"""The fields that dcgm-exporter 4.9.0 serves under a new name and in a new unit."""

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
        f"NVLINK_BANDWIDTH_L{link}": (
            f"NVLINK_THROUGHPUT_L{link}_BYTES_PER_SECOND",
            units.BYTES_PER_SECOND_OF_KIB,
        )
        for link in range(18)
    },
}
