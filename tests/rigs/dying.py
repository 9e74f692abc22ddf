"""Runs a command, and kills it just after its Nth effect: python dying.py N ARGUMENT..."""

import os
import signal
import sys

from gpuwarden.cli.main import main
from gpuwarden.driver.process import ChangeWorker
from gpuwarden.model.operations import Read
from gpuwarden.repair import programs, site_programs
from gpuwarden.repair.journal import Journal

left = int(sys.argv.pop(1))


def counted(function):
    async def wrapper(*args):
        global left
        result = await function(*args)
        left -= not isinstance(args[-1], Read)
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return wrapper


Journal.save = counted(Journal.save)
ChangeWorker.do = counted(ChangeWorker.do)
programs.run_to_the_end = site_programs.run_to_the_end = counted(programs.run_to_the_end)
main()
