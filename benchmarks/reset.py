"""Times the reset of a free GPU with seven slices, through the agent of an 8-GPU node."""

import tempfile
import time
from pathlib import Path

from gpuwarden.sim.machine import Machine
from rigs.repair_node import RepairNode
from timings import report

RUNS = 10
MAX_SECONDS = 3.0


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        repair_node = RepairNode(Path(folder), Machine(Path(folder, "machine")))
        repair_node.machine.create("h100*8")
        for start in range(7):
            repair_node.machine.add_slice("0", "1g.10gb", start)
        seconds = []
        try:
            repair_node.serve("--interval", "5s")
            for _ in range(RUNS):
                began = time.perf_counter()
                command = repair_node.begin("reset", 0, "--yes")
                steps = {line[:3]: time.perf_counter() for line in command.stdout}
                assert command.wait() == 0
                in_smi = steps["6/7"] - steps["5/7"]
                seconds.append(time.perf_counter() - began - in_smi)
        finally:
            repair_node.stop()
    report("a reset, without nvidia-smi", seconds)
    if max(seconds) > MAX_SECONDS:
        raise SystemExit(f"that is more than {MAX_SECONDS:g} s")


if __name__ == "__main__":
    main()
