"""The errors that are shown to the user."""

import contextlib
import errno
from collections.abc import Iterable, Iterator


class InputError(Exception):
    """An option or file is unusable. The message is one line with the cause and the remedy."""


@contextlib.contextmanager
def located(origin: object) -> Iterator[None]:
    """Put "ORIGIN: " before the message of an InputError that is raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " (did you mean X?)" for the nearest known word, or nothing when none is near."""
    import difflib  # a running agent and its worker seldom need it

    nearest = difflib.get_close_matches(word[:100], list(known), n=1)
    return f" (did you mean {nearest[0]}?)" if nearest else ""


class ActionError(Exception):
    """The driver, a scheduler or a program did not do as asked. The message says what to do."""


class NoAnswerError(ActionError):
    """An action got no answer, so it may or may not have taken effect."""


class WorkerDiedError(NoAnswerError):
    """The process that was to act has died. Unlike a hang, that is worth another try."""


def is_shortage(error: BaseException | None) -> bool:
    """Tell whether descriptors, threads or memory ran out, which says nothing about a file."""
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return error is not None and is_shortage(error.__cause__)
