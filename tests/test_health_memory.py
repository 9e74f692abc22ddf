"""Worn memory, and storms of corrected errors."""

import pytest

from rigs.signals import clear, found, reset, restart, run, stage, start, stays

STORM, GROWING = ["0 ecc_storm inspect"], ["0 retired_pages_growing replace"]


@pytest.mark.parametrize(
    ("model", "faults", "expected"),
    [
        ("h100", ["0 remaps=511"], []),
        ("t4", ["0 retired-pages=42", "0 retired-pages-uncorrectable=20"], []),
        ("t4", ["0 retired-pages=43", "0 retired-pages-uncorrectable=20"], ["retired_pages"]),
    ],
)
def test_the_limits(node, model, faults, expected):
    assert found(start(node, model, *faults)) == [f"0 {each} replace" for each in expected]


def test_two_more_pages_in_a_week_are_too_many_past_fifteen(node):
    start(node, "t4", "0 retired-pages-uncorrectable=10")
    for count, days in ((15, 0), (16, 8), (17, 8)):
        node.now += days * 86_400
        stage(node, f"0 retired-pages-uncorrectable={count}")
        stays(node, 50)
    restart(node)
    stage(node, "0 retired-pages-uncorrectable=18")
    assert found(run(node, 50)) == GROWING
    reset(node, 0)
    stays(node, 50, GROWING)
    assert clear(node) == []


def test_a_trickle_or_one_burst_of_corrected_errors_is_no_storm(node):
    start(node, "h100", "0 ecc-storm=90")
    stays(node, 90)
    stage(node, "0 none")
    stays(node, 40)
    stage(node, "0 ecc-storm=1000000")
    stays(node, 5)
    stage(node, "0 none")
    stays(node, 60)


@pytest.fixture(params=["0", "0:0"], ids=["whole", "sliced"])
def calm(node, request):
    """A GPU that has had a storm, and now is idle. Returns the device that can take a load."""
    start(node, "h100", "0 ecc-storm")
    if ":" in request.param:
        node.add_slice(0, "7g.80gb", 0)
    run(node, 60)
    stage(node, "0 none")
    stays(node, 120, STORM)
    return request.param


def test_only_work_without_errors_ends_a_storm(node, calm):
    restart(node)
    stays(node, 120, STORM)
    node.machine.load(calm, 0.9)
    assert found(run(node, 60)) == []


def test_or_an_operator(node, calm):
    assert clear(node) == []
    stays(node, 60)
