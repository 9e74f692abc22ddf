"""`gpuwarden mig`."""

import itertools
import json

import pytest

from gpuwarden.base.errors import InputError
from gpuwarden.cli.mig_files import read_layouts
from gpuwarden.model.control import LayoutRequest, SliceRequest
from gpuwarden.repair.known_profiles import known_profiles
from gpuwarden.repair.layout_requests import parse_layout
from gpuwarden.repair.placing import place
from gpuwarden.sim.models import MODELS
from rigs.slurm import write

H100 = known_profiles(0x233010DE)
PARTED = """\
version: v1
mig-configs:
  off: [{devices: all, mig-enabled: false}]
  mixed:
    - {devices: all, mig-enabled: false}
    - devices: [0, 1, 9]
      device-filter: ["0x20B010DE", 0x233010DE]
      mig-enabled: true
      mig-devices: {"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1, "7g.80gb": 0}
    - {devices: [1], device-filter: "0x290110DE", mig-enabled: false}
"""


def placed(text, present=(), in_use=()):
    return ",".join(map(str, place(parse_layout(text), H100, present, in_use, 9)))


@pytest.mark.parametrize("model", ["a30", "a100", "h100", "b200"])
def test_a_layout_is_found_whenever_one_exists(model):
    """Against every way to fill the simulated GPU, slot by slot."""
    sim = MODELS[model]

    def fillings(slot):
        if slot >= sim.profiles[-1].size:
            return [()]
        here = [each for each in sim.profiles if slot in each.starts]
        return fillings(slot + 1) + [
            (e.name, *rest) for e in here for rest in fillings(slot + e.size)
        ]

    possible = {tuple(sorted(each)) for each in fillings(0) if "".join(each).count("+me") <= 1}
    names, profiles = (
        sorted(e.name for e in sim.profiles),
        known_profiles(sim.pci_device << 16 | 0x10DE),
    )
    for count in range(1, 9):
        for wanted in itertools.combinations_with_replacement(names, count):
            try:
                found = tuple(
                    sorted(
                        e.profile for e in place([*map(SliceRequest, wanted)], profiles, (), (), 9)
                    )
                )
            except InputError:
                found = None
            assert found == (wanted if wanted in possible else None)


def test_the_notation():
    assert placed("1g.10gb*2@4, 4G.40GB") == "4g.40gb@0,1g.10gb@4,1g.10gb@5"
    assert placed("1c.3g.40gb*2,2c.3g.40gb") == "1c.3g.40gb@0,2c.3g.40gb@4,1c.3g.40gb@4"
    for text, cause in {
        "1g": "is not a slice",
        "1g.10gb*0": "is not a slice",
        "1g.11gb": r"did you mean 1g.10gb.*3g.40gb \(up to 2, at 0/4\)",
        "3g.40gb@1": "do not fit",
        "4c.3g.40gb": "no compute instance",
    }.items():
        with pytest.raises(InputError, match=cause):
            placed(text)


def test_slices_in_use_are_the_first_to_be_kept():
    present = place(parse_layout("1g.10gb@0,1g.10gb@1,1g.10gb@5"), H100, (), (), 9)
    assert placed("3g.40gb,1g.10gb*2", present) == "1g.10gb@0,1g.10gb@1,3g.40gb@4"
    assert placed("3g.40gb,1g.10gb*2", present, {5}) == "3g.40gb@0,1g.10gb@4,1g.10gb@5"


