"""NVLinks that are down, and those that only look so."""

import pynvml
import pytest

from gpuwarden.health.tracker import REPAIR
from rigs.signals import found, reset, restart, run, stage, start, stays, uuid_of


def down(*gpus, action="reset"):
    return [f"{each} nvlinks_down {action}" for each in gpus]


def links(scrape, gpu):
    return tuple(scrape.value(f"gpuwarden_nvlinks_{each}", gpu=gpu) for each in ("up", "expected"))


def test_a_gpu_should_have_what_it_had_earlier_in_this_boot(node):
    assert links(start(node, "h100", age=0), 0) == (18, 18)
    stage(node, "0 nvlink-down=2")
    restart(node)
    scrape = run(node, 60)
    assert (found(scrape), links(scrape, 0)) == (down(0), (16, 18))


@pytest.mark.parametrize("count", [1, 12])
def test_or_what_its_like_neighbours_have(node, count):
    start(node, "a100*3,h100", f"1 nvlink-down={count}", nvswitch=True)
    scrape = run(node, 60)
    assert (found(scrape), links(scrape, 1)) == (down(1), (12 - count, 12))


def test_both_ends_of_a_bridge_have_the_issue(node):
    start(node, "a100*4", "1 nvlink-down", bridged=True)
    assert found(run(node, 60)) == down(0, 1)
    restart(node)
    stays(node, 60, down(0, 1))


def test_links_that_most_gpus_lose_call_for_no_reset(node):
    start(node, "h100*4")

    def resets_none(scrape):
        assert not [each for each in found(scrape) if each.endswith("reset")]

    stage(node, "all nvlink-down=4")
    assert found(run(node, 60, each=resets_none)) == down(0, 1, 2, 3, action="reboot")
    for gpu in range(4):  # they come back one by one
        stage(node, f"{gpu} none")
        run(node, 5, each=resets_none)
    assert found(run(node, 20, each=resets_none)) == []


@pytest.mark.parametrize("fault", ["not-started", "in-progress", "failed"])
def test_links_are_not_judged_without_the_fabric(node, fault):
    start(node, "h100*3")
    stage(node, f"0 fabric={fault}", "0 nvlink-down=18")
    scrape = run(node, 90)
    assert ["nvlinks" in each for each in found(scrape)] == [False]
    assert links(scrape, 0) == (0, None)


@pytest.mark.parametrize("fault", ["2 no-bridge", "2 nvlink-down=4", "2 nvlink-down=8"])
def test_a_pair_with_fewer_bridges_or_none_is_healthy(node, fault):
    start(node, "a100*5", fault, bridged=True)
    scrape = stays(node, 90)
    assert (links(scrape, 0), links(scrape, 4)) == ((12, 12), (0, 0))


def test_a_gpu_without_links_has_no_figures(node):
    assert links(start(node, "t4"), 0) == (None, None)


@pytest.mark.parametrize("bridged", [False, True])
def test_mig_takes_the_links_of_a_gpu_and_of_its_peer(node, bridged):
    start(node, "h100*4", bridged=bridged)
    node.add_slice(0, "3g.40gb", 0)
    scrape = stays(node, 90)
    assert (links(scrape, 0), links(scrape, 1)) == ((None, None), (0, 0) if bridged else (18, 18))


@pytest.mark.parametrize("fault", ["lost", "fallen-off", "missing", "vfio"])
@pytest.mark.parametrize("restarts", [False, True])
def test_links_to_a_peer_that_is_gone_are_no_issue(node, fault, restarts):
    start(node, "a100*4", bridged=True)
    stage(node, f"3 {fault}")
    if restarts:
        restart(node)
    assert not [each for each in found(run(node, 200)) if "nvlinks" in each]


def test_nor_those_to_a_peer_that_is_not_watched(node):
    start(node, "a100*2", bridged=True, options={"devices": "g:0"})
    node.add_slice(1, "3g.20gb", 0)
    stays(node, 90)


def test_nor_those_to_a_peer_under_repair(node):
    start(node, "a100*2", bridged=True)
    node.agent.health.fence(uuid_of(node, 0), REPAIR)
    stage(node, "0 resetting")
    stays(node, 400)


def test_links_have_time_to_train_after_a_reset_by_someone_else(node):
    start(node, "a100*2", bridged=True)
    run(node, 20)
    stage(node, "0 resetting")
    stays(node, 110)
    stage(node, "0 none")
    stays(node, 90)


def test_and_after_mig_is_switched_off(node):
    start(node, "h100*2")
    node.machine.set_mig("0", True)
    stays(node, 200)
    node.machine.set_mig("0", False)
    stage(node, "0 nvlink-down=18")
    stays(node, 110)


def test_and_after_a_boot(node):
    start(node, "a100*3", "0 nvlink-down=12", nvswitch=True, age=0)
    stays(node, 300)
    assert found(run(node, 45)) == down(0)


def test_a_reset_of_one_end_spares_the_other_and_one_that_did_not_help_shows(node):
    start(node, "a100*2", bridged=True)
    stage(node, "0 nvlink-down")
    assert found(run(node, 60)) == down(0, 1)
    reset(node, 0, "0 nvlink-down")
    stays(node, 110)
    assert found(run(node, 60)) == down(0, 1)
    reset(node, 0)
    stays(node, 180)


def bend_states(node, **members):
    def change(_, count, items):
        for item in items._obj[: count.value]:
            if item.fieldId == pynvml.NVML_FI_DEV_NVLINK_GET_STATE and not item.nvmlReturn:
                item.nvmlReturn = members.get("code", 0)
                item.value.uiVal = members.get("state", item.value.uiVal)

    node.tap.bend("nvmlDeviceGetFieldValues", change)


def test_a_link_that_sleeps_is_up(node):
    start(node, "b200")
    bend_states(node, state=pynvml.NVML_NVLINK_STATE_SLEEP)
    assert links(stays(node, 60), 0) == (18, 18)


def test_a_link_that_cannot_be_read_is_not_down(node):
    start(node, "h100")
    bend_states(node, code=pynvml.NVML_ERROR_UNKNOWN)
    assert links(stays(node, 60), 0) == (None, None)


def test_an_older_driver_is_asked_for_each_link(node):
    start(node, "h100")
    bend_states(node, code=pynvml.NVML_ERROR_NOT_SUPPORTED)
    stage(node, "0 nvlink-down")
    assert links(run(node, 20), 0) == (17, 18)
