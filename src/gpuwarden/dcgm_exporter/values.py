"""Parses numbers, durations and addresses as Go does."""

import re
import socket

from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.dcgm_exporter.flags import FlagValue

# The longest duration that Go can hold.
MAX_MILLISECONDS = (2**63 - 1) // 10**6


def milliseconds(given: FlagValue) -> int:
    """Parse a whole number as Go does, except that 010 is ten. Raises InputError."""
    text = given.text.strip()
    try:
        number = int(text, 0 if re.search("[boxBOX]", text) else 10)
    except ValueError:
        number = 0
    if not (0 < number <= MAX_MILLISECONDS and text.isascii()):
        raise InputError(
            f"{given.origin}: {quoted(given.text)} is not a valid time; give milliseconds"
        )
    return number


def warnings_of_octal(given: FlagValue) -> list[str]:
    """Warn if Go would read the number as octal and get another value. Raises InputError."""
    text, number = given.text.strip(), milliseconds(given)
    if not re.fullmatch(r"\+?0[0-7_]+", text) or int(text, 8) == number:
        return []
    return [
        f"{given.origin}: {quoted(text)} is {number} ms here, but {int(text, 8)} ms to "
        "dcgm-exporter, which reads it as octal; remove the leading zero"
    ]


def duration_in_milliseconds(text: str, origin: str) -> str:
    """Convert a duration of the YAML file, such as 1m30s, to a flag's text. Raises InputError."""
    try:
        seconds = parse_duration(text, needs_unit=True)
        if not 0 < round(seconds * 1000) <= MAX_MILLISECONDS:
            raise InputError(f"{quoted(text)} is out of range; write 30s or 500ms")
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    return str(round(seconds * 1000))


def with_port_number(address: str) -> str:
    """Replace a service's name by its port, and a missing port by 0, as Go does."""
    host, colon, port = address.strip().rpartition(":")
    if not colon:
        return address
    try:
        return f"{host}:{socket.getservbyname(port, 'tcp')}"
    except (OSError, ValueError):
        return f"{host}:{port.removeprefix('+') or 0}"
