"""The fields of CPUs and their cores, with the ids and names of DCGM's dcgm_fields.h."""

from gpuwarden.model.entities import EntityField, by_spelling
from gpuwarden.model.field import Kind

BUSY, USER, NICE, SYSTEM, IRQ = SHARES = range(1100, 1105)
TEMPERATURE, WARNING_TEMPERATURE, CRITICAL_TEMPERATURE = TEMPERATURES = range(1110, 1113)
CLOCK = 1120
POWER, POWER_LIMIT, SYSIO_POWER, MODULE_POWER = POWERS = range(1130, 1134)
VENDOR, MODEL = 1140, 1141

_DEFAULT = frozenset({BUSY, TEMPERATURE, POWER, POWER_LIMIT, SYSIO_POWER, MODULE_POWER})


def _field(number: int, names: str, help_text: str, kind: Kind = Kind.GAUGE) -> EntityField:
    spellings = tuple(f"DCGM_FI_DEV_{each}" for each in names.split())
    return EntityField(number, spellings, help_text, kind, number in _DEFAULT)


# fmt: off
BY_SPELLING = by_spelling((
    _field(BUSY, "CPU_UTIL_TOTAL CPU_UTIL_RATIO",
           "Share of the time that was not idle, from 0 to 1."),
    _field(USER, "CPU_UTIL_USER CPU_UTIL_USER_RATIO",
           "Share of the time in user mode, from 0 to 1."),
    _field(NICE, "CPU_UTIL_NICE CPU_UTIL_NICE_RATIO",
           "Share of the time in user mode at low priority, from 0 to 1."),
    _field(SYSTEM, "CPU_UTIL_SYS CPU_UTIL_SYS_RATIO",
           "Share of the time in the kernel, from 0 to 1."),
    _field(IRQ, "CPU_UTIL_IRQ CPU_UTIL_IRQ_RATIO",
           "Share of the time in hardware interrupts, from 0 to 1."),
    _field(TEMPERATURE, "CPU_TEMP_CURRENT CPU_TEMP_CELSIUS", "Temperature of the CPU. Unit: °C."),
    _field(WARNING_TEMPERATURE, "CPU_TEMP_WARNING CPU_TEMP_WARNING_CELSIUS",
           "Temperature at which the CPU slows down. Unit: °C."),
    _field(CRITICAL_TEMPERATURE, "CPU_TEMP_CRITICAL CPU_TEMP_CRITICAL_CELSIUS",
           "Temperature at which the node shuts down. Unit: °C."),
    _field(CLOCK, "CPU_CLOCK_CURRENT", "Clock of the core. Unit: kHz."),
    _field(CLOCK, "CPU_CLOCK_HERTZ", "Clock of the core. Unit: Hz.")
        ._replace(convert=lambda kilohertz: kilohertz * 1000),
    _field(POWER, "CPU_POWER_UTIL_CURRENT CPU_POWER_WATTS", "Power of the CPU's cores. Unit: W."),
    _field(POWER_LIMIT, "CPU_POWER_LIMIT CPU_POWER_LIMIT_WATTS",
           "Power limit of the CPU's socket. Unit: W."),
    _field(SYSIO_POWER, "SYSIO_POWER_UTIL_CURRENT SYSIO_POWER_WATTS",
           "Power of the CPU's I/O rails. Unit: W."),
    _field(MODULE_POWER, "MODULE_POWER_UTIL_CURRENT MODULE_POWER_WATTS",
           "Power of the whole module, with any GPU on it. Unit: W."),
    _field(VENDOR, "CPU_VENDOR", "Maker of the CPU.", Kind.LABEL),
    _field(MODEL, "CPU_MODEL", "Model of the CPU.", Kind.LABEL),
))
# fmt: on
