"""The small shared pieces: back-off, durations, decoding, and the uses of private APIs."""

import math
import re
import subprocess
import sys

import pytest

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError
from gpuwarden.base.patterns import max_steps
from gpuwarden.base.programs import avoid_blocking_vfork
from gpuwarden.base.text_files import read_text


def test_a_backoff_grows_to_its_limit_and_starts_again():
    backoff = Backoff(0.5, 3)
    assert [backoff.next() for _ in range(2000)] == [0.5, 1, 2] + [3] * 1997
    backoff.reset()
    assert backoff.next() == 0.5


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


TEXTS = [
    "node-name: ÄÖÜß\n",
    "# 5 €\ninterval: 5s\n",
    "# coding: cp1252\nnode-name: Zürich\n",
    "DCGM_FI_DEV_GPU_TEMP, gauge, “Heat” in °C\n",
    "basic_auth_users:\n  josé: $2b$04$eTzIOfYQfpaKWOa5nMeMBebVeG9ixyfauCNoYRNf6ZYJGg55VSYMa\n",
    "DCGM_FI_DEV_GPU_TEMP, gauge, Heat\n" * 500 + "DCGM_FI_DEV_SM_CLOCK, gauge, Fréquence\n",
]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_documented_encodings_give_the_right_text(tmp_path, encoding):
    texts = TEXTS if encoding == "cp1252" else [*TEXTS, "help: 温度, Температура 🔥\n"]
    for text in ("", *texts, *(each + "\n" for each in texts)):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize(
    "data",
    [
        "help: 温度、です。\n".encode("shift_jis"),
        "help: 温度、です。.\n".encode("shift_jis"),
        "interval: 5s\n".encode("utf-16")[:-1],
        b"\x1f\x8b\x08\0\0\0\0\0",
    ],
    ids=["Shift JIS", "Shift JIS of even length", "cut short", "gzip"],
)
def test_other_bytes_are_refused_with_the_cause(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match="not a text file in UTF-8, UTF-16, UTF-32 or Windows"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("count", [1, 2, 4096])
def test_a_nul_byte_is_refused_with_its_line(tmp_path, count):
    (tmp_path / "file").write_bytes(b"interval: 5s\r\nnode-name: a" + b"\0" * count + b"\r\n")
    with pytest.raises(InputError, match=r"\(line 2 has a NUL byte\)"):
        read_text(tmp_path / "file")


def test_pythons_private_parser_of_patterns_still_gives_what_we_read():
    every_kind = r"^a[^b].[c-d](e|fg)\1(?=h)(?!i)(?>j)k*l??m++"
    assert max_steps(re.compile(every_kind), 10) < math.inf
    assert max_steps(re.compile("^ab"), 10) < max_steps(re.compile("ab"), 10)


def test_without_that_parser_no_pattern_counts_as_bounded(monkeypatch):
    expression = re.compile("a")
    with monkeypatch.context() as patch:
        patch.delattr(re, "_parser")
        steps = max_steps(expression, 10)
    assert steps == math.inf


@pytest.mark.parametrize(("version", "uses_vfork"), [((3, 11, 4), False), ((3, 11, 5), True)])
def test_vfork_is_avoided_only_where_it_keeps_the_gil(monkeypatch, version, uses_vfork):
    monkeypatch.setattr(subprocess, "_USE_VFORK", True, raising=sys.version_info < (3, 12))
    avoid_blocking_vfork(version)
    assert subprocess._USE_VFORK is uses_vfork
