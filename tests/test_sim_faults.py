"""What each fault of the simulated machine looks like through pynvml, and what ends it."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pynvml
import pytest

from gpuwarden.sim import SimError
from gpuwarden.sim.dcgm.fields import plain
from gpuwarden.sim.nvml import Library
from gpuwarden.sim.state import Store

XID, UNAVAILABLE = pynvml.nvmlEventTypeXidCriticalError, pynvml.nvmlEventTypeGpuUnavailableError


@pytest.fixture
def start(node):
    """Creates a machine and starts NVML on it. Returns the machine."""

    def start(spec, driver=None, **features):
        node.machine.create(spec, **features)
        if driver:
            node.machine.load_driver(driver)
        pynvml.nvmlLib = node.tap = Library(node.machine.folder, node.clock)
        pynvml.nvmlInit()
        return node.machine

    yield start
    if node.tap:
        node.tap.nvmlShutdown()
    node.tap = None


def gpu(index=0):
    return pynvml.nvmlDeviceGetHandleByIndex(index)


def field(name, scope=0):
    (item,) = pynvml.nvmlDeviceGetFieldValues(
        gpu(), [(getattr(pynvml, f"NVML_FI_DEV_{name}"), scope)]
    )
    if item.nvmlReturn:
        raise pynvml.NVMLError(item.nvmlReturn)
    is_wide = item.valueType == pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
    return item.value.ullVal if is_wide else item.value.uiVal


def links_up(index=0, count=18):
    return sum(pynvml.nvmlDeviceGetNvLinkState(gpu(index), link) for link in range(count))


def fabric(struct=pynvml.c_nvmlGpuFabricInfo_v3_t):
    pynvml.nvmlDeviceGetGpuFabricInfoV(gpu(), ctypes.byref(info := struct()))
    return info


def sram_threshold():
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(gpu(), ctypes.byref(status))
    return status.bThresholdExceeded


def unrepairable():
    return pynvml.nvmlDeviceGetUnrepairableMemoryFlag_v1(gpu())


def listen(types):
    pynvml.nvmlDeviceRegisterEvents(gpu(), types, events := pynvml.nvmlEventSetCreate())
    return events


def received(events):
    found = []
    while True:
        try:
            event = pynvml.nvmlEventSetWait_v2(events, 0)
        except (pynvml.NVMLError_Timeout, pynvml.NVMLError_GpuIsLost):
            return found
        found.append((event.eventType, event.eventData))


@pytest.mark.parametrize(
    ("fault", "reasons", "counter"),
    [
        ("power-brake", ["HwPowerBrakeSlowdown", "HwSlowdown"], "HW_POWER_BRAKE_SLOWDOWN"),
        ("hw-thermal", ["HwThermalSlowdown", "HwSlowdown"], "HW_THERM_SLOWDOWN"),
        ("hw-slowdown", ["HwSlowdown"], None),
        ("sw-thermal", ["SwThermalSlowdown"], "SW_THERM_SLOWDOWN"),
        ("power-cap", ["SwPowerCap"], "SW_POWER_CAP"),
    ],
)
def test_a_slowdown_sets_its_bits_and_counts_its_time(node, start, fault, reasons, counter):
    machine = start("h100")
    machine.load("0", 1)
    node.now += 100
    machine.fault("0", fault)
    node.now += 3
    bits = sum(getattr(pynvml, f"nvmlClocksEventReason{each}") for each in reasons)
    assert pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu()) == bits
    machine.fault("0", "none")
    node.now += 100
    assert pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu()) == 0
    names = ("HW_POWER_BRAKE_SLOWDOWN", "HW_THERM_SLOWDOWN", "SW_THERM_SLOWDOWN", "SW_POWER_CAP")
    for name in names:
        assert field(f"CLOCKS_EVENT_REASON_{name}") == 3e9 * (name == counter)


@pytest.mark.parametrize(
    ("model", "fault", "read", "healthy", "faulty", "dcgm_field"),
    [
        ("h100", "pcie-width=4", lambda: pynvml.nvmlDeviceGetCurrPcieLinkWidth(gpu()), 16, 4, 238),
        ("t4", "pcie-idle", lambda: pynvml.nvmlDeviceGetCurrPcieLinkGeneration(gpu()), 4, 1, 237),
        ("h100", "pcie-replays", lambda: field("PCIE_REPLAY_COUNTER"), 0, 200, 202),
        ("h100", "sram", sram_threshold, 0, 1, 346),
        ("h100", "unrepairable", unrepairable, 0, 1, 1507),
        ("a100", "remaps=512", lambda: field("REMAPPED_UNC"), 0, 512, 393),
        (
            "t4",
            "retired-pages=63",
            lambda: len(pynvml.nvmlDeviceGetRetiredPages(gpu(), 0)),
            0,
            63,
            390,
        ),
        ("t4", "retired-pages-uncorrectable=16", lambda: field("RETIRED_DBE"), 0, 16, 391),
        ("h100", "ecc-storm", lambda: field("ECC_SBE_VOL_TOTAL"), 0, 10_000, 310),
        ("t4", "ecc-storm=7", lambda: field("ECC_SBE_AGG_TOTAL"), 0, 14, 312),
        ("b200", "nvlink-errors", lambda: field("NVLINK_COUNT_EFFECTIVE_BER"), 0xFFF, 0x309, None),
        ("h100", "nvlink-down", links_up, 18, 17, None),
        ("h100", "nvlink-down=4", lambda: field("NVSWITCH_CONNECTED_LINK_COUNT"), 18, 14, None),
        ("h100", "nvlink-down=4", lambda: field("NVLINK_LINK_COUNT"), 18, 18, None),
        ("h100", "nvlink-down", lambda: field("NVLINK_GET_STATE", 17), 1, 0, None),
        ("h100", "no-bridge", lambda: (links_up(), fabric().state), (18, 3), (0, 0), None),
        ("h100", "logged-recovery=1", lambda: field("GET_GPU_RECOVERY_ACTION"), 0, 0, 1523),
    ],
)
def test_a_value_two_seconds_into_a_fault(
    node, start, model, fault, read, healthy, faulty, dcgm_field
):
    machine = start(model)
    assert read() == healthy
    machine.fault("0", fault)
    node.now += 2
    assert read() == faulty
    if dcgm_field:
        state = Store(machine.folder).load()
        assert plain(state, state.gpus[0], None, node.now)[dcgm_field] == faulty


def test_an_idle_pcie_link_keeps_its_width_and_speeds_up_under_load(start):
    machine = start("h100")
    machine.fault("0", "pcie-idle")
    assert pynvml.nvmlDeviceGetCurrPcieLinkWidth(gpu()) == 16
    machine.load("0", 0.5)
    assert pynvml.nvmlDeviceGetCurrPcieLinkGeneration(gpu()) == 5


def test_a_reboot_clears_the_volatile_count_of_errors_only(node, start):
    machine = start("h100")
    machine.fault("0", "ecc-storm=10")
    node.now += 5
    pynvml.nvmlShutdown()
    machine.reboot()
    pynvml.nvmlInit()
    node.now += 1
    in_dram = [pynvml.nvmlDeviceGetMemoryErrorCounter(gpu(), 0, kind, 2) for kind in (0, 1)]
    assert in_dram == [field("ECC_SBE_VOL_TOTAL"), field("ECC_SBE_AGG_TOTAL")] == [10, 60]


@pytest.mark.parametrize(
    ("name", "state", "has_failed", "summary", "trouble"),
    [
        ("not-started", "NOT_STARTED", False, "NOT_SUPPORTED", None),
        ("in-progress", "IN_PROGRESS", False, "NOT_SUPPORTED", None),
        ("failed", "COMPLETED", True, "NOT_SUPPORTED", None),
        ("unhealthy", "COMPLETED", False, "UNHEALTHY", "ROUTE_UNHEALTHY"),
        ("degraded", "COMPLETED", False, "LIMITED_CAPACITY", "DEGRADED_BW"),
    ],
)
def test_the_fabric(start, name, state, has_failed, summary, trouble):
    def constant(name):
        return getattr(pynvml, f"NVML_GPU_FABRIC_{name}")

    machine = start("h100,t4")
    machine.fault("all", "fabric=not-started")
    machine.fault("all", f"fabric={name}")
    info = fabric()
    assert (info.state, bool(info.status)) == (constant(f"STATE_{state}"), has_failed)
    assert info.healthSummary == constant(f"HEALTH_SUMMARY_{summary}")
    for each in ("DEGRADED_BW", "ROUTE_RECOVERY", "ROUTE_UNHEALTHY", "ACCESS_TIMEOUT_RECOVERY"):
        bits = info.healthMask >> constant(f"HEALTH_MASK_SHIFT_{each}") & 3
        assert (bits == constant(f"HEALTH_MASK_{each}_TRUE")) == (each == trouble)


def test_older_drivers_have_older_fabric_structs_and_a_dead_manager_changes_none(start):
    start("h100", driver="570.86.10").fault("node", "fabric-manager-dead")
    with pytest.raises(pynvml.NVMLError_ArgumentVersionMismatch):
        fabric()
    assert fabric(pynvml.c_nvmlGpuFabricInfo_v2_t).state == 3
    pynvml.nvmlDeviceGetGpuFabricInfo(gpu(), ctypes.byref(first := pynvml.c_nvmlGpuFabricInfo_t()))
    assert first.state == 3


def test_links_to_a_switch_do_not_depend_on_other_gpus_and_read_down_under_mig(start):
    machine = start("h100*2,t4")
    assert pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu(), 0) == 2
    assert pynvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu(), 1).busId == "00000000:06:00.0"
    machine.fault("1", "lost")
    assert links_up() == 18
    machine.set_mig("0", True)
    assert links_up() == 0
    with pytest.raises(pynvml.NVMLError_NotSupported):
        links_up(2)


@pytest.mark.parametrize(
    ("fault", "up"),
    [("lost", 0), ("removed", 0), ("resetting", 0), ("nvlink-down=2", 10), ("hidden", 12)],
)
def test_a_bridge_shows_the_peers_trouble(start, fault, up):
    machine = start("a100*4", bridged=True)
    assert pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu(), 0) == 0
    assert pynvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu(), 0).busId == "00000000:2B:00.0"
    machine.fault("1", fault)
    assert (links_up(0, 12), links_up(2, 12)) == (up, 12)
    machine.fault("1", "none")
    assert links_up(0, 12) == 12


@pytest.mark.parametrize("fault", ["missing", "init-failed", "off-bus", "removed", "vfio"])
def test_a_gpu_that_goes_is_lost_at_once_and_unlisted_at_the_next_start(start, fault):
    start("t4*2").fault("1", fault)
    with pytest.raises(pynvml.NVMLError_GpuIsLost):
        gpu(1)
    pynvml.nvmlShutdown()
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetCount() == 1


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("gsp-timeout", [(UNAVAILABLE, 0)]),
        ("fallen-off", [(UNAVAILABLE, 0)]),
        ("nvlink-fatal", [(XID, 149)]),
        ("nvlink-nonfatal", [(XID, 149)]),
        ("unlogged-xid=48", [(XID, 48)]),
        ("logged-xid=48", []),
        ("logged-recovery=1", []),
    ],
)
def test_an_event_goes_to_those_that_registered_its_type(start, fault, expected):
    machine = start("b200")
    both, xids = listen(XID | UNAVAILABLE), listen(XID)
    machine.fault("0", fault)
    assert received(both) == expected
    assert received(xids) == [each for each in expected if each[0] == XID]


def test_an_older_driver_has_no_event_for_an_unavailable_gpu(start):
    start("h100", driver="550.54.15")
    assert pynvml.nvmlDeviceGetSupportedEventTypes(gpu()) == XID
    with pytest.raises(pynvml.NVMLError_NotSupported):
        listen(XID | UNAVAILABLE)


def test_a_firmware_timeout_stalls_the_neighbours_only_during_a_call(start):
    machine = start("h100*2")
    sick, neighbour = gpu(0), gpu(1)
    machine.fault("0", "gsp-timeout=0.1")
    began = time.monotonic()
    with pytest.raises(pynvml.NVMLError_Timeout):
        pynvml.nvmlDeviceGetPowerUsage(sick)
    assert time.monotonic() - began >= 0.1
    machine.fault("0", "gsp-timeout=60")
    with ThreadPoolExecutor() as pool:

        def is_answered(handle, timeout):
            return bool(wait([pool.submit(pynvml.nvmlDeviceGetPowerUsage, handle)], timeout).done)

        answers = [is_answered(neighbour, 20), is_answered(sick, 0.5), is_answered(neighbour, 0.2)]
        machine.fault("0", "none")
    assert answers == [True, False, False]


def test_a_stall_blocks_every_gpu_for_its_time_or_until_it_is_ended(start):
    machine = start("t4*2")
    began = time.monotonic()
    machine.fault("node", "stall=0.2")
    gpu(1)
    assert time.monotonic() - began >= 0.19
    machine.fault("node", "stall")
    with ThreadPoolExecutor() as pool:
        done, _ = wait([pool.submit(gpu, index) for index in (0, 1)], 0.2)
        machine.fault("node", "none")
    assert not done


def test_a_mismatched_library_spares_running_sessions(start):
    machine = start("t4")
    machine.fault("node", "library-mismatch")
    assert pynvml.nvmlDeviceGetName(gpu()) == "Tesla T4"
    pynvml.nvmlShutdown()
    with pytest.raises(pynvml.NVMLError_LibRmVersionMismatch):
        pynvml.nvmlInit()
    machine.load_driver()
    pynvml.nvmlInit()


def test_a_reset_a_reboot_and_a_repair_each_end_more(machine):
    def present():
        return set(machine.describe()["gpus"][0]["faults"])

    until_reset = {"nvlink-down=2", "gsp-timeout=6", "resetting", "remap-pending"}
    until_reboot = {"fabric=failed", "stall=nvmlDeviceGetName"}
    lasting = {"power-brake", "pcie-width=8", "sram", "remaps=9", "nvlink-errors", "remap-failed"}
    machine.create("b200")
    for fault in until_reset | until_reboot | lasting:
        machine.fault("0", fault)
    assert present() == until_reset | until_reboot | lasting
    machine.reset("0", like_smi=True)
    assert present() == until_reboot | lasting
    machine.reboot()
    assert present() == lasting
    machine.fault("0", "none")
    assert not present()


@pytest.mark.parametrize(
    ("device", "fault", "hint"),
    [
        ("0", "pcie-width", "from 1 to 16"),
        ("0", "pcie-width=1.5", "from 1 to 16"),
        ("0", "nvlink-down=0", "from 1 to 18"),
        ("0", "sram=2", "takes no number"),
        ("0", "fabric=odd", "not-started"),
        ("0", "logged-recovery=9", "0 to 5"),
        ("0", "nvlink-down", "--nvswitch or --bridged"),
        ("0", "retired-pages=3", "these have: t4"),
        ("all", "fabric=failed", "has no fabric"),
        ("all", "fire", "xid=N"),
        ("node", "lost", "sxid-fatal"),
        ("node", "sxid-fatal", "no NVSwitch"),
    ],
)
def test_a_refused_fault_says_what_would_do(machine, device, fault, hint):
    machine.create("a100,t4")
    before = machine.describe()
    with pytest.raises(SimError, match=hint):
        machine.fault(device, fault)
    assert machine.describe() == before
