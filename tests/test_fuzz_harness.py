"""The fuzzer's targets still run, and their seeds still get past the first check."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "target", sorted(each.stem for each in ROOT.glob("tests/fuzz/targets/[a-z]*.py"))
)
def test_every_parser_of_a_target_takes_some_of_its_seeds(target):
    # In a process of its own, since a target replaces parts of the product.
    done = subprocess.run(
        [sys.executable, "-P", "-m", "fuzz", "--only", "seeds", target],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    taken = re.findall(r"took ([0-9]+) of", done.stdout)
    assert taken
    assert "0" not in taken, done.stdout
