"""The small shared pieces: back-off, durations, decoding, and the uses of private APIs."""

import pytest

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError


def test_a_backoff_grows_to_its_limit_and_starts_again():
    backoff = Backoff(0.5, 3)
    assert [backoff.next() for _ in range(2000)] == [0.5, 1, 2] + [3] * 1997
    assert backoff.failures == 2000
    backoff.reset()
    assert (backoff.failures, backoff.next()) == (0, 0.5)


def test_jitter_only_shortens_a_pause():
    backoff = Backoff(10, 10, jitter=0.2)
    pauses = [backoff.next() for _ in range(100)]
    assert 8 <= min(pauses) < max(pauses) <= 10


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *{"1d": 86_400, "1w2d": 777_600, "1.5h": 5400, " 1M 30.s ": 90, ".1s100ms": 0.2}.items(),
        *{"+1s500000us": 1.5, "1µs1μs": 2e-6, "1ns": 1e-9, "1500000000000ns": 1500}.items(),
        ("0", 0),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == parse_duration(text, needs_unit=True) == seconds


def test_a_bare_number_is_seconds_unless_a_unit_is_needed():
    assert parse_duration("1.5") == 1.5
    with pytest.raises(InputError, match="has no unit"):
        parse_duration("1.5", needs_unit=True)


@pytest.mark.parametrize(
    "text", ["", "+", "s", "-1s", "1m30", "1 5s", "1y", "5mm", "1.2.3s", "1e3"]
)
def test_what_is_not_a_duration(text):
    with pytest.raises(InputError, match="is not a duration"):
        parse_duration(text)
