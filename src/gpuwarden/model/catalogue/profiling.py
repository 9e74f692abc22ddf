"""Profiling, from GPM."""

from gpuwarden.model import units
from gpuwarden.model.field import Field, FieldScope, Gpm, GpmPerLink, Kind

# NVML numbers links 0 to 17 and 18 to 35 in two runs, each link receiving first.
_LINK_RX = (*range(62, 98, 2), *range(212, 248, 2))
_LINK_TX = tuple(metric + 1 for metric in _LINK_RX)
_DIRECTIONS = (("TX", "sent", _LINK_TX), ("RX", "received", _LINK_RX))


def _activity(number: int, name: str, metric: int, event: str, renamed: str, *older: str) -> Field:
    source, text = Gpm(metric), f"Fraction of the last interval in which {event}."
    unit, scope = units.RATIO_OF_PERCENT, FieldScope.ALLOCATABLE
    return Field(number, name, unit, source, text, Kind.GAUGE, scope, renamed, older)


def _traffic(number: int, name: str, metric: int, what: str, *other_names: str) -> Field:
    unit, text = units.BYTES_PER_SECOND_OF_MIB, f"{what} in the last interval."
    return Field(number, name, unit, Gpm(metric), text, other_names=other_names)


def _cycles(number: int, name: str, metric: int, what: str) -> Field:
    return Field(number, name, units.COUNT, Gpm(metric), f"{what} since boot.", Kind.COUNTER)


