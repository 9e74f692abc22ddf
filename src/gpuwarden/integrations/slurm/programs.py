"""Runs Slurm's client programs."""

import re
from pathlib import Path

from gpuwarden.base.errors import ActionError
from gpuwarden.base.programs import ProgramOutput, TooMuchOutputError, run_program
from gpuwarden.integrations.slurm.settings import SlurmSettings

# scontrol takes 18 s to give up on a controller that is down.
TIMEOUT = 20.0
# Variables that begin like this change what is printed, or which cluster is asked.
_DROPPED = re.compile(
    r"SACCT_|SQUEUE_|SCONTROL_|SINFO_|SLURM_(CLUSTERS|JSON|YAML|TIME_FORMAT)|POSIXLY_"
)


class ProgramError(ActionError):
    """Slurm could not be asked. The message names the cause and the remedy."""

    @classmethod
    def of(cls, program: str, output: ProgramOutput) -> "ProgramError":
        """Explain why a call to the controller failed, from the last line that it printed."""
        said = (output.stderr or output.text.strip()).rpartition("\n")[2][:200]
        cause = said or f"status {output.status}"
        return cls(f"{program} failed ({cause}); check the controller with 'scontrol ping'")


class OutputLimitError(ProgramError):
    """A program has printed too much, and was ended."""


class MissingProgramError(ProgramError):
    """A program is not there, or may not be run."""


class Programs:
    """Runs Slurm's programs with a timeout, in an environment that leaves their output alone."""

    def __init__(self, settings: SlurmSettings) -> None:
        # The file that the programs are told to use.
        self.slurm_conf: Path | None = None
        self._folder = settings.programs
        self._environ = {k: v for k, v in settings.environ.items() if not _DROPPED.match(k)}

    async def run(self, program: str, *arguments: str, unix_times: bool = False) -> ProgramOutput:
        """Run a program to its end. Raises ProgramError."""
        conf = {"SLURM_CONF": str(self.slurm_conf)} if self.slurm_conf else {}
        conf |= {"SLURM_TIME_FORMAT": "%s"} if unix_times else {}
        path = self._folder.absolute() / program if self._folder else program
        try:
            return await run_program((path, *arguments), self._environ | conf, TIMEOUT)
        except TooMuchOutputError as error:
            raise OutputLimitError(f"{program} prints too much; run it to see why") from error
        except TimeoutError as error:
            raise ProgramError(
                f"{program} took over {TIMEOUT:.0f} s; check the controller with 'scontrol ping'"
            ) from error
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError | PermissionError)
            raise (MissingProgramError if is_missing else ProgramError)(
                f"cannot run {program}: {error.strerror}; give --slurm-bin the folder that has it"
            ) from error
