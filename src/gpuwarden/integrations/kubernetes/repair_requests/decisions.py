"""Decides what becomes of the requests that this agent has not taken. `now` is the API server's."""

from collections.abc import Iterable

from msgspec.structs import replace

from gpuwarden.base.durations import DAY
from gpuwarden.base.errors import InputError
from gpuwarden.integrations.kubernetes.repair_requests.objects import Request, check_spec
from gpuwarden.model.cluster import MAX_MESSAGE, Phase, RepairStatus
from gpuwarden.model.tracking import shortened, timestamp

# An unfinished request gets its status again this often, to show that an agent still sees it.
HEARTBEAT = 300.0
ABANDONED_AFTER = 3 * HEARTBEAT
EXPIRES_AFTER = 3600.0
MAX_QUEUED = 50
KEPT_FOR, KEPT_COUNT = 30 * DAY, 20
# However many there are, so that whoever waits for one gets its result.
_KEPT_AT_LEAST = 3600.0


def final(phase: Phase, message: str, now: float) -> RepairStatus:
    message = shortened(message, MAX_MESSAGE)
    return RepairStatus(phase=phase, message=message, finished_at=timestamp(now))


def settled(request: Request, agent_id: str, now: float) -> RepairStatus | None:
    """Return the status of a request that this agent must not run, or else None."""
    status, unseen_for = request.status, now - request.seen_at
    if request.is_finished:
        return status
    if is_taken(request, agent_id):
        if unseen_for < ABANDONED_AFTER:
            return status
        message = (
            "the agent that had begun this repair is gone, and this one has no record of it; "
            "check the GPUs, and create another request if it is still needed"
        )
        return replace(
            status, phase=Phase.FAILED, waiting_for="", message=message, finished_at=timestamp(now)
        )
    if request.is_deleted:
        return final(Phase.CANCELLED, "it was deleted before it began", now)
    if request.is_restored:
        message = "it was restored from a backup, and may have run before; create another if needed"
        return final(Phase.REJECTED, message, now)
    if unseen_for > EXPIRES_AFTER:
        message = (
            "no agent saw this request for over an hour, so nothing was changed; create it again "
            "if it is still needed"
        )
        return final(Phase.EXPIRED, message, now)
    try:
        check_spec(request.spec)
    except InputError as error:
        return final(Phase.REJECTED, str(error), now)
    return None


def is_taken(request: Request, agent_id: str) -> bool:
    """Whether an agent may have begun a request that this one has no record of.

    An agent stores a request before it runs it. So one that names this agent and shows no progress
    was only claimed, as when the reply to that write was lost.
    """
    status = request.status
    if status.agent_id == agent_id:
        return bool(status.progress or request.is_automatic)
    return bool(status.agent_id) or status.phase in (Phase.WAITING, Phase.RUNNING)


def too_many(now: float) -> RepairStatus:
    message = f"this node has {MAX_QUEUED} requests in its queue; wait for them, or delete some"
    return final(Phase.REJECTED, message, now)


def outdated(requests: Iterable[Request], now: float) -> list[Request]:
    """List the finished requests that are to be deleted."""
    finished = [each for each in requests if each.is_finished and not each.is_deleted]
    # Those that changed nothing go first, so that they push no repair out of the audit trail.
    finished.sort(key=lambda each: (_has_run(each), each.seen_at, each.created_at), reverse=True)
    return [
        each
        for place, each in enumerate(finished)
        if now - each.seen_at > (KEPT_FOR if place < KEPT_COUNT else _KEPT_AT_LEAST)
    ]


def _has_run(request: Request) -> bool:
    was_refused = request.status.phase in (Phase.REJECTED, Phase.EXPIRED)
    return not (was_refused or request.spec.get("dryRun"))
