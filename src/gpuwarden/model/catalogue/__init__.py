"""Every field that can be served. The numbers in a row's source are those of `nvml.h`."""

from msgspec.structs import replace

from gpuwarden.model import units
from gpuwarden.model.catalogue import (
    base_units,
    check_periods,
    each_link,
    identity,
    links,
    memory,
    operation,
    profiling,
    superchips,
)
from gpuwarden.model.field import Batched, Field, Getter, PerLink

GROUPS = (identity, operation, memory, links, each_link, superchips, profiling)
_CLASSIC: dict[str, Field] = {field.name: field for group in GROUPS for field in group.FIELDS}

_DEV = "DCGM_FI_DEV_"
_RESCALED = {
    prefix + classic: (prefix + current, unit)
    for prefix, rows in (
        (_DEV, base_units.TRANSLATED | base_units.ON_REQUEST),
        ("DCGM_FI_PROF_", base_units.PROFILED),
    )
    for classic, (current, unit) in rows.items()
}
_PREDECESSOR = {current: classic for classic, (current, _) in _RESCALED.items()}

FIELDS: dict[str, Field] = _CLASSIC | {
    current: replace(
        _CLASSIC[classic], id=None, name=current, unit=unit, renamed=None, other_names=()
    )
    for classic, (current, unit) in _RESCALED.items()
}
BY_SPELLING: dict[str, Field] = {
    spelling: field for field in FIELDS.values() for spelling in field.spellings
}

# No row of a counters file names it as a field. Its value is by the peer's index.
PEERS = "DCGM_EXP_P2P_STATUS"
FIELDS[PEERS] = Field(None, PEERS, units.NUMBER, Getter("nvmlDeviceGetP2PStatus", hold=300), "")
# Nor this one, which is never served. `model/nvlinks.py` describes its value.
NVLINKS = "nvlinks"
_link_states = Getter("nvmlDeviceGetNvLinkState", hold=check_periods.STATE_PERIOD)
FIELDS[NVLINKS] = Field(None, NVLINKS, units.NUMBER, _link_states, "", is_served=False)
INTERNAL = (PEERS, NVLINKS)

DEFAULT_NAMES = (
    "DCGM_FI_DRIVER_VERSION",
    "DCGM_FI_DEV_SM_CLOCK",
    "DCGM_FI_DEV_MEM_CLOCK",
    "DCGM_FI_DEV_MEMORY_TEMP",
    "DCGM_FI_DEV_GPU_TEMP",
    "DCGM_FI_DEV_POWER_USAGE",
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
    "DCGM_FI_DEV_PCIE_REPLAY_COUNTER",
    "DCGM_FI_DEV_GPU_UTIL",
    "DCGM_FI_DEV_MEM_COPY_UTIL",
    "DCGM_FI_DEV_ENC_UTIL",
    "DCGM_FI_DEV_DEC_UTIL",
    "DCGM_FI_DEV_XID_ERRORS",
    "DCGM_FI_DEV_FB_TOTAL",
    "DCGM_FI_DEV_FB_FREE",
    "DCGM_FI_DEV_FB_USED",
    "DCGM_FI_DEV_FB_RESERVED",
    "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS",
    "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS",
    "DCGM_FI_DEV_ROW_REMAP_FAILURE",
    "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL",
    "DCGM_FI_DEV_VGPU_LICENSE_STATUS",
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE",
    "DCGM_FI_PROF_DRAM_ACTIVE",
    "DCGM_FI_PROF_PCIE_TX_BYTES",
    "DCGM_FI_PROF_PCIE_RX_BYTES",
)

# The gpuwarden_* families are made of these, so they are read whatever is configured.
MEMORY_USED = "DCGM_FI_DEV_FB_USED_BYTES"
MEMORY_TOTAL = "DCGM_FI_DEV_FB_CAPACITY_BYTES"
ENERGY = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
UTILISATION = "DCGM_FI_DEV_GPU_UTIL"
ENGINE_ACTIVITY = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
SM_CLOCK = "DCGM_FI_DEV_SM_CLOCK"
ACCOUNTING = (MEMORY_USED, MEMORY_TOTAL, ENERGY, UTILISATION, ENGINE_ACTIVITY, SM_CLOCK)

# So are these, for `status` and the node page.
SERIAL = "DCGM_FI_DEV_SERIAL"
DRIVER_VERSION = "DCGM_FI_DRIVER_VERSION"
POWER = "DCGM_FI_DEV_POWER_USAGE"
POWER_LIMIT = "DCGM_FI_DEV_ENFORCED_POWER_LIMIT"
TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"
STATUS_FIELDS = (DRIVER_VERSION, POWER, POWER_LIMIT, TEMPERATURE)

LAST_XID = "DCGM_FI_DEV_XID_ERRORS"
NAME = "DCGM_FI_DEV_NAME"


def for_checks(field: Field) -> Field:
    """Adapt a field that only a health check needs, so that it is read no more often than that."""
    source = field.source
    if isinstance(source, Getter | Batched) and field.name in check_periods.PERIODS:
        source = replace(source, hold=check_periods.PERIODS[field.name])
    return replace(field, source=source, is_served=False)


def with_period(field: Field, period: float, interval: float) -> Field:
    """Adapt a field so that it is read in the last cycle before its value is `period` seconds old.

    Rates and profiling are averages over one cycle, so they stay as they are.
    """
    source = FIELDS[field.name].source
    if not isinstance(source, Getter | Batched | PerLink) or field.is_average:
        return field
    # The margin is for a cycle that comes a little late, and must not count as the next.
    hold = (int(period / interval + 1e-6) - 0.9) * interval if period >= 2 * interval else 0
    return replace(field, source=replace(source, hold=max(hold, source.hold)))


def classic_name(field: Field) -> str:
    return _PREDECESSOR.get(field.name, field.name)


def current_name(field: Field) -> str:
    """Return the name in dcgm-exporter 4.9.0. It is another field's if the unit has changed."""
    if field.name.removeprefix(_DEV) in base_units.TRANSLATED:
        return _RESCALED[field.name][0]
    return field.renamed or field.name
