"""Running other programs."""

import asyncio
import os

import pytest

from gpuwarden.base.programs import TooMuchOutputError, run_program, run_to_the_end
from rigs.agent import TIMEOUT, is_running, wait_for


def test_programs_run_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    script = ["/bin/sh", "-c", "cat; echo no >&2; exit 3"]
    assert asyncio.run(run_program(script, os.environ, TIMEOUT, b"fed")) == (3, "fed", "no")
    assert asyncio.run(run_to_the_end(script, os.environ, TIMEOUT)) == (3, "no")


@pytest.mark.parametrize(("rest", "error"), [("wait", TimeoutError), ("yes", TooMuchOutputError)])
def test_a_program_past_a_limit_is_ended_with_its_children(tmp_path, rest, error):
    script = ["/bin/sh", "-c", f"sleep 100 & echo $! > {tmp_path}/child; {rest}"]
    with pytest.raises(error):
        asyncio.run(run_program(script, os.environ, 2 if error is TimeoutError else TIMEOUT))
    wait_for(lambda: not is_running(int((tmp_path / "child").read_text())))
