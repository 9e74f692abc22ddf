"""The reading of a GPU's NVLinks: for each link that is up, a number that names its far end."""

SWITCH, UNKNOWN_END = -1, -2


def end_at(bus_id: str) -> int:
    """Return the number for the GPU that has this bus id, or UNKNOWN_END."""
    try:
        domain, bus, device = (int(part, 16) for part in bus_id.partition(".")[0].split(":"))
    except ValueError:
        return UNKNOWN_END
    return domain << 16 | bus << 8 | device
