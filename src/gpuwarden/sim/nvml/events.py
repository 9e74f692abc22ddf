"""Event sets. A set gets no event from before its GPU was registered."""

import time
from bisect import bisect_right
from typing import Any

from gpuwarden.sim import drivers
from gpuwarden.sim.nvml.abi import NO_INSTANCE, Code, fill, number, point, put, require, target
from gpuwarden.sim.nvml.session import Session
from gpuwarden.sim.state import UNAVAILABLE_EVENT, XID_EVENT, Gpu


class EventSet(dict[int, int]):
    """For each registered GPU, the serial after which events are still to be delivered."""

    def __init__(self) -> None:
        # For each GPU, the mask of the types that were registered.
        self.types: dict[int, int] = {}


def _supported(session: Session, gpu: Gpu) -> int:
    has_both = drivers.has_unavailable_event(session.state.driver_version)
    return 0 if gpu.model.guest else XID_EVENT | UNAVAILABLE_EVENT * has_both


def nvmlDeviceGetSupportedEventTypes(session: Session, handle: Any, out: Any) -> None:
    put(out, _supported(session, session.gpu(handle)))


def nvmlEventSetCreate(session: Session, out: Any) -> None:
    require(session.state)
    point(target(out), session.allocate(EventSet()))


def nvmlEventSetFree(session: Session, events: Any) -> None:
    session.free(events, EventSet)


def nvmlDeviceRegisterEvents(session: Session, handle: Any, types: Any, events: Any) -> None:
    gpu = session.physical_gpu(handle)
    require(number(types) and not number(types) & ~_supported(session, gpu))
    positions = session.lookup(events, EventSet)
    positions.types[gpu.index] = positions.types.get(gpu.index, 0) | number(types)
    positions.setdefault(gpu.index, session.state.last_serial)


def nvmlEventSetWait_v2(session: Session, events: Any, out: Any, milliseconds: Any) -> None:
    positions = session.lookup(events, EventSet)
    deadline = time.monotonic() + number(milliseconds) / 1000
    while not _deliver(session, positions, out):
        require(not any(session.state.gpus[index].lost for index in positions), Code.GPU_IS_LOST)
        rest = deadline - time.monotonic()
        require(rest > 0, Code.TIMEOUT)
        time.sleep(min(rest, 0.05))


def _deliver(session: Session, positions: EventSet, out: Any) -> bool:
    state = session.state
    for index, position in positions.items():
        gpu = state.gpus[index]
        first = bisect_right(gpu.events, position, key=lambda event: event.serial)
        for event in map(gpu.events.__getitem__, range(first, len(gpu.events))):
            if event.kind & positions.types[index] and (event.gi is None or state.privileged):
                positions[index] = event.serial
                fill(
                    out,
                    eventType=event.kind,
                    eventData=event.xid,
                    gpuInstanceId=NO_INSTANCE if event.gi is None else event.gi,
                    computeInstanceId=NO_INSTANCE if event.gi is None else 0,
                )
                point(target(out).device, session.gpu_address(gpu))
                return True
    return False
