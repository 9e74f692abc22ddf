"""Asks nvidia-smi, and compares a page with its answers."""

import csv
import math
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from hardware.agent import CheckError
from hardware.page import Page

# nvidia-smi's column, our field, and how far outside nvidia-smi's readings ours may lie.
NUMBERS = {
    "memory.total": ("DCGM_FI_DEV_FB_TOTAL", 1),
    "memory.reserved": ("DCGM_FI_DEV_FB_RESERVED", 1),
    "memory.used": ("DCGM_FI_DEV_FB_USED", 64),
    "memory.free": ("DCGM_FI_DEV_FB_FREE", 64),
    "temperature.gpu": ("DCGM_FI_DEV_GPU_TEMP", 3),
    "temperature.memory": ("DCGM_FI_DEV_MEMORY_TEMP", 3),
    "power.draw": ("DCGM_FI_DEV_POWER_USAGE", 30),
    "power.limit": ("DCGM_FI_DEV_POWER_MGMT_LIMIT", 1),
    "enforced.power.limit": ("DCGM_FI_DEV_ENFORCED_POWER_LIMIT", 1),
    "clocks.sm": ("DCGM_FI_DEV_SM_CLOCK", 150),
    "clocks.mem": ("DCGM_FI_DEV_MEM_CLOCK", 10),
    "clocks.max.sm": ("DCGM_FI_DEV_MAX_SM_CLOCK", 0),
    "utilization.gpu": ("DCGM_FI_DEV_GPU_UTIL", 15),
    "utilization.memory": ("DCGM_FI_DEV_MEM_COPY_UTIL", 15),
    "fan.speed": ("DCGM_FI_DEV_FAN_SPEED", 5),
    "pcie.link.gen.current": ("DCGM_FI_DEV_PCIE_LINK_GEN", 0),
    "pcie.link.width.current": ("DCGM_FI_DEV_PCIE_LINK_WIDTH", 0),
    "ecc.errors.corrected.volatile.total": ("DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", 0),
    "ecc.errors.uncorrected.volatile.total": ("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", 0),
}
# nvidia-smi's column, and our label.
TEXTS = {
    "index": "gpu",
    "name": "modelName",
    "pci.bus_id": "pci_bus_id",
    "driver_version": "DCGM_FI_DRIVER_VERSION",
    "vbios_version": "DCGM_FI_DEV_VBIOS_VERSION",
}
_MIG_MODE = "mig.mode.current"
_SLICE = re.compile(r"MIG (\S+).*UUID: (MIG-[^)]+)")
# A compute instance that has only a part of its GPU instance, such as 1c.3g.40gb.
_PART = re.compile(r"(\d+)c\.((\d+)g\..*)")
_TIMEOUT = 60

# "gpus" has the columns of each GPU, and "slices" the name of each MIG UUID.
Reading = dict[str, Any]


class Comparison(NamedTuple):
    """One value as gpuwarden (`ours`) and nvidia-smi (`theirs`) give it."""

    device: str
    subject: str
    ours: str
    theirs: str
    agrees: bool


