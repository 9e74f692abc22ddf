"""The agent against nvidia-smi, on whatever real driver is present. Both only read."""

import csv
import re
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.gpu

# A field, nvidia-smi's name for it, and how far outside nvidia-smi's readings ours may lie.
COMPARED = {
    "DCGM_FI_DEV_FB_TOTAL": ("memory.total", 1),
    "DCGM_FI_DEV_FB_USED": ("memory.used", 256),
    "DCGM_FI_DEV_FB_FREE": ("memory.free", 256),
    "DCGM_FI_DEV_GPU_TEMP": ("temperature.gpu", 3),
    "DCGM_FI_DEV_MEMORY_TEMP": ("temperature.memory", 3),
    "DCGM_FI_DEV_POWER_USAGE": ("power.draw", 30),
    "DCGM_FI_DEV_SM_CLOCK": ("clocks.sm", 150),
    "DCGM_FI_DEV_MEM_CLOCK": ("clocks.mem", 10),
    "DCGM_FI_DEV_GPU_UTIL": ("utilization.gpu", 15),
}
IDENTITY = ("index", "uuid", "name", "pci.bus_id", "driver_version", "mig.mode.current")


def smi(*args):
    return subprocess.run(
        ["nvidia-smi", *args], capture_output=True, text=True, check=True, timeout=60
    ).stdout


def query():
    columns = [*IDENTITY, *(column for column, _ in COMPARED.values())]
    text = smi(f"--query-gpu={','.join(columns)}", "--format=csv,noheader,nounits")
    return list(csv.DictReader(text.splitlines(), columns, skipinitialspace=True))


@pytest.fixture
def agent(serve):
    if not shutil.which("nvidia-smi"):
        pytest.skip("nvidia-smi is not installed")
    try:
        count = len(query())
    except subprocess.CalledProcessError as error:
        if error.returncode not in (6, 9, 12):  # no GPU, no driver, no library
            raise
        pytest.skip("nvidia-smi finds no driver or no GPU")
    agent = serve("--interval", "500ms", GPUWARDEN_SIM="")
    agent.until(
        lambda scrape: (
            len(scrape.find("gpuwarden_device_up", gi=None)) == count
            and not scrape.find("gpuwarden_profiling_state", state="warming")
        )
    )
    return agent


def test_identities_agree(agent):
    scrape = agent.scrape()
    assert scrape.value("gpuwarden_build_info", simulated="false") == 1
    for gpu in query():
        assert scrape.up(gpu["index"]) == 1
        labels = scrape.one("DCGM_FI_DEV_SM_CLOCK", gpu=gpu["index"]).labels
        names = ("gpu", "UUID", "modelName", "pci_bus_id", "DCGM_FI_DRIVER_VERSION")
        assert [labels[name] for name in names] == [gpu[column] for column in IDENTITY[:5]]


def test_slices_agree(agent):
    listed = {
        uuid: profile
        for profile, uuid in re.findall(r"MIG (?:\d+c\.)?(\S+).*UUID: (MIG-[^)]+)", smi("-L"))
    }
    ours = [each.labels for each in agent.scrape().find("gpuwarden_device_info")]
    ours = {labels["mig_uuid"]: labels["profile"] for labels in ours if "mig_uuid" in labels}
    # A GPU instance with several compute instances is listed once by us, and once each by -L.
    assert ours.items() <= listed.items()
    assert set(ours.values()) == set(listed.values())


def test_values_agree(agent):
    """The GPUs should be idle or under a steady load."""
    stamp = "gpuwarden_source_last_success_timestamp_seconds"
    rounds, scrape = [query()], agent.scrape()
    for _ in range(2):
        scrape = agent.until(lambda new, old=scrape: new.value(stamp) > old.value(stamp))
        rounds.append(query())
    compared = 0
    for readings in zip(*rounds, strict=True):
        partitioned = readings[0]["mig.mode.current"] == "Enabled"
        for name, (column, margin) in COMPARED.items():
            ours = scrape.value(name, UUID=readings[0]["uuid"], gi=None)
            if ("FB_" in name and partitioned) or not re.fullmatch(r"[\d.]+", readings[0][column]):
                assert ours is None, name
                continue
            theirs = [float(each[column]) for each in readings]
            assert ours is not None, name
            assert min(theirs) - margin <= ours <= max(theirs) + margin, (name, theirs)
            compared += 1
    assert compared


def test_profiling_works_or_is_unsupported(agent):
    scrape = agent.scrape()
    for sample in scrape.find("gpuwarden_device_share_ratio"):
        device = {"UUID": sample.labels["UUID"], "gi": sample.labels.get("GPU_I_ID")}
        assert scrape.profiling(**device) in ("active", "unsupported"), agent.log
        assert (scrape.activity(**device) is None) == (scrape.profiling(**device) == "unsupported")
    for reason in ("read_failed", "sentinel", "out_of_range"):
        assert scrape.dropped(reason) == 0, agent.log
