"""What the agent does for the commands that come through the control socket."""

import logging

from gpuwarden.agent.health import Health
from gpuwarden.model.addresses import find_gpu
from gpuwarden.model.control import Cleared, ClearedGpu, ClearHealth

log = logging.getLogger(__name__)


async def clear_health(health: Health, request: ClearHealth) -> Cleared:
    """Raises InputError, before anything is cleared."""
    known = [board.gpu for board in health.judge.boards]
    results, unsaved = [], ""
    for gpu in dict.fromkeys([find_gpu(name, known) for name in request.gpus]):
        before = health.judge.issues_of_gpu(gpu.uuid)
        unsaved = await health.clear(gpu.uuid)
        remaining = health.judge.issues_of_gpu(gpu.uuid)
        cleared = tuple(each for each in before if each not in remaining)
        if cleared:
            reasons = ", ".join(each.reason for each in cleared)
            log.info("the operator has cleared %s on %s", reasons, gpu.title)
        results.append(ClearedGpu(gpu.title, cleared, tuple(remaining)))
    return Cleared(tuple(results), unsaved)
