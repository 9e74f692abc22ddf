"""Says how a tracked repair has ended, also one that a crash has interrupted."""

from gpuwarden.model import control
from gpuwarden.model.cluster import MAX_MESSAGE, Phase, RepairAction
from gpuwarden.model.repairs import NOTHING_CHANGED, RESET, Stage
from gpuwarden.model.tracking import RepairEnding, RepairRecord, TrackedRepair, shortened
from gpuwarden.repair.procedure import ActiveRepair

_ONCE = "a request runs only once, so create another if it is still needed"
_NEXT = "a new automatic repair follows if it is still needed"
AUTOMATIC_STOPPED = f"the agent was stopped while this repair waited; {_NEXT}"


def of_reply(repair: TrackedRepair, reply: control.Reply) -> RepairEnding:
    if isinstance(reply, control.Cleared):
        return _of_clearing(reply)
    assert isinstance(reply, control.Finished)
    if reply.succeeded and repair.record.spec.dry_run:
        return RepairEnding(
            Phase.SUCCEEDED, "a dry run: nothing blocks it, and nothing was changed"
        )
    if reply.message.startswith(NOTHING_CHANGED):
        return RepairEnding(Phase.REJECTED, reply.message)
    # A layout for all GPUs skips those without MIG.
    which = "the GPUs" if repair.record.spec.gpus else "the GPUs that support MIG"
    return RepairEnding(repair.phase_after(reply), reply.message or f"{which} have that layout")


def of_error(repair: TrackedRepair, error: Exception) -> RepairEnding:
    """End a repair with an error, which is a rejection unless work on a GPU has begun."""
    return RepairEnding(Phase.FAILED if repair.record.ending else Phase.REJECTED, str(error))


def stopped(cancelled: RepairEnding) -> RepairEnding:
    return RepairEnding(Phase.CANCELLED, f"the agent was stopped, and {cancelled.message}; {_ONCE}")


def after_restore(repair: ActiveRepair, earlier: RepairEnding | None) -> RepairEnding:
    """Return what holds for a repair if its agent gets, or got, no further than this."""
    entry, errors = repair.entry, ". ".join(repair.errors)
    if entry.procedure != RESET:
        text = "the agent ended during this change, and the progress shows the GPUs that were done"
        return _failure(text, errors)
    title = f"the reset of GPU {' '.join(str(gpu.index) for gpu in entry.gpus)}"
    if entry.reset_at is not None and not errors:
        by = ", and was finished after a restart of the agent" if repair.is_recovered else ""
        return RepairEnding(Phase.SUCCEEDED, f"{title} succeeded{by}")
    if not repair.is_recovered or entry.reset_at is not None:
        return _failure(f"{title} did not succeed", errors)
    if earlier and not errors:  # it had failed before the crash
        return earlier
    if entry.stage in (Stage.RESET, Stage.RESTORE):
        text = f"the agent ended while nvidia-smi ran, so {title} may or may not have happened"
    else:
        text = f"the agent ended in the stage '{entry.stage}', before {title}"
    return _failure(text if errors else f"{text}; its setup is as it was", errors)


def after_restart(record: RepairRecord, boot_id: str) -> RepairEnding:
    """Return the result of a repair that was unfinished, once the journal has been dealt with."""
    advice = _NEXT if record.spec.automatic else _ONCE
    if record.ending and record.ending.phase is Phase.SUCCEEDED:
        return record.ending
    if not record.is_under_way and record.spec.action is not RepairAction.CLEAR_HEALTH:
        return RepairEnding(Phase.CANCELLED, f"the agent ended before this repair began; {advice}")
    if record.boot_id != boot_id:
        text = "the node was rebooted during this repair; check its GPUs and their layouts"
    elif record.ending:
        text = record.ending.message
    else:
        text = "the agent ended during this repair, and left nothing to finish or undo"
    return RepairEnding(Phase.FAILED, f"{text}; {advice}")


def _failure(text: str, detail: str) -> RepairEnding:
    return RepairEnding(
        Phase.FAILED, shortened(f"{text}: {detail}" if detail else text, MAX_MESSAGE)
    )


def _of_clearing(reply: control.Cleared) -> RepairEnding:
    texts = []
    for gpu in reply.gpus:
        cleared = [each.reason for each in gpu.cleared]
        if gpu.was_fenced:
            cleared.append("its fence")
        outcome = f"cleared {', '.join(cleared)}" if cleared else "nothing was cleared"
        texts.append(f"{gpu.title}: {outcome}")
        texts += [f"{each.reason} stays: {each.message}" for each in gpu.remaining]
    stays = any(each.action.is_fatal for gpu in reply.gpus for each in gpu.remaining)
    message = "; ".join(filter(None, (*texts, reply.unsaved)))
    return RepairEnding(Phase.FAILED if stays else Phase.SUCCEEDED, message)