# fmt: off
FIELDS = (
    _activity(1001, "DCGM_FI_PROF_GR_ENGINE_ACTIVE", 1,
              "the graphics and compute engine was active",
              "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO", "dcgm_fi_prof_gr_engine_active"),
    _activity(1002, "DCGM_FI_PROF_SM_ACTIVE", 2, "an average SM was active",
              "DCGM_FI_PROF_SM_UTIL_RATIO", "dcgm_fi_prof_sm_active"),
    Field(1003, "DCGM_FI_PROF_SM_OCCUPANCY", units.RATIO_OF_PERCENT, Gpm(3),
          "Fraction of the SMs' warp slots that were filled in the last interval.",
          scope=FieldScope.ALLOCATABLE, renamed="DCGM_FI_PROF_SM_OCCUPANCY_RATIO",
          other_names=("dcgm_fi_prof_sm_occupancy",)),
    _activity(1004, "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 5, "the tensor cores were active",
              "DCGM_FI_PROF_TENSOR_UTIL_RATIO", "dcgm_fi_prof_pipe_tensor_active"),
    _activity(1005, "DCGM_FI_PROF_DRAM_ACTIVE", 10, "device memory transferred data",
              "DCGM_FI_PROF_DRAM_UTIL_RATIO", "dcgm_fi_prof_dram_active"),
    _activity(1006, "DCGM_FI_PROF_PIPE_FP64_ACTIVE", 11,
              "the FP64 units were active", "DCGM_FI_PROF_FP64_UTIL_RATIO"),
    _activity(1007, "DCGM_FI_PROF_PIPE_FP32_ACTIVE", 12,
              "the FP32 units were active", "DCGM_FI_PROF_FP32_UTIL_RATIO"),
    _activity(1008, "DCGM_FI_PROF_PIPE_FP16_ACTIVE", 13,
              "the FP16 units were active", "DCGM_FI_PROF_FP16_UTIL_RATIO"),
    _traffic(1009, "DCGM_FI_PROF_PCIE_TX_BYTES", 20, "Traffic sent over PCIe",
             "DCGM_FI_PROF_PCIE_TX_BYTES_PER_SECOND", "dcgm_fi_prof_pcie_tx_bytes"),
    _traffic(1010, "DCGM_FI_PROF_PCIE_RX_BYTES", 21, "Traffic received over PCIe",
             "DCGM_FI_PROF_PCIE_RX_BYTES_PER_SECOND", "dcgm_fi_prof_pcie_rx_bytes"),
    _traffic(1011, "DCGM_FI_PROF_NVLINK_TX_BYTES", 61, "Traffic sent over NVLink",
             "DCGM_FI_PROF_NVLINK_TX_BYTES_PER_SECOND"),
    _traffic(1012, "DCGM_FI_PROF_NVLINK_RX_BYTES", 60, "Traffic received over NVLink",
             "DCGM_FI_PROF_NVLINK_RX_BYTES_PER_SECOND"),
    _activity(1013, "DCGM_FI_PROF_PIPE_TENSOR_IMMA_ACTIVE", 9,
              "the tensor cores worked on integers", "DCGM_FI_PROF_IMMA_UTIL_RATIO"),
    _activity(1014, "DCGM_FI_PROF_PIPE_TENSOR_HMMA_ACTIVE", 7,
              "tensor cores worked in half precision", "DCGM_FI_PROF_HMMA_UTIL_RATIO"),
    _activity(1015, "DCGM_FI_PROF_PIPE_TENSOR_DFMA_ACTIVE", 6,
              "tensor cores worked in double precision", "DCGM_FI_PROF_DFMA_UTIL_RATIO"),
    _activity(1016, "DCGM_FI_PROF_PIPE_INT_ACTIVE", 4,
              "the integer units were active", "DCGM_FI_PROF_INT_UTIL_RATIO"),
    *(
        Field(first_id + number, f"DCGM_FI_PROF_{engine}{number}_ACTIVE", units.RATIO_OF_PERCENT,
              Gpm(first_metric + number),
              f"Fraction of the last interval in which {title} {number} was active.",
              renamed=f"DCGM_FI_PROF_{engine}_UTIL_{number}_RATIO")
        for engine, title, count, first_id, first_metric in (
            ("NVDEC", "video decoder", 8, 1017, 30),
            ("NVJPG", "JPEG decoder", 8, 1025, 40),
            ("NVOFA", "optical-flow engine", 2, 1033, 50),
        )
        for number in range(count)
    ),
    *(
        _traffic(1040 + 2 * link + offset, f"DCGM_FI_PROF_NVLINK_L{link}_{direction}_BYTES",
                 metrics[link], f"Traffic {verb} over NVLink {link}")
        for link in range(18)
        for offset, (direction, verb, metrics) in enumerate(_DIRECTIONS)
    ),
    _traffic(1076, "DCGM_FI_PROF_C2C_TX_ALL_BYTES", 100,
             "Traffic sent over the chip-to-chip link", "DCGM_FI_PROF_C2C_TX_BYTES_PER_SECOND"),
    _traffic(1077, "DCGM_FI_PROF_C2C_TX_DATA_BYTES", 102,
             "Payload sent over the chip-to-chip link",
             "DCGM_FI_PROF_C2C_TX_DATA_BYTES_PER_SECOND"),
    _traffic(1078, "DCGM_FI_PROF_C2C_RX_ALL_BYTES", 101,
             "Traffic received over the chip-to-chip link", "DCGM_FI_PROF_C2C_RX_BYTES_PER_SECOND"),
    _traffic(1079, "DCGM_FI_PROF_C2C_RX_DATA_BYTES", 103,
             "Payload received over the chip-to-chip link",
             "DCGM_FI_PROF_C2C_RX_DATA_BYTES_PER_SECOND"),
    Field(1080, "DCGM_FI_PROF_HOSTMEM_CACHE_HIT", units.PERCENT, Gpm(160),
          "Accesses to host memory that hit the cache in the last interval."),
    Field(1081, "DCGM_FI_PROF_HOSTMEM_CACHE_MISS", units.PERCENT, Gpm(161),
          "Accesses to host memory that missed the cache in the last interval."),
    Field(1082, "DCGM_FI_PROF_PEERMEM_CACHE_HIT", units.PERCENT, Gpm(162),
          "Accesses to a peer's memory that hit the cache in the last interval."),
    Field(1083, "DCGM_FI_PROF_PEERMEM_CACHE_MISS", units.PERCENT, Gpm(163),
          "Accesses to a peer's memory that missed the cache in the last interval."),
    _cycles(1084, "DCGM_FI_PROF_SM_CYCLES_ELAPSED_TOTAL", 248, "SM cycles"),
    _cycles(1085, "DCGM_FI_PROF_SM_CYCLES_ACTIVE_TOTAL", 249, "Active SM cycles"),
    _cycles(1086, "DCGM_FI_PROF_MMA_CYCLES_ACTIVE_TOTAL", 250, "Cycles of any tensor work"),
    _cycles(1087, "DCGM_FI_PROF_DMMA_CYCLES_ACTIVE_TOTAL", 251, "Cycles of DMMA tensor work"),
    _cycles(1088, "DCGM_FI_PROF_HMMA_CYCLES_ACTIVE_TOTAL", 252, "Cycles of HMMA tensor work"),
    _cycles(1089, "DCGM_FI_PROF_IMMA_CYCLES_ACTIVE_TOTAL", 253, "Cycles of IMMA tensor work"),
    _cycles(1090, "DCGM_FI_PROF_DFMA_CYCLES_ACTIVE_TOTAL", 254, "Cycles of DFMA tensor work"),
    Field(1091, "DCGM_FI_PROF_PCIE_TX_BYTES_TOTAL", units.BYTES, Gpm(255),
          "Traffic sent over PCIe since boot.", Kind.COUNTER),
    Field(1092, "DCGM_FI_PROF_PCIE_RX_BYTES_TOTAL", units.BYTES, Gpm(256),
          "Traffic received over PCIe since boot.", Kind.COUNTER),
    _cycles(1093, "DCGM_FI_PROF_INT_CYCLES_ACTIVE_TOTAL", 257, "Cycles of integer work"),
    _cycles(1094, "DCGM_FI_PROF_FP64_CYCLES_ACTIVE_TOTAL", 258, "Cycles of FP64 work"),
    _cycles(1095, "DCGM_FI_PROF_FP32_CYCLES_ACTIVE_TOTAL", 259, "Cycles of FP32 work"),
    _cycles(1096, "DCGM_FI_PROF_FP16_CYCLES_ACTIVE_TOTAL", 260, "Cycles of FP16 work"),
    Field(1532, "DCGM_FI_PROF_NVLINK_TX_BYTES_PER_LINK", units.BYTES_PER_SECOND_OF_MIB,
          GpmPerLink(_LINK_TX),
          "Traffic sent in the last interval, with a series for each NVLink."),
    Field(1533, "DCGM_FI_PROF_NVLINK_RX_BYTES_PER_LINK", units.BYTES_PER_SECOND_OF_MIB,
          GpmPerLink(_LINK_RX),
          "Traffic received in the last interval, with a series for each NVLink."),
)
# fmt: on
