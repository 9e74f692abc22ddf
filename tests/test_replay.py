"""Recorded calls beneath pynvml: the recorder, the replaying library and `sim replay`."""

import ctypes
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pynvml
import pytest

from gpuwarden.driver.protocol import ReadConfig
from gpuwarden.driver.worker.__main__ import Worker
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.driver.worker.recorder import CallsByThread, Recorder, trace_calls
from gpuwarden.model.selector import parse_selector
from gpuwarden.sim import SimError
from gpuwarden.sim.replay import recording
from gpuwarden.sim.replay.library import ReplayLibrary
from gpuwarden.sim.replay.recording import install, read_recording
from hardware.agent import replay
from rigs.agent import run
from rigs.scrape import Scrape

# Version 0.1.0 wrote it, on two simulated H100s.
RELEASED = Path(__file__).parent / "stored/bundle-1.json"
GPU = "0x7000"


@pytest.fixture
def replaying(tmp_path, monkeypatch):
    """Puts calls, as (function, arguments, code[, time]), beneath pynvml. Returns GPU 0."""

    def start(*calls, clock=lambda: 0.0):
        calls = [("nvmlDeviceGetHandleByIndex_v2", [0, GPU], 0), *calls]
        phase = recording.Phase("idle", [recording.Call(*each) for each in calls])
        (tmp_path / "r.json").write_bytes(msgspec.json.encode(recording.Recording(phases=[phase])))
        install(tmp_path / "r.json", None, tmp_path / "machine")
        monkeypatch.setattr(pynvml, "nvmlLib", ReplayLibrary(tmp_path / "machine", clock))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return pynvml.nvmlDeviceGetHandleByIndex(0)

    return start


def code_of(function, *args):
    with pytest.raises(pynvml.NVMLError) as raised:
        function(*args)
    return raised.value.value


def test_the_last_answer_to_each_question_counts_in_any_order(replaying):
    clock = "nvmlDeviceGetClockInfo"
    gpu = replaying((clock, [GPU, 1, 345], 0), (clock, [GPU, 2, 9], 0), (clock, [GPU, 1, 1980], 0))
    assert [pynvml.nvmlDeviceGetClockInfo(gpu, each) for each in (2, 1, 1, 2)] == [9, 1980, 1980, 9]
    assert code_of(pynvml.nvmlDeviceGetClockInfo, gpu, 0) == pynvml.NVML_ERROR_NOT_SUPPORTED


def test_what_was_never_recorded_is_unsupported_and_never_zero(replaying):
    temperature = {"version": 1, "sensorType": 1, "temperature": 40}
    gpu = replaying(
        ("nvmlDeviceGetTemperatureV", [GPU, temperature], 0),
        ("nvmlDeviceGetUtilizationRates", [GPU, {"gpu": 5}], 0),
    )
    assert code_of(pynvml.nvmlDeviceGetPowerUsage, gpu) == pynvml.NVML_ERROR_NOT_SUPPORTED
    assert code_of(pynvml.nvmlDeviceSetComputeMode, gpu, 3) == pynvml.NVML_ERROR_NOT_SUPPORTED
    assert code_of(pynvml.nvmlDeviceGetTemperatureV, gpu, 0) == pynvml.NVML_ERROR_NOT_SUPPORTED
    assert pynvml.nvmlDeviceGetTemperatureV(gpu, 1) == 40
    mismatch = pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH
    assert code_of(pynvml.nvmlDeviceGetUtilizationRates, gpu) == mismatch
    assert (
        code_of(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, 0) == pynvml.NVML_ERROR_NOT_FOUND
    )


def test_an_old_driver_lacks_the_same_functions(replaying):
    gpu = replaying(
        ("nvmlDeviceGetMemoryInfo", [GPU, {"total": 3, "free": 2, "used": 1}], 0),
        ("nvmlDeviceGetFanSpeed", [], 13),
    )
    missing = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    assert code_of(pynvml.nvmlDeviceGetMemoryInfo, gpu, pynvml.nvmlMemory_v2) == missing
    assert code_of(pynvml.nvmlDeviceGetFanSpeed, gpu) == missing
    assert pynvml.nvmlDeviceGetMemoryInfo(gpu).used == 1


def test_a_list_is_given_however_it_is_asked_for(replaying):
    process = {"usedGpuMemory": 7, "gpuInstanceId": 0, "computeInstanceId": 0}
    listed = [{"pid": pid, **process} for pid in range(1, 41)]
    name = "nvmlDeviceGetComputeRunningProcesses_v3"
    gpu = replaying((name, [GPU, 40, listed], 0), (name, [GPU, 40, []], 7))
    assert [each.pid for each in getattr(pynvml, name)(gpu)] == list(range(1, 41))
    count, room = ctypes.c_uint(2), (pynvml.c_nvmlProcessInfo_v3_t * 2)()
    assert (getattr(pynvml.nvmlLib, name)(gpu, ctypes.byref(count), room), count.value) == (7, 40)


