"""Works out what needs a fence now, from the verdicts, the journal and the waiting repairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuwarden.model.devices import Gpu
from gpuwarden.model.fencing import AUTOMATIC, Verdict
from gpuwarden.model.repairs import MIG_LAYOUT, Stage
from gpuwarden.repair import causes
from gpuwarden.repair.causes import Cause
from gpuwarden.repair.context import RepairContext


class Wanted(NamedTuple):
    """The causes of fences."""

    # These two need admission: the pause and the fleet's limit apply.
    verdicts: list[Cause]
    repairs: list[Cause]
    granted: list[Cause]
    # There may be more than are known now.
    is_partial: bool

    @property
    def automatic(self) -> list[Cause]:
        return self.verdicts + self.repairs


def may_have_been_withdrawn(verdict: Verdict, all_offered_until: float | None) -> bool:
    """Whether a device plugin may be withholding a GPU for this fault."""
    is_older = all_offered_until is not None and verdict.issue.since <= all_offered_until
    return bool(verdict.gpu and verdict.gpu.uuid) and not is_older


def forgotten_by_plugin(context: RepairContext) -> list[Verdict]:
    """List the faults that a device plugin has lost by its restart, or is about to."""
    state = context.journal.state
    return [
        each
        for each in context.monitor.verdicts()
        if (each.gpu and each.gpu.uuid in state.kept_fenced)
        or (state.has_paused_clients and may_have_been_withdrawn(each, state.all_offered_until))
    ]


@dataclass
class FenceNeeds:
    """Lists the causes of fences. The repairs note here what the journal does not say."""

    context: RepairContext
    # True while another process may have a repair that this one's journal lacks.
    may_lack_repair: bool = False
    # The title of this process's repair, and whether nobody has asked for it.
    repair_title: str = ""
    is_repair_automatic: bool = False
    # What waits for an automatic repair, under --quarantine.
    awaiting_reset: Sequence[Gpu] = ()
    awaits_reboot: bool = False
    # While a reset is due without --quarantine, what has held it back stays on show.
    is_reset_due: bool = False

    def wanted(self, *, with_verdicts: bool) -> Wanted:
        context, state = self.context, self.context.journal.state
        verdicts = causes.of_verdicts(context.monitor.verdicts()) if with_verdicts else []
        is_partial = self.may_lack_repair or not context.journal.is_loaded
        is_partial |= with_verdicts and not context.monitor.knows_verdicts
        repairs = [Cause("", gpu, is_quarantine=True) for gpu in self.awaiting_reset]
        repairs += [Cause("", is_quarantine=True)] if self.awaits_reboot else []
        granted: list[Cause] = []
        entry = state.repair
        if entry and entry.needs_fence and entry.procedure != MIG_LAYOUT:
            title = self.repair_title or "an interrupted repair"
            text = AUTOMATIC + title if self.is_repair_automatic else title
            # Once it has changed a GPU, it needs its fence whatever happens to the fleet.
            may_end = self.is_repair_automatic and entry.stage in (Stage.FENCE, Stage.WAIT)
            (repairs if may_end else granted).extend(Cause(text, gpu) for gpu in entry.gpus)
        # A change of layout sets no fence, and so leaves none.
        for each in state.unrestored.values() if state.fences else ():
            granted.append(Cause(f"GPU {each.gpu.index} could not be restored", each.gpu))
        if state.has_paused_clients or state.kept_fenced:
            granted = causes.of_verdicts(forgotten_by_plugin(context)) + granted
            is_partial |= not context.monitor.knows_verdicts
        return Wanted(verdicts, repairs, granted, is_partial)

    @property
    def keeps_place(self) -> bool:
        """Whether the journal has what an automatic repair is doing, or may have left."""
        state, may_be_automatic = self.context.journal.state, not self.repair_title
        return bool(state.unrestored) or (
            state.repair is not None and (self.is_repair_automatic or may_be_automatic)
        )
