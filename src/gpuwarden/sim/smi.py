"""Stands in for nvidia-smi's reset: python -m gpuwarden.sim.smi --gpu-reset -i IDS."""

import argparse
import os
import sys
from pathlib import Path

from gpuwarden.sim import SimError
from gpuwarden.sim.machine import Machine

_NOT_AVAILABLE, _NOT_FOUND, _OTHER = 3, 6, 255


def main() -> int:
    parser = argparse.ArgumentParser(prog="nvidia-smi")
    parser.add_argument("-r", "--gpu-reset", action="store_true", required=True)
    parser.add_argument("-i", "--id")
    ids = parser.parse_args().id
    machine = Machine(Path(os.environ["GPUWARDEN_SIM"]))
    everything = [gpu["uuid"] for gpu in machine.describe()["gpus"]]
    try:
        # As the real one does, it takes every GPU when none is named.
        for bus_id in machine.reset(*(ids.split(",") if ids else everything), like_smi=True):
            print(f"GPU {bus_id} was successfully reset.")
    except SimError as error:
        print(error)
        if "is not supported" in str(error):
            return _NOT_AVAILABLE
        return _NOT_FOUND if "there is no GPU" in str(error) else _OTHER
    return 0


if __name__ == "__main__":
    sys.exit(main())
