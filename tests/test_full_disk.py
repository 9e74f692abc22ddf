"""The state folder takes no new file from the middle of a reset on."""

import asyncio
import threading
import time

import pytest

from gpuwarden.model.repairs import Repair, Stage
from gpuwarden.repair.journal import Journal
from rigs.agent import wait_for


@pytest.mark.parametrize("with_agent", [True, False])
def test_a_reset_that_has_ended_is_not_taken_up_again(fast_node, with_agent):
    draft = fast_node.folder / "state/repair.simulated.json.new"
    smi = fast_node.smi(after=f"mkdir {draft}")
    if with_agent:
        fast_node.serve(**smi)
    assert fast_node.run("reset", 0, "--yes", **smi).returncode == 0
    draft.rmdir()
    fast_node.machine.add_slice("0", "1g.10gb", 0)
    layout = fast_node.layout()
    done = fast_node.run("mig", "apply", 1, "7g.80gb")
    assert (done.returncode, fast_node.layout()) == (0, layout), done.stderr
    assert "interrupted" not in done.stdout


def test_a_command_waits_while_the_agent_writes_what_it_could_not(fast_node, monkeypatch):
    draft = fast_node.folder / "state/repair.simulated.json.new"
    smi = fast_node.smi(after=f"mkdir {draft}")
    fast_node.serve(**smi)
    write, is_writing = Journal._write, threading.Event()

    def slowly(journal, encoded):
        if journal.is_unsaved and not draft.exists() and not is_writing.is_set():
            is_writing.set()
            time.sleep(1)
        write(journal, encoded)

    monkeypatch.setattr(Journal, "_write", slowly)
    assert fast_node.run("reset", 0, "--yes", **smi).returncode == 0
    draft.rmdir()
    wait_for(is_writing.is_set)
    done = fast_node.run("mig", "apply", 1, "7g.80gb")
    assert (done.returncode, done.stderr) == (0, "")


def test_the_agent_remembers_what_it_could_not_write_at_all(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("read-only")

    async def scenario():
        ours, theirs = (Journal(tmp_path / "repair.json", "boot") for _ in range(2))
        async with ours.held():
            ours.state.repair = Repair((), Stage.RESTORE)
            await ours.save()
            with monkeypatch.context() as broken:
                broken.setattr("gpuwarden.base.state_files.write_atomically", refuse)
                broken.setattr(Journal, "_overwrite", refuse)
                ours.state.repair = None
                await ours.save_if_possible()
        async with ours.held():
            assert ours.state.repair is None
        async with theirs.held():
            theirs.state.fences = ["cordon"]
            await theirs.save()
        async with ours.held():
            assert ours.state.fences == ["cordon"]

    asyncio.run(scenario())