def test_a_batch_is_answered_item_by_item_and_traffic_keeps_its_pace(replaying):
    def batch(at, values):
        common = {"scopeId": 0, "valueType": 3, "nvmlReturn": 0}
        items = [{"fieldId": k, "value": {"ullVal": v}, **common} for k, v in values.items()]
        return "nvmlDeviceGetFieldValues", [GPU, len(items), items], 0, at

    now = [0.0]
    batches = batch(10.0, {83: 1, 138: 100, 82: 50}), batch(12.0, {138: 700, 83: 9})
    gpu = replaying(*batches, clock=lambda: now[0])
    now[0] = 10.0
    *known, unknown = pynvml.nvmlDeviceGetFieldValues(gpu, [82, 83, 138, 186])
    assert [each.value.ullVal for each in known] == [50, 9, 700 + 10 * 300]
    assert unknown.nvmlReturn == pynvml.NVML_ERROR_NOT_SUPPORTED


def test_a_slice_stays_one_device_under_changing_handles(replaying):
    lookup = "nvmlDeviceGetMigDeviceHandleByIndex"
    gpu = replaying(
        *((lookup, [GPU, 0, "0x1"], 0), ("nvmlDeviceGetName", ["0x1", "slice", 96], 0)),
        *((lookup, [GPU, 0, "0x2"], 0), ("nvmlDeviceGetGpuInstanceId", ["0x2", 5], 0)),
    )
    handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
    assert pynvml.nvmlDeviceGetName(handle) == "slice"
    assert pynvml.nvmlDeviceGetGpuInstanceId(handle) == 5


def test_a_recorded_xid_comes_once(replaying):
    event = {"device": GPU, "eventType": 8, "eventData": 48}
    gpu = replaying(("nvmlEventSetWait_v2", ["0x9", event, 0], 0))
    events = pynvml.nvmlEventSetCreate()
    pynvml.nvmlDeviceRegisterEvents(gpu, 8, events)
    assert pynvml.nvmlEventSetWait_v2(events, 0).eventData == 48
    assert code_of(pynvml.nvmlEventSetWait_v2, events, 0) == pynvml.NVML_ERROR_TIMEOUT


def test_a_malformed_call_is_an_error_and_no_crash(replaying):
    gpu = replaying(("nvmlDeviceGetPowerUsage", [GPU, "much"], 0), ("nvmlDeviceGetName", [GPU], 0))
    assert code_of(pynvml.nvmlDeviceGetPowerUsage, gpu) == pynvml.NVML_ERROR_UNKNOWN
    assert code_of(pynvml.nvmlDeviceGetName, gpu) == pynvml.NVML_ERROR_UNKNOWN
    with pytest.raises(SimError, match="malformed call"):
        replaying(("nvmlDeviceGetFieldValues", [GPU, 1, [7]], 0))


def test_no_call_that_changes_anything_passes_the_recorder():
    names = set(re.findall(r'Pointer\("(nvml\w+)', Path(pynvml.__file__).read_text()))
    verbs = (
        "Set(?!tings)|Reset|Clear|Create|Destroy|Remove|Discover|Modify|Freeze|Activate|Update|"
        "Write|Unload"
    )
    changing = {each for each in names if re.search(verbs, each)}
    changing -= {each for each in names if re.search("EventSet|GpuSet", each)}
    changing.add("nvmlDeviceSomethingNew")
    assert len(changing) > 60
    library = SimpleNamespace(**dict.fromkeys({*names, *changing}, lambda: 0))
    recorder = Recorder(library, CallsByThread())
    assert {getattr(recorder, name)() for name in changing} == {pynvml.NVML_ERROR_NO_PERMISSION}
    assert recorder.nvmlDeviceGetPowerUsage() == 0


def test_the_recorder_notes_missing_functions_and_bears_bad_text():
    def get_pci_info(_handle, out):
        out._obj.busId = b"\xff"
        return 0

    sink = CallsByThread()
    recorder = Recorder(SimpleNamespace(nvmlDeviceGetPciInfo_v3=get_pci_info), sink)
    assert not hasattr(recorder, "nvmlDeviceGetMemoryInfo_v2")
    assert recorder.nvmlDeviceGetPciInfo_v3(None, ctypes.byref(pynvml.nvmlPciInfo_t())) == 0
    missing, pci = sink.by_gpu({})["other"]
    assert missing.code == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    assert pci.arguments[1]["busId"] == "\\xff"


