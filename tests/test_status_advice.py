"""The why and the what-to-do of unknown values, issues and repairs."""

import pytest

from gpuwarden.model import status_words as words
from gpuwarden.model.fencing import FenceState, HeldBack, Hindrance
from gpuwarden.model.repairs import Stage

_KEYS = ("activity_ratio", "memory_used_bytes", "memory_total_bytes", "allocated")


@pytest.mark.parametrize("model", ["h100", "a100", "t4", "gb10", "vgpu-fraction"])
def test_each_unknown_value_has_a_cause_and_a_remedy_and_no_other(node, model):
    node.machine.create(f"{model}*2")
    if profile := {"h100": "1g.10gb", "a100": "1g.5gb"}.get(model):
        node.add_slice(1, profile, 0)
    node.start()
    for _ in range(3):
        node.cycle()
        for gpu in node.agent.status().gpus:
            of_gpu = ("power_watts", "temperature_celsius", *(() if gpu.mig else _KEYS))
            for device, keys in ((gpu, of_gpu), *((each, _KEYS) for each in gpu.slices)):
                # Unified memory stands in place of the device's own, which is then not unknown.
                lacking = {e for e in keys if getattr(device, f"unified_{e}", None) is None}
                assert set(device.unknown) == {e for e in lacking if getattr(device, e) is None}
                assert all(each.cause and each.remedy for each in device.unknown.values())


def test_a_slice_without_profiling_is_told_of_dcgm(node):
    node.machine.create("a100")
    node.add_slice(0, "1g.5gb", 0)
    node.start()
    node.cycle(2)
    advice = words.advice_on_unknown(node.agent.status().gpus[0].slices[0])[0]
    assert advice.text.startswith(
        "No values for activity: profiling is unsupported: the GPU has no"
    )
    assert "install DCGM" in advice.remedy


def test_a_repair_says_what_it_waits_for_and_only_a_failed_one_is_called_failed(two):
    gpu, monitor = two.agent.snapshot.devices[0].gpu, two.agent.repairs._context.monitor

    def advice():
        two.cycle()
        return [f"{e.text}; {e.remedy}" for e in words.advice_on_device(two.agent.status().gpus[0])]

    monitor.show_waiting([gpu], "job 7 holds it")
    assert advice() == [
        "The repair of GPU 0 waits: job 7 holds it; wait, or cancel the repair with "
        "'gpuwarden reset --cancel 0'"
    ]
    monitor.show_waiting([gpu], None)
    monitor.show({gpu.uuid: Stage.RESET}, [gpu.uuid])
    assert advice()[0].startswith("GPU 0 is being repaired, and the stage is 'reset'; wait")
    monitor.show({}, [gpu.uuid])
    assert "because its repair failed; run 'gpuwarden reset 0', or give up" in advice()[0]
    monitor.show({}, [])
    monitor.withhold_all(is_on=True)
    assert "failed" not in advice()[0]


def test_only_a_repair_has_the_series_that_a_failed_one_is_paged_for(two):
    gpu, monitor = two.agent.snapshot.devices[0].gpu, two.agent.repairs._context.monitor
    monitor.withhold_all(is_on=True)
    assert two.cycle().find("gpuwarden_device_fenced") == []
    assert all(each.fenced for each in two.agent.snapshot.devices)
    monitor.show_waiting([gpu], "job 7 holds it")
    assert [each.labels["gpu"] for each in two.cycle().find("gpuwarden_device_fenced")] == ["0"]


@pytest.mark.parametrize(
    ("code", "hindrance", "remedy"),
    [
        (48, None, "wait until the repair has ended"),
        (48, Hindrance.NO_FENCE, "wait until the repair has ended"),
        (48, Hindrance.PAUSED, "run 'gpuwarden reset 0'"),
        (64, None, "have the GPU replaced"),
    ],
)
def test_an_issue_asks_for_no_reset_that_is_already_coming(two, code, hindrance, remedy):
    gpu, monitor = two.agent.snapshot.devices[0].gpu, two.agent.repairs._context.monitor
    two.machine.fault("0", f"xid={code}")
    monitor.show_fences(FenceState(held_back=hindrance and HeldBack(hindrance, "held back")))
    monitor.show_waiting([gpu], "job 7 holds it")
    two.cycle(2)
    assert words.issues(two.agent.status().gpus[0])[0].text.endswith(f"; {remedy}.")

    monitor.show_waiting([gpu], "--verify-command")
    monitor.show({gpu.uuid: Stage.RESTORE}, [gpu.uuid])
    two.cycle()
    of_issue, of_repair = words.advice_on_device(two.agent.status().gpus[0])
    assert of_issue.remedy == (remedy if code == 64 else "wait until the repair has ended")
    assert of_repair.remedy == "wait until the repair has ended"  # it is too late to cancel


def test_the_metric_asks_for_no_reset_that_is_coming_and_has_just_two_sentences(node):
    node.machine.create("h100*2")
    node.add_slice(0, "1g.10gb", 0)
    node.start()
    node.cycle()
    gpu, monitor = node.agent.snapshot.devices[0].gpu, node.agent.repairs._context.monitor
    node.machine.fault("all", "xid=48")

    def messages():
        found = node.cycle().find("gpuwarden_health_issue_info", reason="xid_48")
        return [each.labels["message"] for each in found]

    at_first = messages()
    assert [each.partition("; ")[2] for each in at_first] == [
        f"run 'gpuwarden reset {index}'." for index in (0, 0, 1)
    ]
    waiting = [
        each.replace("run 'gpuwarden reset 0'", "wait until the repair has ended")
        for each in at_first
    ]
    for obstacle in ("job 7 holds it", "job 8 holds it"):
        monitor.show_waiting([gpu], obstacle)
        assert messages() == waiting
    monitor.show_waiting([gpu], None)
    monitor.show({gpu.uuid: Stage.RELEASE}, [gpu.uuid])
    assert messages() == waiting
    monitor.show({}, [])
    assert messages() == at_first


def test_the_summary_has_the_worst_first(two):
    assert words.troubles(two.agent.status()) == []
    two.machine.fault("0", "xid=54")
    two.machine.fault("1", "xid=48")
    two.agent.cycle.repairs.fences = FenceState(held_back=HeldBack(Hindrance.LIMIT, "full; wait"))
    two.cycle(2)
    titles = [each.title for each in words.troubles(two.agent.status())]
    assert titles == ["GPU 1 unhealthy", "Held back", "GPU 0 needs inspection"]
