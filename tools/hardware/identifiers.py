"""Replaces what identifies a node or a GPU, each by the same stand-in wherever it occurs."""

import re
import uuid
from collections.abc import Iterable
from typing import Any

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_UUID_BYTES = re.compile(r"uuid|guid", re.IGNORECASE)
_SERIAL_FUNCTION = re.compile(r"Serial|Hostname")
_SERIAL_LABEL = re.compile(r'\w*SERIAL\w*="([^"]+)"')
# Anything shorter, such as "N/A" or "0", identifies nothing and would match too much.
_SHORTEST_SERIAL = 6


class Anonymizer:
    """Replaces UUIDs and serial numbers. It counts its stand-ins up, so none can be traced back."""

    def __init__(self, calls: Iterable[Any], lines: Iterable[str]) -> None:
        """Learn the serial numbers from the calls, and from a page's lines."""
        serials = [text for line in lines for text in _SERIAL_LABEL.findall(line)]
        for call in calls:
            if _SERIAL_FUNCTION.search(call.function):
                serials += _texts(call.arguments)
        serials = [e for e in serials if len(e) >= _SHORTEST_SERIAL and not e.startswith("0x")]
        self._serials = {
            text: str(number).zfill(len(text))
            for number, text in enumerate(dict.fromkeys(serials), 1)
        }
        either = "|".join(map(re.escape, self._serials)) or "(?!)"
        # Not inside a longer number, nor a series' value.
        self._serial = re.compile(rf"(?<![\w.])(?<!\}} )(?:{either})(?![\w.])")
        self._uuids = {uuid.UUID(int=0): uuid.UUID(int=0)}

    def text(self, text: str) -> str:
        text = self._serial.sub(lambda found: self._serials[found[0]], text)
        return _UUID.sub(lambda found: str(self._stand_in(uuid.UUID(found[0]))), text)

    def data(self, value: Any, member: str = "") -> Any:
        """Replace the identifiers in anything that JSON can hold."""
        if isinstance(value, dict):
            return {self.text(name): self.data(each, name) for name, each in value.items()}
        if isinstance(value, list | tuple):
            is_bytes = 0 < len(value) <= 16 and all(isinstance(each, int) for each in value)
            if is_bytes and (_UUID_BYTES.search(member) or "Serial" in member):
                # A recorded array lacks its trailing zeros.
                original = uuid.UUID(bytes=bytes(e & 0xFF for e in value).ljust(16, b"\0"))
                return list(self._stand_in(original).bytes)
            return [self.data(each) for each in value]
        return self.text(value) if isinstance(value, str) else value

    def _stand_in(self, original: uuid.UUID) -> uuid.UUID:
        return self._uuids.setdefault(original, uuid.UUID(int=len(self._uuids), version=4))


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return [text for each in members for text in _texts(each)]
    return [value] if isinstance(value, str) else []
