"""An integration with a fence and a procedure of its own, which gpuwarden knows nothing about.

Both act on files in the folder $MADE_UP. As a program, this is `gpuwarden` with that integration.
"""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from gpuwarden.agent import registry
from gpuwarden.base.errors import ActionError
from gpuwarden.integrations import Integration, Parts
from gpuwarden.model.health import Action, Fault
from gpuwarden.model.repairs import Stage
from gpuwarden.repair.fences import Applied, Fence
from gpuwarden.repair.procedure import Plan, Procedure

WRONG_SUMS = Fault("wrong_sums", Action.REPLACE, "it computed wrong sums in a stress test")


class OfflineFiles(Fence):
    """A made-up scheduler leaves a GPU alone while a file `offline-INDEX` exists."""

    name = "offline_files"

    def __init__(self, folder):
        self._folder = folder

    @property
    def is_out_of_sight(self):
        return (self._folder / "not-started").exists()

    def describe(self, scope):
        return f"take {len(scope.all_gpus)} GPU offline"

    async def is_needed(self, scope):
        return not self.is_out_of_sight

    async def check(self, scope):
        if (self._folder / "scheduler-down").exists():
            raise ActionError("the made-up scheduler is down; start it")

    async def find(self):
        return next((each.read_text() for each in self._folder.glob("offline-*")), None)

    async def apply(self, scope):
        wanted = {self._folder / f"offline-{gpu.index}" for gpu in scope.all_gpus}
        present = set(self._folder.glob("offline-*"))
        for path in wanted:
            path.write_text(scope.reason)
        for path in () if scope.is_partial else present - wanted:
            path.unlink()
        return Applied.NEW if wanted - present else Applied.STANDING

    async def lift(self):
        for path in self._folder.glob("offline-*"):
            path.unlink()


class StressState(Struct):
    scratch_file: str


class StressTest(Procedure):
    """Runs until the test writes its outcome to the file `outcome`. It leaves no scratch file."""

    name = "stress_test"
    noun = "stress test"

    def __init__(self, folder):
        self._folder = folder

    async def plan(self, request, targets, requester):
        name = f"scratch-{request.arguments.get('level', 'quick')}"
        return [Plan(targets, lambda repair: self._run(repair, name), summary=["Add up numbers."])]

    async def _run(self, repair, scratch_file):
        await repair.save_state(StressState(scratch_file))
        (self._folder / scratch_file).touch()
        await repair.enter_stage(Stage.RUN, "3/3 Add up numbers")
        while not (outcome := (self._folder / "outcome").read_text()):
            await repair.context.clock.sleep(0.05)
        assert outcome != "bug"
        for gpu in repair.entry.gpus if outcome == "wrong" else ():
            await repair.add_issue(gpu, WRONG_SUMS.as_issue(gpu.index, repair.context.clock.wall()))

    async def restore(self, repair):
        if state := repair.saved_state(StressState):
            (self._folder / state.scratch_file).unlink(missing_ok=True)


@dataclass(frozen=True)
class MadeUpIntegration(Integration):
    folder: Path

    @classmethod
    def configure(cls, values, environment):
        return cls(Path(environment.variables["MADE_UP"]))

    def build(self, context):
        return Parts(fences=[OfflineFiles(self.folder)], procedures=[StressTest(self.folder)])


if __name__ == "__main__":
    from gpuwarden.cli.main import main

    registry.INTEGRATIONS.append(MadeUpIntegration)
    main()
