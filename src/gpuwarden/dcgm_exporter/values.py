"""Numbers, durations and addresses, as Go reads them."""

import re
import socket

from gpuwarden.agent.options import parse_duration
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.dcgm_exporter.flags import Given

# What a duration of Go can hold.
MAX_MILLISECONDS = (2**63 - 1) // 10**6
_SMALL_UNITS = re.compile(r"(?<![0-9.])([0-9]{1,19}(?:\.[0-9]{0,19})?)([nuµμ])s")


def milliseconds(given: Given) -> int:
    """Reads a flag's whole number as Go does, but 010 is ten. Raises InputError."""
    text = given.text.strip()
    try:
        number = int(text, 0 if re.search("[boxBOX]", text) else 10)
    except ValueError:
        number = 0
    if not (0 < number <= MAX_MILLISECONDS and text.isascii()):
        raise InputError(f"{given.origin}: {quoted(given.text)} is no time; give milliseconds")
    return number


def warnings_of_octal(given: Given) -> list[str]:
    """Warns where Go would read other milliseconds from a leading zero. Raises InputError."""
    text, number = given.text.strip(), milliseconds(given)
    if not re.fullmatch(r"\+?0[0-7_]+", text) or int(text, 8) == number:
        return []
    return [
        f"{given.origin}: {quoted(text)} is {number} ms here, but {int(text, 8)} ms to "
        "dcgm-exporter, which reads it as octal; remove the leading zero"
    ]


def duration_in_milliseconds(text: str, origin: str) -> str:
    """Reads a duration of the YAML file, such as 1m30s. Raises InputError."""

    def in_larger_unit(part: re.Match[str]) -> str:
        return f"{float(part[1]) / (1e6 if part[2] == 'n' else 1e3):.3f}ms"

    try:
        if not text[-1:].isalpha():
            raise InputError(f"{quoted(text)} has no unit; write 30s or 500ms")
        seconds = parse_duration(_SMALL_UNITS.sub(in_larger_unit, text.removeprefix("+")))
        if not 0 < round(seconds * 1000) <= MAX_MILLISECONDS:
            raise InputError(f"{quoted(text)} is out of range; write 30s or 500ms")
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    return str(round(seconds * 1000))


def with_port_number(address: str) -> str:
    """Go takes a service's name for the port, and no port for any free one."""
    host, colon, port = address.strip().rpartition(":")
    if not colon:
        return address
    try:
        return f"{host}:{socket.getservbyname(port, 'tcp')}"
    except (OSError, ValueError):
        return f"{host}:{port.removeprefix('+') or 0}"
