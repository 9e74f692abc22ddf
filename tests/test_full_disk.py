"""The state folder takes no new file from the middle of a reset on."""

import asyncio

import pytest

from gpuwarden.model.repairs import Repair, Step
from gpuwarden.repair.journal import Journal


@pytest.mark.parametrize("with_agent", [True, False])
def test_a_reset_that_has_ended_is_not_taken_up_again(shop, with_agent):
    draft = shop.folder / "state/repair.simulated.json.new"
    smi = shop.smi(after=f"mkdir {draft}")
    if with_agent:
        shop.serve(**smi)
    assert shop.run("reset", 0, "--yes", **smi).returncode == 0
    draft.rmdir()
    shop.machine.add_slice("0", "1g.10gb", 0)
    layout = shop.layout()
    done = shop.run("mig", "apply", 1, "7g.80gb")
    assert (done.returncode, shop.layout()) == (0, layout)
    assert "interrupted" not in done.stdout


def test_the_agent_remembers_what_it_could_not_write_at_all(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("read-only")

    async def scenario():
        ours, theirs = (Journal(tmp_path / "repair.json", "boot") for _ in range(2))
        async with ours.held():
            ours.state.repair = Repair((), Step.RESTORE)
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
