"""The simulated machine's folder as a host's root: PCI devices, the driver's files and the log."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from gpuwarden.sim import SimError
from gpuwarden.sim.machine import Machine
from gpuwarden.sim.replay.recording import install
from rigs.agent import COMMAND, TIMEOUT, environment, run

FIRST, SECOND = "0000:1a:00.0", "0000:2b:00.0"


def pci(machine, address):
    return machine.folder / "sys/bus/pci/devices" / address


def driver_of(machine, address):
    link = pci(machine, address) / "driver"
    return link.resolve(strict=True).name if link.is_symlink() else None


def information(machine, address):
    path = machine.folder / "proc/driver/nvidia/gpus" / address / "information"
    if not path.parent.exists():
        return None
    pairs = (line.split(":", 1) for line in path.read_text().splitlines())
    return {key: value.strip() for key, value in pairs}


def text(machine, name):
    return (machine.folder / name).read_text()


def messages(machine):
    return [line.split(";", 1)[1] for line in text(machine, "dev/kmsg").splitlines()]


def programs(machine):
    return {path.read_text() for path in machine.folder.glob("proc/*/comm")}


def kinds(machine):
    devices = pci(machine, "").iterdir()
    return sorted(
        tuple((each / name).read_text().strip() for name in ("vendor", "class")) for each in devices
    )


def test_an_hgx_machine_has_switches_and_a_fabric_manager_and_others_do_not(machine):
    display, gpu, switch = ("0x1a03", "0x030000"), ("0x10de", "0x030200"), ("0x10de", "0x068000")
    machine.create("h100*2")
    assert kinds(machine) == [gpu] * 2 + [switch] * 4 + [display]
    assert programs(machine) == {"systemd\n", "kthreadd\n", "nv-fabricmanage\n"}
    machine.fault("node", "fabric-manager-dead")
    assert programs(machine) == {"systemd\n", "kthreadd\n"}
    machine.fault("node", "none")
    assert len(programs(machine)) == 3
    machine.create("t4")
    assert (kinds(machine), programs(machine)) == ([gpu, display], {"systemd\n", "kthreadd\n"})


def test_the_drivers_files_follow_its_loads(machine):
    def ages():
        names = ("sys/module/nvidia", "proc/driver/nvidia")
        return [time.time() - (machine.folder / name).stat().st_mtime for name in names]

    machine.create("h100*3", age=900)
    machine.fault("2", "removed")
    assert ages() == pytest.approx([900, 900], abs=60)
    machine.load_driver("570.86.10")
    assert max(ages()) < 60
    assert "  570.86.10  " in text(machine, "proc/driver/nvidia/version")
    gpu, facts = machine.describe()["gpus"][0], information(machine, FIRST)
    assert (facts["GPU UUID"], facts["Device Minor"]) == (gpu["uuid"], str(gpu["minor"]))
    assert (facts["Bus Location"], facts["GPU Excluded"]) == (FIRST, "No")
    machine.unload_driver()
    assert not (machine.folder / "proc/driver/nvidia").exists()
    assert not (machine.folder / "sys/module/nvidia").exists()
    assert driver_of(machine, FIRST) is None


@pytest.mark.parametrize(
    ("fault", "on_bus", "driver", "has_device_file", "logged", "outlives_boot"),
    [
        ("missing", True, "nvidia", True, None, False),
        ("init-failed", True, "nvidia", True, f"GPU {SECOND}: RmInitAdapter failed! (", False),
        ("off-bus", True, None, True, "has\\x0aNVRM: fallen off the bus and", False),
        ("removed", False, None, True, None, True),
        ("hidden", True, "nvidia", False, None, True),
        ("vfio", True, "vfio-pci", True, None, True),
    ],
)
def test_a_gpu_that_nvml_lacks(
    machine, fault, on_bus, driver, has_device_file, logged, outlives_boot
):
    def seen():
        device_file = machine.folder / f"dev/nvidia{machine.describe()['gpus'][1]['minor']}"
        is_listed = information(machine, SECOND) is not None
        on_bus = pci(machine, SECOND).exists()
        return on_bus, driver_of(machine, SECOND), is_listed, device_file.exists()

    machine.create("t4*3")
    healthy, faulty = seen(), (on_bus, driver, driver == "nvidia", has_device_file)
    machine.fault("1", fault)
    assert seen() == faulty
    assert logged in messages(machine)[0] if logged else not messages(machine)
    if facts := information(machine, SECOND):
        assert ("?" in facts["GPU UUID"]) == (fault == "init-failed")
    machine.reboot()
    assert seen() == (faulty if outlives_boot else healthy)
    machine.fault("1", "none")
    assert seen() == healthy


def test_a_virtual_function_is_one_more_device_that_points_to_its_gpu(machine):
    machine.create("a30")
    machine.fault("0", "virtual-function")
    assert (pci(machine, "0000:1a:00.4") / "physfn").resolve() == pci(machine, FIRST)
    assert (information(machine, "0000:1a:00.4"), bool(information(machine, FIRST))) == (None, True)
    machine.fault("0", "none")
    assert not pci(machine, "0000:1a:00.4").exists()


@pytest.mark.parametrize(
    ("device", "fault", "starts"),
    [
        ("0", "xid=13*2", ["NVRM: Xid (PCI:0000:1a:00): 13, pid=77, name=python, "] * 2),
        ("1:0", "xid=31", ["NVRM: Xid (PCI:0000:2b:00 GPU-I:01): 31, pid='<unknown>'"]),
        ("0", "logged-xid=120", ["NVRM: Xid (PCI:0000:1a:00): 120, "]),
        ("0", "unlogged-xid=48", []),
        ("0", "gsp-timeout", ["NVRM: Xid (PCI:0000:1a:00): 119, pid=77, name=python, Timeout"]),
        ("0", "fallen-off", ["NVRM: Xid (PCI:0000:1a:00): 79, ", f"NVRM: GPU {FIRST}: GPU has"]),
        ("0", "nvlink-fatal", ["NVRM: Xid (PCI:0000:1a:00): 149, NETIR_LINK_EVT Fatal XC0"]),
        ("0", "nvlink-nonfatal", ["NVRM: Xid (PCI:0000:1a:00): 149, NETIR_LINK_EVT Nonfatal XC0"]),
        (
            "0",
            "logged-recovery=2",
            [
                "NVRM: Xid (PCI:0000:1a:00): 154, GPU recovery action changed from 0x0 (None) "
                "to 0x2 (Node Reboot Required)"
            ],
        ),
        (
            "node",
            "sxid-fatal",
            [f"nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, {e}" for e in ("Fatal,", "Sev")],
        ),
        (
            "node",
            "sxid-nonfatal",
            [f"nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 12028, {e}" for e in ("Non-fat", "Sev")],
        ),
    ],
)
def test_what_the_kernel_logs(machine, device, fault, starts):
    machine.create("h100*2")
    machine.load("0", 0.5, pid=77)
    machine.add_slice("1", "3g.40gb", 0)
    machine.fault(device, fault)
    lines = zip(messages(machine), starts, strict=True)
    assert [line[: len(start)] for line, start in lines] == starts


def test_records_are_numbered_stamped_and_escaped(node):
    node.machine.create("t4", age=70)
    node.machine.log("one")
    node.now += 2.5
    node.machine.log("two\nlines \\ é")
    assert text(node.machine, "dev/kmsg").splitlines() == [
        "4,1,100000000,-;one",
        r"4,2,102500000,-;two\x0alines \x5c \xc3\xa9",
    ]
    node.now += 10
    node.machine.refresh()
    assert text(node.machine, "proc/uptime").startswith("112.50 ")


def test_a_reboot_begins_a_new_log_and_ends_the_nodes_faults(machine):
    def sim(*words):
        done = run("sim", *words, GPUWARDEN_SIM=machine.folder)
        assert done.returncode == 0, done.stderr
        return done.stdout

    sim("new", "h100*2", "--age", "5000")
    boot_id = text(machine, "proc/sys/kernel/random/boot_id")
    sim("log", "hello")
    sim("fault", "node", "library-mismatch")
    sim("fault", "all", "pcie-width=8")
    assert messages(machine) == ["hello"]
    assert [line.split()[-1] for line in sim("show").splitlines()] == [
        *["pcie-width=8"] * 2,
        "library-mismatch",
    ]
    sim("reboot")
    assert text(machine, "proc/sys/kernel/random/boot_id") != boot_id
    assert (messages(machine), machine.describe()["faults"]) == ([], [])
    assert float(text(machine, "proc/uptime").split()[0]) < 100


def test_a_refused_fault_logs_nothing(machine):
    machine.create("h100")
    machine.add_slice("0", "3g.40gb", 0)
    with pytest.raises(SimError, match="whole GPU"):
        machine.fault("0:0", "init-failed")
    assert (messages(machine), machine.describe()["gpus"][0]["faults"]) == ([], [])


def test_a_new_machine_leaves_the_files_of_others(machine):
    machine.create("h100*2")
    (foreign := pci(machine, SECOND) / "numa_node").write_text("1\n")
    machine.create("t4")
    assert list(foreign.parent.iterdir()) == [foreign]


def test_a_replay_does_not_inherit_the_host(machine):
    machine.create("h100*2")
    install(Path(__file__).parent / "stored/bundle-1.json", None, machine.folder)
    files = [each for each in machine.folder.glob("*/**/*") if not each.is_dir()]
    # The driver's list is the bundle's own.
    assert {each.name for each in files} == {"information"}
    bundle = (Path(__file__).parent / "stored/bundle-1.json").read_text()
    uuids = [re.search(r"GPU-\S+", each.read_text())[0] for each in files]
    assert sorted(uuids) == sorted(each["uuid"] for each in json.loads(bundle)["status"]["gpus"])


def test_a_machine_from_before_the_host_files_gets_them_with_its_next_change(tmp_path):
    stored = Path(__file__).parent / "stored/machine-1.json"
    shutil.copy(stored, tmp_path / "machine.json")
    machine = Machine(tmp_path)
    assert [gpu["faults"] for gpu in machine.describe()["gpus"]] == [[], ["remap-failed"]]
    machine.fault("0", "xid=62")
    assert (driver_of(machine, SECOND), len(messages(machine))) == ("nvidia", 1)


def test_nvml_does_not_start_with_a_device_file_that_is_denied(machine, tmp_path):
    machine.create("t4")
    (machine.folder / "dev/nvidia0").chmod(0)
    variables = environment(GPUWARDEN_SIM=machine.folder, GPUWARDEN_STATE_DIR=tmp_path)
    # In a user namespace of its own, even root has no right to the file.
    command = ["unshare", "--user", COMMAND, "status"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=TIMEOUT)
    assert (done.returncode, "keeps failing" in done.stdout) == (1, False)
    assert "No values" in done.stdout
