"""The reason of the agent's own drain, as Slurm stores it."""

from typing import NamedTuple

from gpuwarden.base.text import one_line

# A drain is the agent's own while its reason begins with this, so an operator can take it over.
_PREFIX = "gpuwarden:"
# Slurm adds its notes, such as "Not responding", behind this.
_JOINT = " : "
# The agent's own note. It outlasts a restart, and tells its request from an operator's.
REBOOT_NOTE = "reboot requested by gpuwarden"


class OwnReason(NamedTuple):
    text: str
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return _JOINT.join((f"{_PREFIX} {_plain(self.text)}", *self.notes))

    @property
    def without_text(self) -> str:
        """What Slurm has added."""
        return _JOINT.join(each for each in self.notes if each != REBOOT_NOTE)


def parse_own(reason: str) -> OwnReason | None:
    """Split the agent's reason into its text and notes. Returns None for someone else's."""
    if not reason.startswith(_PREFIX):
        return None
    text, *notes = reason.removeprefix(_PREFIX).split(_JOINT)
    text = text.strip()
    # A reason may be no more than its lead, such as "quarantine: ".
    return OwnReason(f"{text} " if text.endswith(":") else text, tuple(notes))


def _plain(text: str) -> str:
    """Change what Slurm would drop, or would take for its own."""
    text = " ".join(one_line(text).replace('"', "'").split()).replace(" :", ":")
    # Slurm 22.05 replaces a whole reason that has the note which it wants to add.
    for note in ("issued", "complete", "timed out"):
        text = text.replace(f"reboot {note}", f"reboot-{note}")
    return text.lstrip(": ")
