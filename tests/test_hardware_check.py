"""`make hardware`, on the simulated machine."""

import gzip
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import pytest

from gpuwarden.sim.machine import Machine
from gpuwarden.sim.replay.recording import Call, read_recording
from hardware.calls import LoggedCall, needed_for_replay
from hardware.identifiers import Anonymizer
from hardware.measure import Measurement, Round
from hardware.page import Page, differences
from hardware.report import problems_of
from hardware.smi import compare
from rigs.agent import COMMAND, environment, is_running, wait_for

ROOT = Path(__file__).parent.parent
RUN = ROOT / "tools/hardware/run"
# The same program without the script around it, which lets the fork server start it.
MODULE = (sys.executable, "-P", "-m", "hardware")
QUICK = "--rounds 2 --interval 0.5"


def smi_in(folder):
    path = folder / "nvidia-smi"
    script = ROOT / "tests/rigs/query_smi.py"
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", str(script)])} "$@"\n')
    path.chmod(0o755)
    return path


def wheels_in(folder):
    """The packages of requirements.txt and nothing else, zipped from this environment."""
    folder = folder / "wheels" / "{}.{}".format(*sys.version_info)
    folder.mkdir(parents=True)
    for name in (ROOT / "tools/hardware/requirements.txt").read_text().splitlines()[1:]:
        with ZipFile(folder / f"{name}.whl", "w") as wheel:
            for file in metadata.files(name):
                if ".." not in file.parts and file.suffix != ".pyc":
                    wheel.write(file.locate(), file)
    return folder.parent