class NvidiaSmi:
    """Runs only `--query-gpu` and `-L`. Raises CheckError."""

    def __init__(self, program: str) -> None:
        self._program = program
        self.columns = ["uuid", _MIG_MODE, *TEXTS, *NUMBERS]
        self.unknown_columns: list[str] = []
        self._query(["uuid"])
        if not self._knows(self.columns):
            self.unknown_columns = [each for each in self.columns if not self._knows([each])]
            self.columns = [each for each in self.columns if each not in self.unknown_columns]

    def read(self) -> Reading:
        lines = self._query(self.columns).splitlines()
        return {
            "gpus": list(csv.DictReader(lines, self.columns, skipinitialspace=True)),
            "slices": {uuid: profile for profile, uuid in _SLICE.findall(self._run("-L"))},
        }

    def _knows(self, columns: list[str]) -> bool:
        try:
            self._query(columns)
        except CheckError:
            return False
        return True

    def _query(self, columns: list[str]) -> str:
        return self._run(f"--query-gpu={','.join(columns)}", "--format=csv,noheader,nounits")

    def _run(self, *args: str) -> str:
        remedy = "see that it works, or name another with --nvidia-smi"
        try:
            done = subprocess.run(
                [self._program, *args], capture_output=True, errors="replace", timeout=_TIMEOUT
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CheckError(f"cannot run {self._program}: {error}; {remedy}") from error
        if done.returncode:
            said = (done.stdout + done.stderr).strip()[:300]
            raise CheckError(f"{self._program} exited {done.returncode} ({said}); {remedy}")
        return done.stdout


def compare(page: Page, readings: Sequence[Reading]) -> Iterator[Comparison]:
    """Compare a page with nvidia-smi's readings from before and after it, if there are any."""
    if not readings:
        return
    ours = {each.labels.get("UUID") for each in page.find("gpuwarden_device_up", GPU_I_ID=None)}
    theirs = {row["uuid"] for row in readings[-1]["gpus"]}
    yield Comparison("node", "GPUs", str(len(ours)), str(len(theirs)), ours == theirs)
    yield _compare_slices(page, readings[-1]["slices"])
    for uuid in sorted(theirs):
        rows = [row for reading in readings for row in reading["gpus"] if row["uuid"] == uuid]
        yield from _compare_gpu(page, uuid, rows)


def _compare_slices(page: Page, listed: dict[str, str]) -> Comparison:
    labels = [each.labels for each in page.find("gpuwarden_device_info")]
    ours = {each["mig_uuid"]: each.get("profile", "") for each in labels if "mig_uuid" in each}
    # A GPU instance with several compute instances is listed once by us, and once each by -L.
    profiles, shares = {}, dict[str, Fraction]()
    for uuid, name in listed.items():
        part = _PART.fullmatch(name)
        profiles[uuid] = profile = part[2] if part else name
        share = Fraction(int(part[1]), int(part[3])) if part else Fraction(1)
        shares[profile] = shares.get(profile, 0) + share
    fewest = Counter({profile: math.ceil(share) for profile, share in shares.items()})
    agrees = ours.items() <= profiles.items() and Counter(ours.values()) >= fewest
    ours_text, theirs = (" ".join(sorted(each.values())) or "none" for each in (ours, listed))
    return Comparison("node", "slices", ours_text, theirs, agrees)


def _compare_gpu(page: Page, uuid: str, rows: list[dict[str, str]]) -> Iterator[Comparison]:
    row, device = rows[-1], f"GPU {rows[-1].get('index', uuid)}"
    labels = next(
        (e.labels for e in page.series if e.labels.get("UUID") == uuid and "modelName" in e.labels),
        {},
    )
    for column in filter(row.__contains__, TEXTS):
        ours = labels.get(TEXTS[column], "absent")
        agrees = ours == row[column] or (ours == "absent" and "N/A" in row[column])
        yield Comparison(device, column, ours, row[column], agrees)
    for column in filter(row.__contains__, NUMBERS):
        name, margin = NUMBERS[column]
        value = page.value(name, UUID=uuid, GPU_I_ID=None)
        numbers = [float(e[column]) for e in rows if re.fullmatch(r"\d+(\.\d+)?", e[column])]
        # A partitioned GPU has its memory on its slices. Only what they use adds up to its figure.
        is_on_slices = column.startswith("memory.") and row.get(_MIG_MODE) == "Enabled"
        if is_on_slices and column == "memory.used" and numbers and value is None:
            value, is_on_slices = sum(each.value for each in page.find(name, UUID=uuid)), False
        if not numbers or is_on_slices:
            agrees = value is None
        else:
            agrees = value is not None and min(numbers) - margin <= value <= max(numbers) + margin
        theirs = " to ".join(dict.fromkeys(each[column] for each in rows))
        yield Comparison(
            device, column, "absent" if value is None else f"{value:g}", theirs, agrees
        )
