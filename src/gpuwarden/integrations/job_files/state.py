"""What the job files say."""

from msgspec import Struct

from gpuwarden.model.addresses import Address


class FiledJob(Struct, frozen=True):
    """One line of a job file."""

    file: str
    address: Address
    # Empty for a file that has lines, but no usable one.
    job_id: str


class JobFiles(Struct, frozen=True):
    """The folder's contents at the last look."""

    # For each line, since when it has been there without a break.
    since: dict[FiledJob, float] = {}
    # False when the folder, or a file in it, could not be read.
    whole: bool = False
