"""PYTHONPATH=tests python -m soak [--seed N] [--events N]"""

import argparse
import asyncio
import logging
import shutil
import sys
import tempfile
from pathlib import Path

from soak.isolation import isolate
from soak.run import MIN_EVENTS, soak


def main() -> int:
    parser = argparse.ArgumentParser(prog="soak", description="Drive the agent through faults.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--events", type=int, default=10_000)
    given = parser.parse_args()
    if given.events < MIN_EVENTS:
        parser.error(f"it takes {MIN_EVENTS} events to see every fault through")
    isolate()
    # It prints a traceback for each call whose client is killed.
    logging.getLogger("grpclib").setLevel(logging.CRITICAL)
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    if not asyncio.run(soak(folder, given.seed, given.events)):
        print(f"The agent's log, all events and the last page are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


sys.exit(main())
