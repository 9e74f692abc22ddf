"""What XID codes mean."""

_MEANINGS = {
    # dcgm-exporter's text for 0, which queries filter on.
    0: "No Error",
    8: "A channel stalled",
    11: "Bad command stream",
    13: "A kernel raised an exception",
    25: "Bad command stream",
    31: "Access to a bad memory address",
    32: "Corrupt command stream",
    38: "Firmware fault",
    39: "Copy engine fault",
    40: "Copy engine fault",
    41: "Copy engine fault",
    43: "A channel was stopped after a software fault",
    44: "Fault while switching contexts",
    45: "Work was torn down after a kill or another error",
    46: "The GPU timed out",
    48: "Uncorrectable ECC error",
    62: "A microcontroller halted",
    63: "A memory row is marked for remapping",
    64: "Remapping a memory row failed",
    68: "Video decoder fault",
    69: "Illegal engine command",
    74: "NVLink fault",
    79: "The GPU is gone from the PCIe bus",
    92: "Many corrected ECC errors",
    94: "Memory error, confined to one application",
    95: "Memory error, not confined",
    109: "A context switch timed out",
    110: "Security fault",
    119: "The GSP firmware timed out",
    120: "The GSP firmware failed",
    121: "Error on the link to the CPU",
    136: "Link training failed",
    137: "NVLink access was not permitted",
    140: "Unrecovered ECC error",
    143: "The GPU failed to initialise",
    **dict.fromkeys(range(144, 151), "NVLink 5 fault"),
    154: "The driver's recovery action changed",
}


def describe_xid(code: int) -> str:
    return _MEANINGS.get(code, f"XID {code}")
