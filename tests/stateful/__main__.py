"""Runs the stateful test, and prints what happened in it."""

import argparse
import sys
import time

from stateful.episode import BrokenRuleError, run

parser = argparse.ArgumentParser(prog="stateful", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--steps", type=int, default=1_000_000)
parser.add_argument("--episode", type=int, default=0, help="the first episode")
parser.add_argument("--trail", type=int, default=80, help="how many events a failure shows")
arguments = parser.parse_args()
try:
    counts = run(arguments.seed, arguments.steps, arguments.episode, arguments.trail)
except BrokenRuleError as error:
    sys.exit(str(error))
for what, count in sorted(counts.items()):
    print(f"{count:10.0f}  {what}")
print(f"No rule was broken in {counts['step']} steps ({time.process_time():.0f} s of CPU).")
