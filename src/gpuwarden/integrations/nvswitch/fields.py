"""The fields of switches and their links, with the ids and names of DCGM's dcgm_fields.h."""

from collections.abc import Iterator

from gpuwarden.model.entities import EntityField, by_spelling
from gpuwarden.model.field import Kind

_TRAFFIC = "Unit: Mibit with NSCQ, and the ports' raw counters with NVSDM."
_DEFAULT = frozenset({780, 781, 784, 785, 856, 857, 858, 861, 862, 864, 870})


def _field(number: int, names: str, help_text: str, kind: Kind = Kind.GAUGE) -> EntityField:
    """Make a field from its names without their prefix, separated by blanks."""
    full = (each if each.startswith("SXID") else f"NVSWITCH_{each}" for each in names.split())
    spellings = tuple(f"DCGM_FI_DEV_{each}" for each in full)
    return EntityField(number, spellings, help_text, kind, number in _DEFAULT)


def _thousandth(number: int, name: str, help_text: str) -> EntityField:
    """Make a field that is another in a larger unit, and so needs no newer DCGM."""
    return _field(number, name, help_text)._replace(convert=lambda value: value / 1000)


def _numbered() -> Iterator[EntityField]:
    for number, error in enumerate(("REPLAY", "RECOVERY", "FLIT", "CRC", "ECC"), 784):
        names = f"LINK_{error}_ERRORS LINK_{error}_ERROR_TOTAL"
        word = error if error in ("CRC", "ECC") else error.capitalize()
        yield _field(number, names, f"{word} errors of the link.", Kind.COUNTER)
    for channel in range(4):
        on = f"on the link's virtual channel {channel}."
        for first, size in ((789, "low"), (793, "medium"), (797, "high"), (801, "panic")):
            name = f"LINK_LATENCY_{size.upper()}_VC{channel}"
            yield _field(first + channel, name, f"Latencies in the bin '{size}' {on}", Kind.COUNTER)
        names = f"LINK_LATENCY_COUNT_VC{channel} LINK_LATENCY_SAMPLE_VC{channel}_TOTAL"
        yield _field(805 + channel, names, f"Latencies sampled {on}", Kind.COUNTER)
    for lane in range(8):
        for first, error in ((809, "CRC"), (813, "ECC")):
            # Lanes 4 to 7 came later, and so have the ids after those of both kinds.
            number = first + lane + (4 if lane >= 4 else 0)
            names = f"LINK_{error}_ERRORS_LANE{lane} LINK_{error}_ERROR_L{lane}_TOTAL"
            yield _field(number, names, f"{error} errors on the link's lane {lane}.", Kind.COUNTER)
    for offset, part in enumerate(("domain", "bus", "device", "function")):
        yield _field(866 + offset, f"PCIE_{part.upper()}", f"PCI {part} of the switch.")
        name = f"LINK_REMOTE_PCIE_{part.upper()}"
        yield _field(872 + offset, name, f"PCI {part} of the link's other end.")


# fmt: off
BY_SPELLING = by_spelling((
    _field(701, "VOLTAGE_MVOLT", "Voltage of the switch. Unit: mV."),
    _field(702, "CURRENT_IDDQ", "The switch's IDDQ value, as the driver reports it."),
    _field(703, "CURRENT_IDDQ_REV", "The revision of the switch's IDDQ value."),
    _field(704, "CURRENT_IDDQ_DVDD", "The IDDQ value of the switch's DVDD rail."),
    _thousandth(701, "VOLTAGE_VOLTS", "Voltage of the switch. Unit: V."),
    _thousandth(702, "IDDQ_AMPS", "The switch's IDDQ value, divided by 1000."),
    _thousandth(703, "IDDQ_REV_AMPS", "The revision of the switch's IDDQ value, divided by 1000."),
    _thousandth(704, "IDDQ_DVDD_AMPS", "The IDDQ value of the DVDD rail, divided by 1000."),
    _field(705, "POWER_VDD POWER_VDD_WATTS", "Power on the switch's VDD rail. Unit: W."),
    _field(706, "POWER_DVDD POWER_DVDD_WATTS", "Power on the switch's DVDD rail. Unit: W."),
    _field(707, "POWER_HVDD POWER_HVDD_WATTS", "Power on the switch's HVDD rail. Unit: W."),
    _field(780, "LINK_THROUGHPUT_TX", f"Data that the link has sent. {_TRAFFIC}", Kind.COUNTER),
    _field(781, "LINK_THROUGHPUT_RX", f"Data that the link has received. {_TRAFFIC}", Kind.COUNTER),
    _field(782, "LINK_FATAL_ERRORS", "Code of the link's last fatal error."),
    _field(783, "LINK_NON_FATAL_ERRORS", "Code of the link's last error that was not fatal."),
    _field(856, "FATAL_ERRORS SXID_FATAL_ERROR", "The switch's last fatal SXID."),
    _field(857, "NON_FATAL_ERRORS SXID_NON_FATAL_ERROR",
           "The switch's last SXID that was not fatal."),
    _field(858, "TEMPERATURE_CURRENT TEMP_CELSIUS", "Temperature of the switch. Unit: °C."),
    _field(859, "TEMPERATURE_LIMIT_SLOWDOWN TEMP_SLOWDOWN_CELSIUS",
           "Temperature at which the switch slows down. Unit: °C."),
    _field(860, "TEMPERATURE_LIMIT_SHUTDOWN TEMP_SHUTDOWN_CELSIUS",
           "Temperature at which the switch shuts down. Unit: °C."),
    _field(861, "THROUGHPUT_TX", f"Data that the switch has sent. {_TRAFFIC}", Kind.COUNTER),
    _field(862, "THROUGHPUT_RX", f"Data that the switch has received. {_TRAFFIC}", Kind.COUNTER),
    _field(863, "PHYS_ID PHYSICAL_ID", "Physical id of the switch."),
    _field(864, "RESET_REQUIRED", "1 if the switch needs a reset."),
    _field(865, "LINK_ID", "Number of the link."),
    _field(870, "LINK_STATUS", "State of the link: -1 unknown, 0 off, 1 safe, 2 active, 3 error."),
    _field(871, "LINK_TYPE",
           "Kind of the link's other end. NSCQ: 1 GPU, 2 switch. NVSDM: 1 NIC, 2 switch, 5 GPU."),
    _field(876, "LINK_DEVICE_LINK_ID LINK_REMOTE_LINK_ID", "Number of the link at its other end."),
    _field(877, "LINK_DEVICE_LINK_SID LINK_REMOTE_LINK_SID", "Id of the link's other end.",
           Kind.LABEL),
    _field(878, "DEVICE_UUID LINK_DEVICE_UUID UUID", "Id of the switch or link.", Kind.LABEL),
    _field(898, "NAME", "The switch's description in its fabric.", Kind.LABEL),
    _field(1524, "FIRMWARE_VERSION", "Version of the switch's firmware.", Kind.LABEL),
    _field(1655, "LINK_TX_BYTES_TOTAL", "Data that the link has sent. Unit: bytes.", Kind.COUNTER),
    _field(1656, "LINK_RX_BYTES_TOTAL", "Data that the link has received. Unit: bytes.",
           Kind.COUNTER),
    _field(1695, "TX_BYTES_TOTAL", "Data that the switch has sent. Unit: bytes.", Kind.COUNTER),
    _field(1696, "RX_BYTES_TOTAL", "Data that the switch has received. Unit: bytes.", Kind.COUNTER),
    *_numbered(),
))
# fmt: on