def run(*args, **variables):
    if args[: len(MODULE)] == MODULE:
        variables["PYTHONPATH"] = ROOT / "tools"
    return subprocess.run(
        list(map(str, args)), env=environment(**variables), capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """One run from wheels alone, in a Python that has no package: idle, then under load."""
    folder = tmp_path_factory.mktemp("hardware")
    machine = Machine(folder / "machine")
    machine.create("h100*2")
    machine.add_slice("1", "3g.40gb", 4)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "bare"], check=True)
    load = (
        f"{COMMAND} sim load 0 0.8 --pid 4000001 --memory 2GiB; {COMMAND} sim load 1:4 0.5; "
        f"""sleep 100 & echo "$! '$PYTHONPATH'" > {folder}/load; wait"""
    )
    done = run(
        *("make", "-C", ROOT, "hardware", f"LOAD={load}", f"OUT={folder}/out", "ANONYMIZE=1"),
        *(f"PYTHON={folder}/bare/bin/python", f"OPTIONS={QUICK} --nvidia-smi {smi_in(folder)}"),
        WHEELS=wheels_in(folder),
        PYTHONPATH=folder,
        PYTHONDONTWRITEBYTECODE="",  # or each process would compile the wheels again
        GPUWARDEN_SIM=machine.folder,
        # The node's own settings must not reach the agent. This one would stop it.
        GPUWARDEN_CONFIG=folder / "absent.yaml",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


def test_the_report_compares_times_and_lists_device_files(checked):
    idle, load = (checked / "out/report.txt").read_text().split("== load")
    rows = [[line.split() for line in part.splitlines()] for part in (idle, load)]
    assert ["GPU", "0", "utilization.gpu", "0", "0", "2", "of", "2"] in rows[0]
    assert ["GPU", "0", "utilization.gpu", "80", "80", "2", "of", "2"] in rows[1]
    assert ["node", "slices", "3g.40gb", "3g.40gb", "2", "of", "2"] in rows[1]
    assert "GPU 1 slice 1: profiling is active, graphics engine 0.500" in load
    assert "This nvidia-smi lacks clocks.sm." in load
    assert "of the agent: none\nDevice files of the worker: /dev/nvidia0 /dev/nvidia1\n" in idle
    (timing,) = (row for row in rows[1] if row[:1] == ["nvmlDeviceGetFieldValues"])
    assert int(timing[1]) >= 4
    assert 0 < float(timing[2]) <= float(timing[3])
    assert load.count("the recording replays to the same") == 2


def test_the_unpacked_wheels_are_removed(checked):
    assert {each.suffix for each in checked.glob("wheels/*/*")} == {".whl"}


def test_the_recording_has_both_phases(checked):
    idle, load = read_recording(checked / "out/recording.json").phases
    name = "DCGM_FI_DEV_FB_USED"
    assert [Page(each.metrics).value(name, gpu="0") for each in (idle, load)] == [0, 2048]
    assert any("4000001" in str(call.arguments) for call in load.calls)


def test_it_changes_nothing_and_ends_the_load(checked):
    gpus = Machine(checked / "machine").describe()["gpus"]
    assert [(gpu["changes"], gpu["resets"]) for gpu in gpus] == [(0, 0), (0, 0)]
    asked = (checked / "machine/smi.log").read_text().splitlines()
    assert {line.partition("=")[0] for line in asked} == {"-L", "--query-gpu"}
    pid, python_path = (checked / "load").read_text().split()
    assert not is_running(int(pid))
    assert python_path == f"'{checked}'"


def test_no_file_has_an_identifier(checked):
    gpus = Machine(checked / "machine").describe()["gpus"]
    uuids = [gpus[0]["uuid"], gpus[1]["uuid"], gpus[1]["slices"][0]["uuid"]]
    cluster = ["00010203-0405", "[0,1,2,3,4,5,6,7,"]
    secrets = [*(each[4:] for each in uuids), "165000000000", *cluster, f'"{socket.gethostname()}"']
    paths = list((checked / "out").iterdir())
    assert len(paths) == 4
    for path in paths:
        text = (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).decode()
        assert [each for each in secrets if each in text] == [], path


def test_earlier_results_are_kept(checked):
    before = (checked / "out/recording.json").read_bytes()
    done = run(RUN, "check", "--out", checked / "out", GPUWARDEN_SIM=checked / "machine")
    assert (done.returncode, "name another folder" in done.stderr) == (2, True)
    assert (checked / "out/recording.json").read_bytes() == before


def test_a_disagreement_and_a_failed_load_are_problems(machine, tmp_path):
    machine.create("t4")
    done = run(
        *(*MODULE, "check", *QUICK.split(), "--out", tmp_path / "out", "--load", "exit 3"),
        *("--nvidia-smi", smi_in(tmp_path)),
        GPUWARDEN_SIM=machine.folder,
        SMI_SAYS="fan.speed=40",
    )
    assert done.returncode == 1, done.stderr
    assert [line[9:] for line in done.stdout.splitlines() if line.startswith("PROBLEM: ")] == [
        "idle: GPU 0, fan.speed: gpuwarden says absent, nvidia-smi 40",
        "load: the load ended early, with status 3; give one that runs until it is stopped",
        "load: no GPU was seen working under the load",
        "load: GPU 0, fan.speed: gpuwarden says absent, nvidia-smi 40",
    ]
    assert machine.describe()["gpus"][0]["uuid"] in (tmp_path / "out/recording.json").read_text()


def test_a_signal_ends_the_load_and_the_agent(machine, tmp_path):
    machine.create("t4")
    load = f"echo $$ > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; exec sleep 100"
    command = [RUN, "check", *QUICK.split(), "--out", tmp_path / "out", "--load", load]
    with subprocess.Popen(command, env=environment(GPUWARDEN_SIM=machine.folder)) as process:
        wait_for((tmp_path / "pid").exists)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(process.pid, signal.SIGTERM)
    assert len(children) == 2
    assert [each for each in children if is_running(int(each))] == []


def test_without_a_driver_or_wheels_it_says_so(machine, tmp_path):
    done = run(RUN, "check", "--out", tmp_path / "out", GPUWARDEN_SIM=machine.folder)
    assert (done.returncode, "no simulated driver" in done.stderr) == (2, True)
    done = run(RUN, "check", WHEELS=tmp_path, GPUWARDEN_SIM=machine.folder)
    assert (done.returncode, "make wheels" in done.stderr) == (2, True)


def test_a_bundle_loses_its_node_and_owners(tmp_path):
    bundle = json.loads((ROOT / "tests/stored/bundle-1.json").read_text())
    uuid = bundle["status"]["gpus"][0]["uuid"]
    bundle["log"] = ["alice"]
    bundle["metrics"] += [
        f'DCGM_FI_DEV_MINE{{gpu="0",UUID="{uuid}",pod="alice",Hostname="alice"}} 7',
        'gpuwarden_owner_info{gpu="0",user="alice"} 1',
    ]
    source, target = tmp_path / "bundle.json", tmp_path / "clean.json"
    source.write_text(json.dumps(bundle))
    assert run(*MODULE, "anonymize", source, target).returncode == 0
    assert [each for each in ("alice", uuid, "1650000000000") if each in target.read_text()] == []
    (phase,) = read_recording(target).phases
    stand_in = next(e.arguments[1] for e in phase.calls if e.function == "nvmlDeviceGetUUID")
    assert Page(phase.metrics).value("DCGM_FI_DEV_MINE", UUID=stand_in) == 7
    assert "name a new file" in run(*MODULE, "anonymize", source, target).stderr


def test_a_serial_is_replaced_only_where_it_is_one():
    calls = [Call("nvmlDeviceGetSerial", ["0x7f0000001000", e, 30], 0) for e in ("1234567", "0")]
    line = 'a{s="1234567",b="91234567",h="0x7f0000001000",gpu="0"} 1234567'
    assert Anonymizer(calls, []).text(line) == line.replace('"1234567"', '"0000001"')


def test_pages_differ_by_a_value_a_label_or_a_series():
    def found(*lines, exact=True):
        recorded = Page(['DCGM_FI_A{gpu="0",modelName="x",Hostname="a"} 5'])
        return len(list(differences(recorded, Page(lines), exact=exact)))

    same = 'DCGM_FI_A{gpu="0",modelName="x",Hostname="b"} 5'
    assert found(same) == 0
    assert (found(same + "1"), found(same + "1", exact=False)) == (1, 0)
    assert found(same.replace("x", "y"), exact=False) == 1
    assert found(same, 'DCGM_FI_B{gpu="0"} 0') == 1
    assert found() == 2


def test_a_busy_gpu_whose_profile_reads_idle_is_a_problem():
    def problems(activity):
        lines = ['DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="u"} 99']
        lines += [f'DCGM_FI_PROF_GR_ENGINE_ACTIVE{{gpu="0",UUID="u"}} {activity}']
        taken = Measurement("load", [Round(Page(lines), [], [])], {"agent": []}, [])
        return list(problems_of(taken))

    assert problems(0.9) == []
    assert problems(0) == ["GPU 0 is busy, but its graphics engine reads idle"]


def test_a_recording_keeps_the_last_answer_and_every_event():
    def logged(function, arguments, code=0):
        return LoggedCall(function, arguments, code, 1.0, 0.0, hash(function), refused=False)

    power = [logged("nvmlDeviceGetPowerUsage", ["0x1", watts]) for watts in (1, 2, 3)]
    waits = [
        logged("nvmlEventSetWait_v2", [number], code) for number, code in enumerate((0, 10, 10))
    ]
    kept = [call.arguments for call in needed_for_replay(power + waits)]
    assert kept == [["0x1", 3], [0], [2]]


def test_the_load_may_clean_up_and_its_other_sessions_end_too(machine, tmp_path):
    machine.create("t4")
    (tmp_path / "launcher").write_text(
        f"""trap 'sleep 0.5; touch {tmp_path}/cleaned; exit' TERM
        setsid sleep 100 >/dev/null 2>&1 & echo $! > {tmp_path}/pid
        {COMMAND} sim load 0 0.8; wait"""
    )
    done = run(
        *(RUN, "check", *QUICK.split(), "--out", tmp_path / "out"),
        *("--load", f"sh {tmp_path}/launcher; true"),
        GPUWARDEN_SIM=machine.folder,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "cleaned").exists()
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_each_phase_replays_though_the_worker_was_replaced(machine, tmp_path):
    machine.create("t4")
    load = f"{COMMAND} sim driver load; {COMMAND} sim load 0 0.8; sleep 100"
    done = run(
        *(*MODULE, "check", *QUICK.split(), "--out", tmp_path / "out", "--load", load),
        GPUWARDEN_SIM=machine.folder,
    )
    assert done.stdout.count("the recording replays to the same") == 2, done.stdout + done.stderr
    calls = gzip.decompress((tmp_path / "out/calls.jsonl.gz").read_bytes())
    assert calls.count(b"nvmlInitWithFlags") >= 2


def test_without_loopback_it_says_so_at_once(machine, tmp_path):
    unshare = ("unshare", "--net", "--map-root-user")
    if run(*unshare, "true").returncode:
        pytest.skip("no network namespace can be made")
    machine.create("t4")
    done = run(*unshare, RUN, "check", "--out", tmp_path / "out", GPUWARDEN_SIM=machine.folder)
    assert (done.returncode, "ip link set lo up" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("ours", "listed", "agrees"),
    [
        ("1g.10gb 1g.10gb", "1g.10gb 1g.10gb", True),
        ("1g.10gb", "1g.10gb 1g.10gb", False),
        ("1g.10gb", "1g.20gb", False),
        ("3g.71gb", "1c.3g.71gb 2c.3g.71gb", True),
        ("3g.71gb", "2c.3g.71gb 2c.3g.71gb", False),
        ("3g.71gb", "", False),
    ],
)
def test_slices_are_counted(ours, listed, agrees):
    page = Page(
        f'gpuwarden_device_info{{mig_uuid="MIG-{number}",profile="{profile}"}} 1'
        for number, profile in enumerate(ours.split())
    )
    slices = {f"MIG-{number}": name for number, name in enumerate(listed.split())}
    _, found = compare(page, [{"gpus": [], "slices": slices}])
    assert found.agrees == agrees


@pytest.mark.parametrize(("used", "agrees"), [((16925, 17), True), ((16925, 16925), False)])
def test_the_memory_that_slices_use_adds_up_to_that_of_their_gpu(used, agrees):
    page = Page(f'DCGM_FI_DEV_FB_USED{{UUID="u",GPU_I_ID="{n}"}} {e}' for n, e in enumerate(used))
    row = {"uuid": "u", "mig.mode.current": "Enabled", "memory.used": "16941"}
    *_, found = compare(page, [{"gpus": [row], "slices": {}}])
    assert (found.ours, found.agrees) == (str(sum(used)), agrees)


def problems_in(*lines):
    return list(problems_of(Measurement("idle", [Round(Page(lines), [], [])], {"agent": []}, [])))


def test_a_health_issue_is_a_problem():
    line = 'gpuwarden_health_issue{gpu="0",reason="xid_48",action="reset"} 1'
    assert problems_in(line) == ["GPU 0 has the health issue xid_48, whose remedy is reset"]


@pytest.mark.parametrize(
    ("model", "count"), [("NVIDIA H100 80GB HBM3", 1), ("NVIDIA H200", 1), ("NVIDIA A100", 0)]
)
def test_a_gpu_that_nvml_can_profile_must_be_profiled(model, count):
    found = problems_in(
        'gpuwarden_profiling_state{gpu="0",UUID="u",state="unsupported"} 1',
        f'DCGM_FI_DEV_FB_TOTAL{{gpu="0",UUID="u",modelName="{model}"}} 80000',
    )
    assert found == ["GPU 0: profiling is unsupported"] * count
