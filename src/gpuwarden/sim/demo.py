"""The demo's node, and its moving loads."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from gpuwarden.sim import SimError
from gpuwarden.sim.machine import Machine

_GPUS = "h100*2,b200,a100,t4"
_SLICES = (
    ("1", "1g.10gb", 0),
    ("1", "1g.10gb", 1),
    ("1", "2g.20gb", 2),
    ("1", "3g.40gb", 4),
    ("3", "3g.20gb", 0),
    ("3", "3g.20gb", 4),
)
_STEP = 1.0


def build(machine: Machine) -> None:
    """Create the demo's GPUs and slices."""
    machine.create(_GPUS)
    for gpu, profile, start in _SLICES:
        machine.add_slice(gpu, profile, start)


def move_loads(machine: Machine, now: float) -> None:
    """Give each device a wave of its own length, which rests at idle and at full load."""
    devices = []
    for gpu in machine.describe()["gpus"]:
        slices = [f"{gpu['index']}:{each['start']}" for each in gpu["slices"]]
        devices += slices if gpu["mig"] else [str(gpu["index"])]
    for number, device in enumerate(devices):
        wave = 0.5 + 0.6 * math.sin(now / (6 + 2 * number) + 2 * number)
        ratio = round(min(1.0, max(0.0, wave)), 2)
        machine.load(device, ratio, memory=int(ratio * 4 * 2**30))


@contextlib.contextmanager
def moving_loads(machine: Machine) -> Iterator[None]:
    """Keep changing the loads from a thread of its own."""
    stop = threading.Event()

    def keep_moving() -> None:
        while True:
            with contextlib.suppress(SimError):  # someone changed the machine under us
                move_loads(machine, time.time())
            if stop.wait(_STEP):
                return

    thread = threading.Thread(target=keep_moving, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
