"""Stands in for `nvidia-smi -L` and `--query-gpu`, from the simulated machine's own state.

It logs its arguments in that machine's folder. SMI_SAYS=COLUMN=TEXT overrides one column.
"""

import json
import os
import sys
from pathlib import Path

from gpuwarden.sim import MACHINE_FILE


def columns_of(state, gpu):
    absent = "[N/A]"
    return {
        "uuid": gpu.uuid,
        "index": gpu.index,
        "name": gpu.model.name,
        "pci.bus_id": gpu.bus_id,
        "driver_version": state.driver_version,
        "mig.mode.current": "Enabled" if gpu.mig else "Disabled",
        "memory.total": gpu.model.memory_mib,
        "memory.used": sum(each.memory for each in gpu.all_loads) >> 20,
        "power.draw": f"{gpu.watts:.2f}",
        "utilization.gpu": absent if gpu.mig else round(100 * gpu.ratio),
        "fan.speed": absent,
    }


def describe(folder):
    """Return each GPU's lines for `-L`, and its columns."""
    from gpuwarden.sim.state import Store

    state, found = Store(folder).load(), []
    for gpu in state.gpus:
        lines = [f"GPU {gpu.index}: {gpu.model.name} (UUID: {gpu.uuid})"]
        for number, each in enumerate(gpu.instances):
            lines += [f"  MIG {each.profile}     Device  {number}: (UUID: {gpu.mig_uuid(each)})"]
        found.append((lines, columns_of(state, gpu)))
    return found


def description(folder):
    """Describe each state only once, since importing the simulation takes most of a call's time."""
    state, path = (folder / MACHINE_FILE).read_text(), folder / "smi.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    if state not in known:
        known = {state: describe(folder)}
        path.write_text(json.dumps(known))
    return known[state]


def main(args):
    folder = Path(os.environ["GPUWARDEN_SIM"])
    with (folder / "smi.log").open("a") as log:
        print(*args, file=log)
    for lines, known in description(folder):
        if args == ["-L"]:
            print(*lines, sep="\n")
            continue
        if said := os.environ.get("SMI_SAYS"):
            known.update([said.split("=")])
        asked = args[0].removeprefix("--query-gpu=").split(",")
        if unknown := [each for each in asked if each not in known]:
            print(f'Field "{unknown[0]}" is not a valid field to query.')
            return 2
        print(", ".join(str(known[each]) for each in asked))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