def test_other_tools_files(tmp_path):
    def read(text, select=None):
        write(tmp_path / "file", text)
        return read_layouts(tmp_path / "file", select)

    gke = json.dumps({"gpupartitionSIZE": "1g.10gb", "HealthCriticalXid": [48]}, indent="\t")
    assert read(gke) == (LayoutRequest(None, True, (SliceRequest("1g.10gb", None),)),)
    assert read(PARTED, "off") == (LayoutRequest(None, False),)
    assert read(PARTED, "mixed")[1].models == ((0x20B010DE, 0), (0x233010DE, 0))
    bomb = "a: &a0 [x, x]\n" + "".join(f"b{i}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
    for text, select, cause in (
        (PARTED, None, "choose one; give --select one of off, mixed"),
        (PARTED, "mixd", "did you mean mixed"),
        (PARTED.replace("v1", "v2"), "off", "version: v1"),
        (PARTED.replace("mig-devices", "mig-device"), "mixed", "unknown field `mig-device`"),
        (PARTED.replace('": 2', '": -2'), "mixed", ">= 0"),
        (PARTED.replace('": 2', '": 0').replace('": 1', '": 0'), "mixed", "every count"),
        (PARTED.replace("0x290110DE", "0"), "mixed", "not a device-filter"),
        ('{"GPUPartitionSize": []}', None, "not a profile"),
        ("version: v1\nmig-configs: {}", None, "empty"),
        ("a: 1\na: 2", None, "line 2: 'a' is set twice"),
        *((f"a: !!{tag}", None, "YAML") for tag in ("bool x", "int ''", "timestamp x", "set [a]")),
        (PARTED.replace("0x290110DE", "B200"), "mixed", "not a device-filter"),
        ('{"GPUPartitionSize": 7}', None, "not a profile"),
        ("a: [", None, "line 1: .*correct the YAML"),
        (bomb, None, "aliases"),
        ("", None, "right file"),
    ):
        with pytest.raises(InputError, match=cause):
            read(text, select)


def test_apply_keeps_what_matches_and_touches_no_other_gpu(fast_node):
    fast_node.machine.load("0:2", 0.5, pid=4_000_002)
    agent, bystander = fast_node.serve("--interval", "1h"), fast_node.gpu(1)
    plan = fast_node.run("mig", "apply", 0, "1g.10gb*3,3g.40gb", "--dry-run").stdout.splitlines()
    assert plan[1:3] == ["  keep 1g.10gb@2", "  destroy 1c.3g.40gb@4,1c.3g.40gb@4"]
    assert fast_node.gpu()["changes"] == 0

    assert fast_node.run("mig", "apply", 0, "1g.10gb*3,3g.40gb").returncode == 0
    assert fast_node.layout() == "1g.10gb@0,1g.10gb@1,1g.10gb@2,3g.40gb@4"
    assert (fast_node.gpu()["slices"][2]["load"], fast_node.gpu(1)) == (0.5, bystander)
    assert len(agent.scrape().find("gpuwarden_device_info", gpu=0)) == 5

    changes = fast_node.gpu()["changes"]
    assert "already" in fast_node.run("mig", "apply", 0, "3g.40gb,1g.10gb*3").stdout
    assert fast_node.gpu()["changes"] == changes


def test_a_slice_that_is_owned_or_busy_is_not_destroyed_and_show_names_its_owner(fast_node):
    write(fast_node.folder / f"jobs/0.{fast_node.gpu()['slices'][0]['gi']}", "17.pbs\n")
    fast_node.machine.add_slice("0", "1g.10gb", 0, compute_instances=0)
    fast_node.variables["GPUWARDEN_HPC_JOB_MAPPING_DIR"] = fast_node.folder / "jobs"
    done = fast_node.run("mig", "clear", 0, 1)
    assert done.returncode == 1
    assert "(1g.10gb) is held by job 17.pbs" in done.stdout
    assert "PID 4000001 is using GPU 1" in done.stdout
    assert [fast_node.gpu(index)["changes"] for index in (0, 1)] == [0, 0]
    assert fast_node.run("mig", "show", 0).stdout.splitlines() == [
        "GPU 0  NVIDIA H100 80GB HBM3  MIG on",
        "   0        1        2        3        4        5        6        7",
        "  [1g.10gb] ·       [1g.10gb] ·       [             3g.40gb              ]",
        "  1g.10gb@0        no compute instance",
        "  1g.10gb@2        job 17.pbs",
        "  1c.3g.40gb@4,1c.3g.40gb@4 free",
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((0, 1, "4g.40gb*2"), "do not fit"),
        ((0, 2, "1g.10gb"), "GPU 2: there is no profile 1g.10gb"),
        ((0, 3, "1g.10gb"), "has no MIG"),
        ((0, 4, "1g.10gb"), "there is no GPU '4'"),
        (("1g.10gb",), "give GPUs and a layout"),
    ],
)
def test_a_bad_request_changes_no_gpu_not_even_its_mode(fast_node, words, cause):
    fast_node.machine.create("h100*2,a30,t4")
    done = fast_node.run("mig", "apply", *words)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert [fast_node.gpu(index)["changes"] for index in range(4)] == [0] * 4


@pytest.mark.parametrize(
    "call",
    [
        "nvmlComputeInstanceDestroy",
        "nvmlGpuInstanceDestroy",
        "nvmlDeviceCreateGpuInstanceWithPlacement",
        "nvmlGpuInstanceCreateComputeInstance",
    ],
)
def test_a_failure_is_rolled_back(fast_node, call):
    before = fast_node.setup()
    fast_node.machine.fault("0", f"fail={call}*1")
    done = fast_node.run("mig", "apply", 0, "4g.40gb,2g.20gb")
    assert (done.returncode, fast_node.setup()) == (1, before)
    assert "is not changed" in done.stderr


def test_files_modes_and_changing_minors(fast_node):
    fast_node.machine.create("h100*2,t4,a100", unstable_minors=True)
    write(fast_node.folder / "parted.yaml", PARTED)
    write(fast_node.folder / "gke.json", '{"GPUPartitionSize": "2g.10gb"}')
    fast_node.serve()
    parted = ("mig", "apply", "--file", fast_node.folder / "parted.yaml", "--select")
    assert fast_node.run(*parted, "mixed").returncode == 0
    assert fast_node.run("mig", "apply", 3, "--file", fast_node.folder / "gke.json").returncode == 0
    assert [len(fast_node.gpu(index)["slices"]) for index in range(4)] == [4, 4, 0, 3]
    assert (
        fast_node.run("mig", "clear", 0).returncode
        == fast_node.run(*parted, "off", 1, 3).returncode
        == 0
    )
    assert [(gpu["mig"], gpu["slices"]) for gpu in fast_node.machine.describe()["gpus"]] == [
        *((True, []), (False, []), (False, []), (False, []))
    ]


def test_a_mode_that_would_cost_the_slices_is_not_left_pending(fast_node):
    fast_node.machine.create("a100")
    fast_node.machine.add_slice("0", "3g.20gb", 4)
    fast_node.client("nvtop")
    assert "mig clear 0' first" in fast_node.run("mig", "clear", 0, "--mode", "off").stderr
    assert fast_node.layout() == "3g.20gb@4"
    assert "after a reset" not in fast_node.run("mig", "show").stdout


def test_compute_instances_match_however_they_are_shared_out(fast_node):
    fast_node.machine.create("h100")
    for start in (0, 4):
        fast_node.machine.add_slice("0", "3g.40gb", start, compute_instances=2)
    assert "already" in fast_node.run("mig", "apply", 0, "1c.3g.40gb*4").stdout