def test_without_threads_a_transcript_is_empty_and_the_worker_says_why(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    reading = ReadConfig(0.5, parse_selector("f"))
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert trace_calls([0], reading, CallsByThread()).calls == {"other": [], "GPU 0": []}
        with pytest.raises(DriverGoneError, match="raise the limit"):
            Worker.serve(None, None)


def test_a_recording_worker_cannot_change_a_gpu(machine, tmp_path):
    machine.create("h100")
    (tmp_path / "calls").mkdir()
    variables = {"GPUWARDEN_SIM": machine.folder, "GPUWARDEN_STATE_DIR": tmp_path / "state"}
    command = ("mig", "apply", "0", "7g.80gb")
    assert run(*command, **variables, GPUWARDEN_RECORD_DIR=tmp_path / "calls").returncode == 1
    assert machine.describe()["gpus"][0]["changes"] == 0
    assert run(*command, **variables).returncode == 0
    assert machine.describe()["gpus"][0]["changes"] > 0


def test_a_bundle_of_the_released_version_replays_under_a_running_agent(machine, serve):
    machine.create("t4")
    agent = serve()
    agent.until(lambda scrape: scrape.up(0))
    assert run("sim", "replay", RELEASED, GPUWARDEN_SIM=machine.folder).returncode == 0
    page = agent.until(lambda scrape: scrape.activity(gpu=1, gi=1) and scrape.activity(gpu=0))
    assert (page.activity(gpu=0), page.activity(gpu=1, gi=1)) == pytest.approx((0.8, 0.6))
    recorded = Scrape("\n".join(json.loads(RELEASED.read_text())["metrics"]))
    for name in ("DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_GPU_TEMP"):
        values = [{(e.labels["UUID"], e.value) for e in p.find(name)} for p in (page, recorded)]
        assert values[0] == values[1] != set()
    assert page.value("gpuwarden_build_info", simulated="true") == 1

    refused = run("sim", "load", "0", "1", GPUWARDEN_SIM=machine.folder)
    assert (refused.returncode, "replays a recording" in refused.stderr) == (2, True)
    assert run("sim", "new", "a30", GPUWARDEN_SIM=machine.folder).returncode == 0
    agent.until(lambda scrape: scrape.find("gpuwarden_device_info", model="NVIDIA A30"))


def test_a_bundle_of_today_replays_with_its_lost_gpu(machine, tmp_path):
    machine.create("a100*2,t4")
    machine.add_slice("0", "3g.20gb", 4, compute_instances=2)
    machine.fault("2", "lost")
    path = tmp_path / "bundle.json"
    run("doctor", "--bundle", path, GPUWARDEN_SIM=machine.folder, GPUWARDEN_STATE_DIR=tmp_path)
    (phase,) = read_recording(path).phases
    # These are made before the readings begin, and on threads of their own.
    other = {each["function"] for each in json.loads(path.read_text())["nvml"]["calls"]["other"]}
    assert {"nvmlDeviceGetCount_v2", "nvmlDeviceGetP2PStatus"} <= other
    page, differences = replay(path, phase, tmp_path)
    assert differences == []
    assert [page.value("gpuwarden_device_up", gpu=each) for each in "012"] == [1, 1, 0]


@pytest.mark.parametrize("way", ["left out", "cut short"])
def test_a_gpu_that_hung_in_a_bundle_hangs_alone(way, machine, serve, tmp_path):
    bundle = json.loads(RELEASED.read_text())
    calls = bundle["nvml"]["calls"]
    if way == "left out":
        del calls["GPU 1"]
    else:
        calls["GPU 1"].append(
            {"function": "nvmlDeviceGetPowerUsage", "arguments": [], "code": None}
        )
    (tmp_path / "bundle.json").write_text(json.dumps(bundle))
    install(tmp_path / "bundle.json", None, machine.folder)
    agent = serve()
    page = agent.until(lambda scrape: scrape.up(1) == 0 and scrape.up(0) == 1)
    assert page.value("DCGM_FI_DEV_POWER_USAGE", gpu=0) == 574
    assert "no answer within" in agent.log


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read"),
        ("", "is not a recording"),
        ("[" * 100_000, "is not a recording"),
        ('{"version": 1, "gpus": []}', "is not a recording"),
        ('{"version": 2}', "newer gpuwarden"),
        ('{"version": 1, "phases": []}', "no NVML calls"),
        ('{"version": 1, "nvml": {"calls": {}, "problem": "it was released"}}', "it was released"),
        ('{"version": 1, "nvml": {"calls": {"GPU x": []}}}', "is not a recording"),
        (" " * 200_001, "larger than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_and_the_machine_stays(
    content, complaint, machine, tmp_path, monkeypatch
):
    monkeypatch.setattr(recording, "MAX_BYTES", 200_000)
    machine.create("t4")
    if content is not None:
        (tmp_path / "bad").write_text(content)
    with pytest.raises(SimError, match=complaint):
        install(tmp_path / "bad", None, machine.folder)
    assert machine.exists()


def test_an_unknown_phase_is_refused(machine):
    done = run("sim", "replay", RELEASED, "--phase", "load", GPUWARDEN_SIM=machine.folder)
    assert (done.returncode, "choose from bundle" in done.stderr) == (2, True)


def test_a_worker_starts_without_the_recorders_code():
    script = "import sys, gpuwarden.driver.worker.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "gpuwarden.driver.worker.collector" in loaded
    assert "gpuwarden.driver.worker.recorder" not in loaded
