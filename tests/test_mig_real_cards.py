"""What real cards demand of MIG layouts and of the resets that restore them."""

import itertools
import json
from pathlib import Path

import pynvml
import pytest

from gpuwarden.base.errors import InputError
from gpuwarden.driver.worker import changes
from gpuwarden.model import operations as op
from gpuwarden.model.control import SliceRequest
from gpuwarden.model.devices import Gpu
from gpuwarden.repair.known_profiles import known_profiles
from gpuwarden.repair.placing import place
from gpuwarden.sim.models import MODELS, compute_profiles
from rigs.agent import COMMAND
from rigs.slurm import write

STORED = Path(__file__).with_name("stored")


def slices(fast_node, index=0):
    keys = ("profile", "start", "compute_instances", "multiprocessors", "compute_modes")
    return [[each[key] for key in keys] for each in fast_node.gpu(index)["slices"]]


def succeeds(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wide_slices(machine):
    """Those whose compute instances are placed wider than their slice count."""
    machine.create("h100*2")
    machine.add_slice("0", "1g.20gb", 0)
    machine.add_slice("0", "1g.20gb", 2, like_mig_parted=True)
    machine.add_slice("0", "3g.40gb", 4)
    machine.add_slice("1", "7g.80gb", 0)


def test_a_reset_restores_wide_compute_instances_and_compute_modes(fast_node):
    wide_slices(fast_node.machine)
    fast_node.machine.configure("0:4", compute_mode=3)
    before = slices(fast_node, 0), slices(fast_node, 1)
    assert [each[3:] for each in before[0]] == [[[26], [0]], [[16], [0]], [[60], [3]]]
    succeeds(fast_node.run("reset", 0, 1, "--yes"))
    assert (slices(fast_node, 0), slices(fast_node, 1)) == before
    assert [fast_node.gpu(index)["resets"] for index in (0, 1)] == [1, 1]


def test_a_rollback_restores_the_compute_modes(fast_node):
    fast_node.machine.configure("0:4", compute_mode=2)
    before = slices(fast_node)
    fast_node.machine.fault("0", "fail=nvmlDeviceCreateGpuInstanceWithPlacement*1")
    assert fast_node.run("mig", "apply", 0, "7g.80gb").returncode == 1
    assert slices(fast_node) == before


def test_each_compute_instance_has_a_compute_mode_of_its_own(node):
    node.machine.create("h100")
    node.add_slice(0, "3g.40gb", 4, compute_instances=3)
    node.start()
    gpu = Gpu(0, node.machine.describe()["gpus"][0]["uuid"])
    assert not changes.perform(op.SetPartComputeMode(gpu, 4, 1, 3)).error
    assert node.machine.describe()["gpus"][0]["slices"][0]["compute_modes"] == [0, 3, 0]
    (instance,) = changes.perform(op.ReadSetup(gpu)).setup.instances
    assert [part.compute_mode for part in instance.parts] == [0, 3, 0]


def released_instance(profile, profile_id, compute_slices, start, size, part_id):
    """As the first version stores it: without the size of the compute instance's placement."""
    parts = [{"size": compute_slices, "profile_id": part_id, "start": 0}]
    keys = ("profile", "profile_id", "compute_slices", "start", "size", "parts")
    return dict(zip(keys, (profile, profile_id, compute_slices, start, size, parts), strict=True))


@pytest.mark.parametrize("file", ["repair", "health"])
@pytest.mark.parametrize(
    ("instances", "multiprocessors"),
    [
        ([("7g.80gb", 0, 7, 0, 8, 12)], [[132]]),
        (
            [
                ("1g.20gb", 15, 1, 0, 2, 9),
                ("1g.20gb", 15, 1, 2, 2, 16),
                ("3g.40gb", 9, 3, 4, 4, 14),
            ],
            [[26], [16], [60]],
        ),
    ],
)
def test_files_of_the_first_version_restore_wide_slices(
    fast_node, file, instances, multiprocessors
):
    fast_node.machine.create("h100*2")
    root, uuid = fast_node.folder / "host", fast_node.gpu()["uuid"]
    write(root / "proc/sys/kernel/random/boot_id", "first")
    write(root / "dev/kmsg", "")
    saved = json.loads((STORED / f"{file}-1.json").read_text())
    saved["boot_id"] = f"first {fast_node.machine.folder}"
    if file == "repair":
        setup, saved["repair"]["stopped_hooks"] = saved["repair"]["setups"][uuid], []
    else:
        # The stored setup serves a GPU that cannot be asked.
        setup = saved["health"]["gpus"][uuid]["setup"]
        fast_node.machine.fault("0", "fail=nvmlDeviceGetMigMode")
        fast_node.variables |= fast_node.smi(after=f"{COMMAND} sim fault 0 none")
    setup["instances"] = [released_instance(*each) for each in instances]
    write(fast_node.folder / f"state/{file}.simulated.json", json.dumps(saved))
    fast_node.machine.configure("0", persistence=False)
    agent = fast_node.serve("--host-root", root)
    if file == "health":
        succeeds(fast_node.run("reset", 0, "--yes"))
    agent.until(lambda scrape: scrape.value("gpuwarden_resets_total", result="success"))
    assert [each[:2] for each in slices(fast_node)] == [[each[0], each[3]] for each in instances]
    assert [each[3] for each in slices(fast_node)] == multiprocessors


@pytest.mark.parametrize(
    ("layout", "multiprocessors"),
    [
        ("1c.3g.40gb*3", [[16, 16, 16]]),
        ("1g.20gb@0,1c.2g.20gb*2@2,1g.10gb@4", [[26], [16, 16], [16]]),
        ("3c.7g.80gb,2c.7g.80gb,1c.7g.80gb*2", [[32, 16, 16, 60]]),
    ],
)
def test_a_1c_is_large_only_where_it_fills_its_slice(fast_node, layout, multiprocessors):
    fast_node.machine.create("h100")
    succeeds(fast_node.run("mig", "apply", 0, layout))
    assert [each[3] for each in slices(fast_node)] == multiprocessors


@pytest.mark.parametrize(
    ("model", "layout", "cause"),
    [
        ("rtxpro6000", "1g.24gb+me.all,1g.24gb", "only -me profiles fit beside 1g.24gb+me.all"),
        ("a100", "3c.4g.20gb", "4g.20gb has no compute instance of 3 slices; it has 1c, 2c, 4c"),
        ("h100", "3c.7g.80gb*2,1c.7g.80gb", "a 3c takes the room of a 4c"),
    ],
)
@pytest.mark.parametrize("mig", [False, True])
def test_a_dry_run_refuses_what_cannot_exist(fast_node, model, layout, cause, mig):
    fast_node.machine.create(model)
    fast_node.machine.set_mig("0", mig)
    done = fast_node.run("mig", "apply", 0, layout, "--dry-run")
    assert (done.returncode, cause in done.stderr) == (2, True), done.stdout + done.stderr


@pytest.mark.parametrize("model", ["a30", "a100", "h100", "b200", "rtxpro6000"])
def test_compute_instances_are_accepted_exactly_if_they_can_be_placed(model):
    """Against every way to fill each simulated slice."""
    sim = MODELS[model]
    profiles = known_profiles(sim.pci_device << 16 | 0x10DE)

    def fillings(kinds, slot):
        here = [each for each in kinds if slot in each.starts and not each.is_large]
        rests = ((e.slices, *rest) for e in here for rest in fillings(kinds, slot + e.span))
        return [*fillings(kinds, slot + 1), *rests] if slot < 8 else [()]

    for host in sim.profiles:
        possible = {tuple(sorted(each)) for each in fillings(compute_profiles(sim, host), 0)}
        for count in range(1, 8):
            for sizes in itertools.combinations_with_replacement(range(1, 8), count):
                if sum(sizes) > 8:
                    continue
                terms = [SliceRequest(f"{size}c.{host.name}", 1, 0) for size in sizes]
                try:
                    is_accepted = bool(place(terms, profiles, (), (), sim.capability[0]))
                except InputError:
                    is_accepted = False
                assert is_accepted == (sizes in possible), (host.name, sizes)


def test_an_rtx_pro_6000_has_twelve_places_for_four_slices(fast_node):
    fast_node.machine.create("rtxpro6000")
    succeeds(fast_node.run("mig", "apply", 0, "1g.24gb+me.all@0,1g.24gb-me,2g.48gb-me"))
    assert fast_node.layout() == "1g.24gb+me.all@0,1g.24gb-me@3,2g.48gb-me@6"
    assert succeeds(fast_node.run("mig", "show")).splitlines()[1:3] == [
        "   0     1     2     3     4     5     6     7     8     9     10    11",
        "  [ 1g.24gb+me.all ][   1g.24gb-me   ][            2g.48gb-me            ]",
    ]


def test_a_mode_that_waits_for_the_reboot_of_a_vm_stays_pending(fast_node):
    fast_node.machine.create("a100-vm")
    assert "a reboot" in succeeds(fast_node.run("mig", "apply", 0, "3g.20gb*2", "--dry-run"))
    for _ in range(2):
        done = fast_node.run("mig", "apply", 0, "3g.20gb*2")
        assert (done.returncode, "reboot the node" in done.stderr) == (1, True), done.stderr
        assert "gpuwarden reset" not in done.stderr
        assert (fast_node.gpu()["mig"], fast_node.gpu()["mig_pending"]) == (False, True)
    fast_node.machine.load_driver()
    succeeds(fast_node.run("mig", "apply", 0, "3g.20gb*2"))
    # Its slices are not given up for a mode that may never come.
    assert "then reboot the node" in fast_node.run("mig", "clear", 0, "--mode", "off").stderr
    assert (fast_node.layout(), fast_node.gpu()["mig_pending"]) == ("3g.20gb@0,3g.20gb@4", True)


def test_a_reset_that_a_vm_does_not_support_asks_for_a_reboot(fast_node):
    fast_node.machine.create("a100-vm")
    done = fast_node.run("reset", 0, "--yes")
    assert (done.returncode, "so reboot the node" in done.stderr) == (1, True), done.stderr
    assert "persistence" not in done.stderr


@pytest.mark.parametrize(
    ("status", "is_pending", "outcome"),
    [
        (pynvml.NVML_ERROR_RESET_REQUIRED, True, (False, True)),
        (pynvml.NVML_ERROR_IN_USE, True, (False, False)),
        (pynvml.NVML_ERROR_NOT_SUPPORTED, False, (True, False)),
    ],
)
def test_what_the_status_of_a_change_of_mode_means(node, status, is_pending, outcome):
    def set_mode(real, handle, mode, activation):
        code = real(handle, mode, activation) if is_pending else 0
        activation._obj.value = status
        return code

    node.machine.create("a100-vm")
    node.start()
    node.tap.hooks["nvmlDeviceSetMigMode"] = set_mode
    answer = changes.perform(
        op.SetMigMode(Gpu(0, node.machine.describe()["gpus"][0]["uuid"]), True)
    )
    assert (bool(answer.error), answer.needs_reboot) == outcome


@pytest.mark.parametrize("privileged", [True, False])
def test_a_slice_tells_how_many_of_its_multiprocessors_are_usable(node, privileged):
    def counts():
        node.cycle()
        parts = [each.slice for each in node.agent.snapshot.devices if each.slice]
        return sorted((each.usable_multiprocessors, each.multiprocessors) for each in parts)

    node.machine.create("h100", privileged=privileged)
    node.add_slice(0, "1g.20gb", 0, like_mig_parted=True)
    node.add_slice(0, "3g.40gb", 4, compute_instances=2)
    node.start()
    assert counts() == [(16, 26), (32, 60)]
    # The new slice has the id, the UUID and the name of the old one.
    node.machine.remove_slice("0", 0)
    node.add_slice(0, "1g.20gb", 0)
    assert counts() == [(26, 26), (32, 60)]


def test_an_undersized_slice_is_named_by_doctor_and_kept_by_apply(fast_node):
    wide_slices(fast_node.machine)
    said = " ".join(fast_node.run("doctor").stdout.split())
    assert said.count("SMs") == said.count("(1g.20gb) can use only 16 of its 26 SMs") == 1
    plan = succeeds(fast_node.run("mig", "apply", 0, "1g.20gb*2,3g.40gb"))
    assert "already" in plan
    assert "1g.20gb@2 can use only 16 of its 26 SMs" in plan
    assert fast_node.gpu()["changes"] == 0
