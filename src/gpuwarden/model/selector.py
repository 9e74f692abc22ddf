"""Which GPUs and slices are watched: dcgm-exporter's selector, and UUIDs."""

import re

from msgspec import Struct

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted, without_blanks
from gpuwarden.model.devices import UUID_DIGITS, Gpu, Slice

_RANGE = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?")
_UUID = re.compile(rf"(GPU|MIG)-({UUID_DIGITS})", re.IGNORECASE | re.ASCII)
_HIGHEST_NUMBER = 9999
_MAX_ITEMS = 1024
_FORMS = "use f, g, i, g:0,2-3, i:0-6, g+i, or whole GPU-... and MIG-... UUIDs"


class Selector(Struct, frozen=True):
    """A union of choices. `whole_gpus` come with their slices; `boards` come without."""

    all_boards: bool = False
    all_slices: bool = False
    boards: frozenset[int | str] = frozenset()
    whole_gpus: frozenset[str] = frozenset()
    slice_uuids: frozenset[str] = frozenset()
    # DCGM's numbers for GPU instances, which are not NVML's instance ids.
    slice_numbers: frozenset[int] = frozenset()

    def watches_board(self, gpu: Gpu) -> bool:
        is_named = gpu.uuid in self.boards or gpu.uuid in self.whole_gpus
        return self.all_boards or is_named or gpu.index in self.boards

    def may_watch_slices_of(self, gpu: Gpu) -> bool:
        names_slices = bool(self.slice_uuids or self.slice_numbers)
        return self.all_slices or names_slices or gpu.uuid in self.whole_gpus

    def concerns(self, gpu: Gpu) -> bool:
        """Whether the GPU has to be read at all. One without a UUID may be any that is named."""
        if not gpu.uuid and (self.whole_gpus or any(isinstance(e, str) for e in self.boards)):
            return True
        return self.watches_board(gpu) or self.may_watch_slices_of(gpu)

    def watches_slice(self, gpu: Gpu, part: Slice, number: int | None) -> bool:
        if self.all_slices or gpu.uuid in self.whole_gpus:
            return True
        return number in self.slice_numbers or not self.slice_uuids.isdisjoint(part.uuids)


EVERYTHING = Selector(all_boards=True, all_slices=True)


def parse_selector(text: str) -> Selector:
    """Parse the value of --devices. Raises InputError."""
    text = without_blanks(text)
    if text.count(",") + text.count("+") >= _MAX_ITEMS:
        raise InputError(f"the selector has over {_MAX_ITEMS} items; use ranges, such as g:0-7")
    if text == "f":
        return EVERYTHING
    everything: set[str] = set()
    numbers: dict[str, set[int]] = {"g": set(), "i": set()}
    uuids: dict[str, set[str]] = {"g": set(), "i": set(), "": set()}
    for term in text.split("+"):
        if term in ("g", "i"):
            everything.add(term)
            continue
        letter, items = (term[0], term[2:]) if term[:2] in ("g:", "i:") else ("", term)
        for item in items.split(","):
            if uuid := _UUID.fullmatch(item):
                prefix = uuid[1].upper()
                if (letter, prefix) in (("g", "MIG"), ("i", "GPU")):
                    raise InputError(f"{item} cannot follow '{letter}:'; give the UUID alone")
                uuids["i" if prefix == "MIG" else letter].add(f"{prefix}-{uuid[2].lower()}")
            elif letter and (span := _RANGE.fullmatch(item)):
                numbers[letter].update(_expand(span))
            else:
                raise InputError(f"{quoted(item or text)} is not a device selector; {_FORMS}")
    return Selector(
        all_boards="g" in everything,
        all_slices="i" in everything,
        boards=frozenset([*numbers["g"], *uuids["g"]]),
        whole_gpus=frozenset(uuids[""]),
        slice_uuids=frozenset(uuids["i"]),
        slice_numbers=frozenset(numbers["i"]),
    )


def _expand(span: re.Match[str]) -> range:
    first, last = int(span[1]), int(span[2] or span[1])
    if first > last:
        raise InputError(f"the range {span[0]} runs backwards; write {last}-{first}")
    if last > _HIGHEST_NUMBER:
        raise InputError(f"{last} is too high for a device; the limit is {_HIGHEST_NUMBER}")
    return range(first, last + 1)
