"""Compares our order under AutoDetect with the one that a real slurmd prints for made-up nodes."""

import asyncio
import os
import random
import stat
import time
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuwarden.integrations.slurm.autodetect import SeenGpu, UnknownOrderError, detected_order
from gpuwarden.integrations.slurm.conf_syntax import parse_line
from gpuwarden.integrations.slurm.configuration import gres_order
from gpuwarden.integrations.slurm.controller import Versions
from gpuwarden.integrations.slurm.programs import Programs
from gpuwarden.integrations.slurm.settings import SlurmSettings
from gpuwarden.model.addresses import Address
from gpuwarden.model.devices import Gpu, Slice
from slurm import HOME, NODE

NODES = 60
MODELS = {"a100": "NVIDIA A100-SXM4-40GB", "t4": "Tesla T4", "h100": "NVIDIA H100 80GB HBM3"}
CAP = "/dev/nvidia-caps/nvidia-cap"
SLICES = {
    135 * minor + 9 * number + 3 + file: Address(minor=minor, instance_id=number)
    for minor in range(4)
    for number in range(1, 14)
    for file in range(2)
}


def made_up_gpus(chance):
    gpus = []
    for index, minor in enumerate(chance.sample(range(4), 4)):
        kind = chance.choice(["a100", "a100", "t4", "h100"])
        count = chance.choice([0, 0, 2, 3]) if kind != "t4" else 0
        slices = [
            Slice(number, ("MIG-",), chance.choice(["1g.5gb", "2g.10gb"]), device_indexes=(place,))
            for place, number in enumerate(chance.sample(range(1, 14), count))
        ]
        gpus.append((kind, SeenGpu(Gpu(index, model=MODELS[kind], minor=minor), slices)))
    return gpus


def devices_of(gpus, *, links_slices):
    """Each device's address, short type, and the row that Slurm's NVML plugin would make."""

    def links(place, count):
        return ",".join("-1" if each == place else "0" for each in range(count))

    for kind, (gpu, slices) in gpus:
        name, file = gpu.model.lower().replace(" ", "_"), f"/dev/nvidia{gpu.minor}"
        if not slices:
            yield Address(minor=gpu.minor), kind, (name, links(gpu.index, len(gpus)), file)
        for place, part in enumerate(slices):
            cap = 135 * gpu.minor + 9 * part.instance_id + 3
            row = (
                f"{name.partition('-')[0]}_{part.profile}",
                links(place, len(slices)) if links_slices else "",
                f"{file},{CAP}{cap},{CAP}{cap + 1}",
            )
            yield SLICES[cap], part.profile, row


def made_up_configuration(chance, devices):
    """Returns the node's Gres=, and gres.conf."""
    types = sorted({kind for _, kind, _ in devices})
    types = chance.sample(types, chance.randint(1, len(types)))
    counts, lines = Counter(), []
    style = chance.choice(["no files", "no files", "files", "some files", "one capability"])
    for _, kind, (_, _, files) in devices:
        if kind not in types or (style == "some files" and counts and chance.random() < 0.3):
            continue
        counts[kind] += 1
        if style == "one capability" and "," in files:
            lines.append(f"Name=gpu Type={kind} File={files.split(',')[1]}")
        elif style != "no files":
            lines.append(
                f"Name=gpu Type={kind} {'MultipleFiles' if ',' in files else 'File'}={files}"
            )
    chance.shuffle(lines)
    typed = ",".join(f"gpu:{kind}:{count}" for kind, count in counts.items())
    return chance.choice([typed, typed, typed, f"gpu:{counts.total()}"]), lines


@pytest.fixture(scope="module")
def capability_files(daemons):
    """Make MIG's capability files in the rig's /dev, with a major that no driver has."""
    Path(CAP).parent.mkdir()
    for number in SLICES:
        os.mknod(f"{CAP}{number}", stat.S_IFCHR | 0o666, os.makedev(61, number))


@pytest.mark.usefixtures("capability_files")
@pytest.mark.parametrize("version", [(22, 5, 8), (23, 2, 7)])
def test_the_order_is_slurmds_or_unknown(slurm, version):
    """A later version differs in that its NVML plugin gives the slices no links."""
    known = 0
    for seed in range(NODES):
        chance = random.Random(seed)
        gpus = made_up_gpus(chance)
        devices = list(devices_of(gpus, links_slices=version < (23, 2, 7)))
        gres, lines = made_up_configuration(chance, devices)
        order = gres_order(NODE, list(map(parse_line, ["AutoDetect=nvml", *lines])), gres, SLICES)
        try:
            ours = detected_order([seen for _, seen in gpus], replace(order, version=version))
        except UnknownOrderError:
            continue
        by_files = {row[2]: address for address, _, row in devices}
        by_files |= {f"{CAP}{number}": address for number, address in SLICES.items()}
        listed = slurm.listed_files(gres, "\n".join(lines), [row for _, _, row in devices])
        assert ours == [by_files[files] for files in listed], (seed, gres, lines, devices)
        known += 1
    assert known >= 0.75 * NODES


def test_the_controller_tells_slurmds_version(slurm):
    programs = Programs(SlurmSettings(is_configured=True, host_root=Path("/")))
    programs.slurm_conf = HOME / "slurm.conf"
    versions = Versions(programs, time.monotonic)
    versions.want(NODE)
    asyncio.run(versions.ask_next())
    told = slurm.run("slurmd", "-V").split()[-1]
    assert versions.known == {NODE: tuple(map(int, told.split(".")))}
