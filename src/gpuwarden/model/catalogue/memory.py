"""Memory, its errors, and faults."""

from functools import partial

from gpuwarden.model import units
from gpuwarden.model.field import Batched, Field, FieldScope, Getter, Kind, XidEvents

_bar1 = partial(Getter, "nvmlDeviceGetBAR1MemoryInfo")
_memory = partial(Getter, "nvmlDeviceGetMemoryInfo")
_SPANS = (("VOL", "since the driver was loaded"), ("AGG", "over the GPU's lifetime"))
# In NVML's order, each with DCGM's first id for either span.
_ECC_LOCATIONS = (
    ("L1", "the L1 cache", 314, 324),
    ("L2", "the L2 cache", 316, 326),
    ("DEV", "device memory", 318, 328),
    ("REG", "the register file", 320, 330),
    ("TEX", "texture memory", 322, 332),
    ("SHM", "shared memory", 334, 338),
    ("CBU", "the convergence barrier unit", 336, 340),
    ("SRM", "SRAM", 342, 344),
)

# fmt: off
FIELDS = (
    Field(90, "DCGM_FI_DEV_BAR1_TOTAL", units.MEBIBYTES, _bar1(part="bar1Total"),
          "Size of BAR1, the window through which the host maps device memory.",
          scope=FieldScope.ALLOCATABLE),
    Field(92, "DCGM_FI_DEV_BAR1_USED", units.MEBIBYTES, _bar1(part="bar1Used"),
          "Mapped part of BAR1.", scope=FieldScope.ALLOCATABLE),
    Field(93, "DCGM_FI_DEV_BAR1_FREE", units.MEBIBYTES, _bar1(part="bar1Free"),
          "Unmapped part of BAR1.", scope=FieldScope.ALLOCATABLE),
    Field(230, "DCGM_FI_DEV_XID_ERRORS", units.NUMBER, XidEvents(),
          "The last XID that the agent saw on this device, or 0 if it saw none.",
          scope=FieldScope.EVERY_DEVICE,
          renamed="DCGM_FI_DEV_XID_ERROR", other_names=("dcgm_xid_errors",)),
    Field(250, "DCGM_FI_DEV_FB_TOTAL", units.MEBIBYTES, _memory(part="total"),
          "Total device memory.", scope=FieldScope.ALLOCATABLE),
    Field(251, "DCGM_FI_DEV_FB_FREE", units.MEBIBYTES, _memory(part="free"),
          "Device memory that is free.",
          scope=FieldScope.ALLOCATABLE, other_names=("dcgm_fb_free",)),
    Field(252, "DCGM_FI_DEV_FB_USED", units.MEBIBYTES, _memory(part="used"),
          "Device memory that is in use.",
          scope=FieldScope.ALLOCATABLE, other_names=("dcgm_fb_used",)),
    Field(253, "DCGM_FI_DEV_FB_RESERVED", units.MEBIBYTES, _memory(part="reserved"),
          "Device memory that the driver and the firmware reserve.", scope=FieldScope.ALLOCATABLE),
    Field(254, "DCGM_FI_DEV_FB_USED_PERCENT", units.RATIO, _memory(part="used_ratio"),
          "Fraction of the unreserved device memory that is in use.", scope=FieldScope.ALLOCATABLE,
          renamed="DCGM_FI_DEV_FB_USED_RATIO"),
    Field(300, "DCGM_FI_DEV_ECC_CURRENT", units.FLAG, Batched((1,)),
          "1 while ECC is on.", renamed="DCGM_FI_DEV_ECC_MODE"),
    Field(301, "DCGM_FI_DEV_ECC_PENDING", units.FLAG, Batched((2,)),
          "1 if ECC will be on after the next reset."),
    Field(310, "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", units.COUNT, Batched((3,)),
          "Corrected ECC errors since the driver was loaded.", Kind.COUNTER,
          other_names=("dcgm_ecc_sbe_volatile_total",)),
    Field(311, "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", units.COUNT, Batched((4,)),
          "Uncorrectable ECC errors since the driver was loaded.", Kind.COUNTER,
          other_names=("dcgm_ecc_dbe_volatile_total",)),
    Field(312, "DCGM_FI_DEV_ECC_SBE_AGG_TOTAL", units.COUNT, Batched((5,)),
          "Corrected ECC errors over the GPU's lifetime.", Kind.COUNTER,
          other_names=("dcgm_ecc_sbe_aggregate_total",)),
    Field(313, "DCGM_FI_DEV_ECC_DBE_AGG_TOTAL", units.COUNT, Batched((6,)),
          "Uncorrectable ECC errors over the GPU's lifetime.", Kind.COUNTER,
          other_names=("dcgm_ecc_dbe_aggregate_total",)),
    *(
        Field(first_id + error_type, f"DCGM_FI_DEV_ECC_{bits}_{span}_{place}", units.COUNT,
              Getter("nvmlDeviceGetMemoryErrorCounter", (error_type, counter_type, location)),
              f"{adjective} ECC errors in {where} {when}.", Kind.COUNTER)
        for location, (place, where, *first_ids) in enumerate(_ECC_LOCATIONS)
        for counter_type, (first_id, (span, when)) in enumerate(zip(first_ids, _SPANS, strict=True))
        for error_type, bits, adjective in ((0, "SBE", "Corrected"), (1, "DBE", "Uncorrectable"))
    ),
    Field(346, "DCGM_FI_DEV_THRESHOLD_SRM", units.FLAG, Getter("nvmlDeviceGetSramEccErrorStatus"),
          "1 if SRAM errors have exceeded NVIDIA's threshold.",
          renamed="DCGM_FI_DEV_SRAM_EXCEEDED"),
    *(
        Field(number, f"DCGM_FI_DEV_BANKS_REMAP_ROWS_AVAIL_{level}", units.COUNT,
              Getter("nvmlDeviceGetRowRemapperHistogram", part=level.lower()),
              f"Memory banks with {rows} left.", renamed=f"DCGM_FI_DEV_BANK_REMAP_AVAIL_{level}")
        for number, level, rows in (
            (385, "MAX", "all their spare rows"),
            (386, "HIGH", "most of their spare rows"),
            (387, "PARTIAL", "some spare rows"),
            (388, "LOW", "few spare rows"),
            (389, "NONE", "no spare row"),
        )
    ),
    Field(390, "DCGM_FI_DEV_RETIRED_SBE", units.COUNT, Getter("nvmlDeviceGetRetiredPages", (0,)),
          "Memory pages retired after repeated corrected errors.", Kind.COUNTER,
          renamed="DCGM_FI_DEV_PAGE_RETIRED_SBE_TOTAL", other_names=("dcgm_retired_pages_sbe",)),
    Field(391, "DCGM_FI_DEV_RETIRED_DBE", units.COUNT, Batched((30,)),
          "Memory pages retired after an uncorrectable error.", Kind.COUNTER,
          renamed="DCGM_FI_DEV_PAGE_RETIRED_DBE_TOTAL", other_names=("dcgm_retired_pages_dbe",)),
    Field(392, "DCGM_FI_DEV_RETIRED_PENDING", units.FLAG, Batched((31,)),
          "1 if a memory page is waiting to be retired.",
          renamed="DCGM_FI_DEV_PAGE_RETIRED_PENDING", other_names=("dcgm_retired_pages_pending",)),
    Field(393, "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", units.COUNT, Batched((143,)),
          "Memory rows replaced by spares after uncorrectable errors.", Kind.COUNTER,
          renamed="DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL"),
    Field(394, "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", units.COUNT, Batched((142,)),
          "Memory rows replaced by spares after corrected errors.", Kind.COUNTER,
          renamed="DCGM_FI_DEV_ROW_REMAP_CORRECTABLE_TOTAL"),
    Field(395, "DCGM_FI_DEV_ROW_REMAP_FAILURE", units.FLAG, Batched((145,)),
          "1 if a memory row could not be replaced.", renamed="DCGM_FI_DEV_ROW_REMAP_FAILED"),
    Field(396, "DCGM_FI_DEV_ROW_REMAP_PENDING", units.FLAG, Batched((144,)),
          "1 if a memory row will be replaced at the next reset."),
    Field(1507, "DCGM_FI_DEV_MEMORY_UNREPAIRABLE_FLAG", units.FLAG,
          Getter("nvmlDeviceGetUnrepairableMemoryFlag_v1"),
          "1 if the memory has damage beyond repair.", renamed="DCGM_FI_DEV_MEMORY_UNREPAIRABLE"),
    Field(1523, "DCGM_FI_DEV_GET_GPU_RECOVERY_ACTION", units.NUMBER, Batched((230,)),
          "The driver's advice: 0 none, 1 reset, 2 reboot, 3 stop peer traffic, 4 drain and reset.",
          renamed="DCGM_FI_DEV_GPU_RECOVERY_ACTION"),
)
# fmt: on
