"""The link to a Grace CPU, the place in a rack, and power smoothing."""

from gpuwarden.model import units
from gpuwarden.model.field import Batched, Field, Getter, Kind


def _place(number: int, name: str, part: str, text: str, unit: units.Unit = units.NUMBER) -> Field:
    source = Getter("nvmlDeviceGetPlatformInfo", part=part, hold=300)
    kind = Kind.LABEL if unit is units.TEXT else Kind.GAUGE
    return Field(number, f"DCGM_FI_DEV_PLATFORM_{name}", unit, source, text, kind)


_PREFIX = "DCGM_FI_DEV_PWR_SMOOTHING_"
_RENAMED = {
    "APPLIED_TMP_CEIL": "APPLIED_TMP_CEIL_WATTS",
    "APPLIED_TMP_FLOOR": "APPLIED_TMP_FLOOR_WATTS",
    "MAX_NUM_PRESET_PROFILES": "MAX_PRESET_PROFILES",
}
# fmt: off
_RAMPS = (
    ("PERCENT_TMP_FLOOR", units.FRACTIONAL_PERCENT, "power floor"),
    ("RAMP_UP_RATE", units.MILLIWATTS_PER_SECOND, "rate of rising power"),
    ("RAMP_DOWN_RATE", units.MILLIWATTS_PER_SECOND, "rate of falling power"),
    ("RAMP_DOWN_HYST_VAL", units.MILLISECONDS, "wait before the power falls"),
)
# In the order of their ids, which is the same in DCGM and NVML.
_SMOOTHING = (
    ("ENABLED", units.FLAG, "1 while power smoothing is on."),
    ("PRIV_LVL", units.LEVEL, "The privilege level that changing the power smoothing needs."),
    ("IMM_RAMP_DOWN_ENABLED", units.FLAG, "1 if the power may fall at once."),
    ("APPLIED_TMP_CEIL", units.PLAIN_WATTS, "Ceiling of the module's power."),
    ("APPLIED_TMP_FLOOR", units.PLAIN_WATTS, "Floor of the module's power."),
    ("MAX_PERCENT_TMP_FLOOR_SETTING", units.FRACTIONAL_PERCENT, "Highest floor that can be set."),
    ("MIN_PERCENT_TMP_FLOOR_SETTING", units.FRACTIONAL_PERCENT, "Lowest floor that can be set."),
    ("HW_CIRCUITRY_PERCENT_LIFETIME_REMAINING", units.FRACTIONAL_PERCENT,
     "Remaining life of the circuit that smooths the power."),
    ("MAX_NUM_PRESET_PROFILES", units.COUNT, "Number of preset profiles."),
    *((f"PROFILE_{name}", unit, f"Preset profile 0's {what}.") for name, unit, what in _RAMPS),
    ("ACTIVE_PRESET_PROFILE", units.NUMBER, "The preset profile in use."),
    *((f"ADMIN_OVERRIDE_{name}", unit, f"The administrator's {what}.")
      for name, unit, what in _RAMPS),
)

FIELDS = (
    Field(285, "DCGM_FI_DEV_C2C_LINK_COUNT", units.COUNT, Batched((170,)),
          "Number of chip-to-chip links.", renamed="DCGM_FI_DEV_C2C_LINK_QUANTITY"),
    Field(286, "DCGM_FI_DEV_C2C_LINK_STATUS", units.FLAG, Batched((171,)),
          "1 while chip-to-chip link 0 is active."),
    Field(287, "DCGM_FI_DEV_C2C_MAX_BANDWIDTH", units.MEGABYTES_PER_SECOND, Batched((172,)),
          "Speed of chip-to-chip link 0."),
    Field(1400, "DCGM_FI_DEV_C2C_LINK_ERROR_INTR", units.COUNT, Batched((231,)),
          "Checksum errors on chip-to-chip link 0.", Kind.COUNTER,
          renamed="DCGM_FI_DEV_C2C_LINK_ERROR_TOTAL"),
    Field(1401, "DCGM_FI_DEV_C2C_LINK_ERROR_REPLAY", units.COUNT, Batched((232,)),
          "Replayed transmissions on chip-to-chip link 0.", Kind.COUNTER,
          renamed="DCGM_FI_DEV_C2C_LINK_REPLAY_ERROR_TOTAL"),
    Field(1402, "DCGM_FI_DEV_C2C_LINK_ERROR_REPLAY_B2B", units.COUNT, Batched((233,)),
          "Replays in direct succession on chip-to-chip link 0.", Kind.COUNTER,
          renamed="DCGM_FI_DEV_C2C_LINK_REPLAY_ERROR_B2B_TOTAL"),
    Field(1403, "DCGM_FI_DEV_C2C_LINK_POWER_STATE", units.NUMBER, Batched((234,)),
          "Power state of chip-to-chip link 0: 0 full, 1 low.",
          renamed="DCGM_FI_DEV_C2C_LINK_POWER_STATUS"),
    _place(571, "INFINIBAND_GUID", "guid", "The GPU's GUID in the NVLink fabric.", units.TEXT),
    _place(572, "CHASSIS_SERIAL_NUMBER", "serial", "Serial number of the rack.", units.TEXT),
    _place(573, "CHASSIS_SLOT_NUMBER", "slot", "The rack's slot, counting switch trays too."),
    _place(574, "TRAY_INDEX", "tray", "The rack's slot, counting compute trays only."),
    _place(575, "HOST_ID", "host", "The node's number within its tray."),
    _place(576, "PEER_TYPE", "peer_type", "NVML's code for what the GPU's NVLinks lead to."),
    _place(577, "MODULE_ID", "module", "The GPU's number within its node."),
    *(
        Field(1425 + step, _PREFIX + name, unit, Batched((251 + step,)), text,
              renamed=_PREFIX + _RENAMED[name] if name in _RENAMED else None)
        for step, (name, unit, text) in enumerate(_SMOOTHING)
    ),
)
# fmt: on
