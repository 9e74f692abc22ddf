"""Checks whether the MPS control daemon answers."""

import os
import re

from gpuwarden.base.programs import TooMuchOutputError, run_program
from gpuwarden.integrations.kubernetes.plugin.settings import PluginSettings

PERIOD = 2.0
TIMEOUT = 3.0


async def mps_problem(settings: PluginSettings) -> str:
    """Return why the daemon is unusable, or an empty text if it answers."""
    pipes = settings.mps_pipe_dir
    environ = os.environ | {"CUDA_MPS_PIPE_DIRECTORY": str(pipes)}
    question = b"get_default_active_thread_percentage\n"
    try:
        output = await run_program([settings.mps_control], environ, TIMEOUT, question)
    except (TimeoutError, TooMuchOutputError):
        return f"the MPS control daemon at {pipes} gives no answer in {TIMEOUT:g} s; restart it"
    except OSError as error:
        return f"cannot run {settings.mps_control}: {error.strerror}; give --mps-control its path"
    if output.status == 0 and re.match(r"\s*[0-9]", output.text):
        return ""
    return f"no MPS control daemon answers at {pipes}; start it, or correct --mps-pipe-dir"
