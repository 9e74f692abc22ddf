import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.base.errors import InputError
from gpuwarden.model.selector import parse_selector

BOARDS = {("0", None), ("1", None), ("2", None)}
SLICES = {("1", "1"), ("1", "7"), ("1", "8")}


@pytest.fixture(params=[True, False], ids=["root", "unprivileged"])
def mixed(node, request):
    node.machine.create("h100*3", privileged=request.param)
    for profile, start in (("3g.40gb", 4), ("1g.10gb", 1), ("1g.10gb", 0)):
        node.add_slice(1, profile, start)
    return node


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("f", BOARDS | SLICES),
        ("g+i", BOARDS | SLICES),
        ("g", BOARDS),
        ("i", SLICES),
        ("g:0, 2", {("0", None), ("2", None)}),
        ("g:1-2", {("1", None), ("2", None)}),
        # DCGM numbers the slices of GPU 1 from 7, small profiles first.
        ("i:9", {("1", "1")}),
        ("g:0+i:7-8", {("0", None), ("1", "7"), ("1", "8")}),
        ("{gpu1}", {("1", None)} | SLICES),
        ("g:{gpu1}", {("1", None)}),
        ("{gpu0},{slice}", {("0", None), ("1", "8")}),
        ("i:{shouted_slice}", {("1", "8")}),
    ],
)
def test_what_is_watched(mixed, caplog, selector, expected):
    gpus = mixed.machine.describe()["gpus"]
    part = gpus[1]["slices"][0]["uuid"]
    names = {"gpu0": gpus[0]["uuid"], "gpu1": gpus[1]["uuid"], "slice": part}
    mixed.start(devices=selector.format(**names, shouted_slice=part.upper()))
    scrape = mixed.cycle(2)
    assert {
        (s.labels["gpu"], s.labels.get("GPU_I_ID")) for s in scrape.samples if "gpu" in s.labels
    } == expected
    assert "--devices" not in caplog.text


def test_slices_alone_still_carry_their_boards_labels(mixed):
    mixed.start(devices="i")
    assert mixed.cycle().value("DCGM_FI_DEV_FB_TOTAL", gi=1, DCGM_FI_DRIVER_VERSION="590.48.01")


def test_unwatched_gpus_are_not_touched(node):
    node.machine.create("t4,h100")
    node.start(devices="g:0")
    node.cycle()
    assert node.tap.calls.count("nvmlGpmQueryDeviceSupport") == 1
    node.tap.calls.clear()
    node.readers[1].read()
    node.readers[1].check()
    assert node.tap.calls == []


def test_a_device_that_does_not_exist_is_reported_and_spoils_nothing(mixed, caplog):
    mixed.start(devices="g:0,9")
    assert mixed.cycle(3).devices() == {("0", None)}
    assert caplog.text.count("--devices does not match 9") == 1


@pytest.mark.parametrize(
    ("selector", "hint"),
    [
        ("", "use f"),
        ("x", "use f"),
        ("f:0", "use f"),
        ("f+g", "use f"),
        ("g:", "use f"),
        ("g:0:1", "use f"),
        ("0,1", "g:0"),
        ("g:3-1", "write 1-3"),
        ("g:0-999999", "limit"),
        ("GPU-1234", "whole GPU-"),
        ("g:MIG-00000000-0000-0000-0000-000000000000", "alone"),
    ],
)
def test_a_bad_selector_names_the_remedy(selector, hint):
    with pytest.raises(InputError, match=hint):
        parse_selector(selector)


@given(st.text("fgi:+,-0129 ²٣GPU", max_size=14))
def test_any_text_selects_something_or_is_refused(text):
    try:
        selector = parse_selector(text)
    except InputError:
        return
    assert selector.all_boards or selector.all_slices or selector.boards or selector.slice_numbers
