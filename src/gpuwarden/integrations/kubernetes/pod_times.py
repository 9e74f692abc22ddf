"""Reads from a pod's object when it held its devices, and how many it asked for."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from gpuwarden.integrations.kubernetes.replies import Body
from gpuwarden.integrations.kubernetes.state import FINISHED, PodTimes

# A pod has its devices while its images are pulled. So much of that wait is not counted.
FREE_START = 30.0


def times_of(pod: Body) -> PodTimes:
    status, is_terminating = pod.get("status") or {}, bool(pod["metadata"].get("deletionTimestamp"))
    if (admitted := _time(status.get("startTime"))) is None:
        return PodTimes()
    main = status.get("containerStatuses") or ()
    containers = (*(status.get("initContainerStatuses") or ()), *main)
    running = [state for each in containers if (state := _state(each, "running"))]
    ended = [state for each in containers if (state := _state(each, "terminated"))]
    # A container that could not be started has a time in 1970.
    starts = [at for at in _times((*running, *ended), "startedAt") if at >= admitted]
    ends = [at for at in _times(ended, "finishedAt") if at >= admitted]
    # The time of the first start is forgotten, and the last end may lie before a long back-off.
    has_restarted = any(each.get("restartCount") for each in containers)
    start = min((*starts, admitted + FREE_START)) if starts else None
    # Before Kubernetes 1.27, a pod that is deleted keeps its phase.
    is_over = status.get("phase") in FINISHED or (is_terminating and len(ended) == len(containers))
    is_end_known = ends and len(ends) == len(ended) and not running
    has_end = is_over and is_end_known and not (has_restarted and is_terminating)
    return PodTimes(admitted, admitted if has_restarted else start, max(ends) if has_end else None)


def resources_of(pod: Body) -> tuple[tuple[str, int], ...]:
    """Count a pod's extended resources. An init container's devices pass on to the others."""
    spec, counts = pod.get("spec") or {}, Counter[str]()
    sidecars = [e for e in spec.get("initContainers") or () if e.get("restartPolicy") == "Always"]
    for container in (*sidecars, *(spec.get("containers") or ())):
        for name, count in ((container.get("resources") or {}).get("limits") or {}).items():
            if "/" in name and str(count).isdecimal():
                counts[name] += int(count)
    return tuple(sorted((+counts).items()))


def _state(container: Body, name: str) -> Body | None:
    found: Body | None = (container.get("state") or {}).get(name)
    return found


def _times(states: Iterable[Body], key: str) -> list[float]:
    return [at for each in states if (at := _time(each.get(key))) is not None]


def _time(text: str | None) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return datetime.fromisoformat(text or "").timestamp()
    return None
