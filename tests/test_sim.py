"""The simulated machine is as awkward as the hardware, seen through pynvml."""

import json

import pynvml
import pytest

from gpuwarden.sim import SimError, demo
from gpuwarden.sim.machine import Machine
from rigs.agent import run


def refusal(function, *args):
    with pytest.raises(pynvml.NVMLError) as caught:
        function(*args)
    return caught.value.value


@pytest.mark.parametrize("count", range(2, 9))
def test_minors_are_a_permutation_and_never_the_identity(machine, count):
    machine.create(f"t4*{count}")
    for _ in range(count):
        minors = [gpu["minor"] for gpu in machine.describe()["gpus"]]
        assert sorted(minors) == list(range(count)) != minors
        machine.load_driver()


def test_ids_uuids_and_handles_are_reused_and_stale_handles_are_errors(node):
    node.machine.create("h100")
    gi = node.add_slice(0, "1g.10gb", 3)
    node.start()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    node.machine.remove_slice("0", 3)
    assert refusal(pynvml.nvmlDeviceGetUUID, handle) == pynvml.NVML_ERROR_INVALID_ARGUMENT
    assert node.add_slice(0, "1g.10gb+me", 3) == gi
    pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
    assert pynvml.nvmlDeviceGetUUID(handle) == uuid
    assert pynvml.nvmlDeviceGetName(handle).endswith("MIG 1g.10gb+me")
    assert pynvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, 0).id == 19
    assert refusal(pynvml.nvmlDeviceGetUtilizationRates, gpu) == pynvml.NVML_ERROR_NOT_SUPPORTED


def test_a_freed_sample_is_an_error(node):
    node.machine.create("h100")
    node.start()
    gpu, sample = pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlGpmSampleAlloc()
    pynvml.nvmlGpmSampleFree(sample)
    assert refusal(pynvml.nvmlGpmSampleGet, gpu, sample) == pynvml.NVML_ERROR_INVALID_ARGUMENT
    assert refusal(pynvml.nvmlGpmSampleFree, sample) == pynvml.NVML_ERROR_INVALID_ARGUMENT


def test_a_reset_is_refused_while_the_library_is_open_and_wipes_the_layout(node):
    node.machine.create("h100*2")
    for gpu in (0, 1):
        node.add_slice(gpu, "3g.40gb", 0)
    node.start()
    with pytest.raises(SimError, match="in use"):
        node.machine.reset("0")
    node.stop()
    node.machine.reset("0000:1a:00.0")
    gpus = node.machine.describe()["gpus"]
    assert [(gpu["resets"], len(gpu["slices"])) for gpu in gpus] == [(1, 0), (0, 1)]


def test_processes_add_up_and_end_with_the_load(node):
    node.machine.create("t4")
    node.machine.load("0", 0.25, pid=10, memory=100)
    node.machine.load("0", 0.5, pid=11, memory=200)
    node.start()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
    assert [(each.pid, each.usedGpuMemory) for each in processes] == [(10, 100), (11, 200)]
    assert pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu == 75
    node.machine.load("0", 0)
    assert pynvml.nvmlDeviceGetComputeRunningProcesses(gpu) == []


def test_show(machine):
    machine.create("a100,t4")
    machine.add_slice("0", "1g.10gb", 2)
    gpus = json.loads(run("sim", "show", "--json", GPUWARDEN_SIM=machine.folder).stdout)["gpus"]
    assert gpus[0].items() >= {"index": 0, "minor": 1, "resets": 0}.items()
    (part,) = gpus[0]["slices"]
    assert part.items() >= {"profile": "1g.10gb", "profile_id": 15, "start": 2, "size": 2}.items()
    assert part["uuid"].startswith("MIG-")
    table = run("sim", "show", GPUWARDEN_SIM=machine.folder).stdout
    assert [line.split()[:2] for line in table.splitlines()] == [
        ["0", "a100"],
        ["0:2", "1g.10gb"],
        ["1", "t4"],
    ]


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("new h101", "the models: a30"),
        ("new h100*999", "limit"),
        ("slice add 0 9g.99gb 0", "it has 1g.10gb"),
        ("slice add 0 3g.40gb 1", "it can at 0, 4"),
        ("slice add 0 1g.10gb 5", "in the way"),
        ("slice add 1 1g.10gb 0", "has no MIG"),
        ("slice rm 0 0", "no slice"),
        ("mig 0 off", "remove them first"),
        ("load 0 0.5", "0:START"),
        ("load 7 0.5", "no GPU '7'"),
        ("load 1 nan", "from 0 to 1"),
        ("load 1 1 --memory 1TiB", "15360 MiB"),
        ("load 1 1 --memory much", "2GiB"),
        ("fault 0 fire", "xid=N"),
        ("fault 0:4 lost", "whole GPU"),
    ],
)
def test_a_refused_command_is_one_line_and_changes_nothing(machine, command, hint):
    machine.create("h100,t4")
    machine.add_slice("0", "3g.40gb", 4)
    before = machine.describe()
    done = run("sim", *command.split(), GPUWARDEN_SIM=machine.folder)
    (line,) = done.stderr.splitlines()
    assert hint in line
    assert (done.returncode, machine.describe()) == (2, before)


def test_nothing_is_simulated_unasked(tmp_path):
    assert "GPUWARDEN_SIM is not set" in run("sim", "new", "t4").stderr
    assert "sim new" in run("sim", "show", GPUWARDEN_SIM=tmp_path).stderr


def test_two_machines_share_no_uuid_and_each_keeps_its_own(tmp_path):
    def uuids(name):
        gpus = Machine(tmp_path / name).describe()["gpus"]
        return {each["uuid"] for gpu in gpus for each in (gpu, *gpu["slices"])}

    def new(name, *more):
        assert run("sim", "new", "h100*2", *more, GPUWARDEN_SIM=tmp_path / name).returncode == 0
        Machine(tmp_path / name).add_slice("0", "1g.10gb", 0)
        return uuids(name)

    for name in ("demo", "other demo"):
        demo.build(Machine(tmp_path / name))
    first = new("a")
    machines = [first, new("b"), uuids("demo"), uuids("other demo")]
    assert len(set().union(*machines)) == 3 + 3 + 11 + 11
    assert new("a") == first
    assert new("a", "--seed", "7") == new("b", "--seed", "7") != first
