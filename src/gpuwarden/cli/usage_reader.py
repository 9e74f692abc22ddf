"""Fetches usage records from the running agent, or else from its file."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpuwarden.agent import settings
from gpuwarden.base.backoff import Backoff
from gpuwarden.base.errors import InputError
from gpuwarden.cli.arguments import agent_flags
from gpuwarden.cli.client import NoAgentError, connect, is_vacant
from gpuwarden.model.usage import UsageRecord
from gpuwarden.usage.store import store_path
from gpuwarden.usage.store_types import SOCKET_NAME, Question, RecordsAnswer, Selection

# A busy agent closes the connection, and is asked again for so long.
_BUSY_TIMEOUT = 10.0


class Found(NamedTuple):
    """The records that match."""

    # By their start.
    records: list[UsageRecord]
    # What is missing or out of date.
    warnings: list[str]
    is_from_agent: bool
    has_only_own: bool


class Reader:
    """Reads the records of the agent that the options name. Raises InputError."""

    def __init__(self, state_dir: str | None, config: str | None) -> None:
        flags = agent_flags(state_dir, config)
        folder = settings.given_state_dir(flags, os.environ) or _default_folder()
        self._socket, self._file = folder / SOCKET_NAME, _file_in(folder)

    def read(self, selections: Sequence[Selection]) -> Found:
        """Return the records that match any of the selections."""
        try:
            return _collect(self._ask_agent, selections, is_from_agent=True)
        except NoAgentError:
            return _collect(self._ask_file, selections, is_from_agent=False)

    def _ask_agent(self, question: Question) -> RecordsAnswer:
        deadline, backoff = time.monotonic() + _BUSY_TIMEOUT, Backoff(0.05, 1, jitter=0.5)
        while time.monotonic() < deadline:
            try:
                with connect(self._socket) as connection, connection.makefile("rb") as replies:
                    connection.sendall(msgspec.json.encode(question) + b"\n")
                    if (line := replies.readline()).endswith(b"\n"):
                        return msgspec.json.decode(line, type=RecordsAnswer)
            except ConnectionError:
                pass
            except (OSError, ValueError) as error:
                raise InputError(f"the agent did not answer ({error}); see its log") from error
            time.sleep(backoff.next())
        raise InputError("the agent is busy with other questions about usage; try again later")

    def _ask_file(self, question: Question) -> RecordsAnswer:
        from gpuwarden.usage import store_file

        path, selection = self._file, question.selection
        try:
            if path.is_file():  # SQLite would not say that it is a matter of rights
                path.open("rb").close()
            if question.after is not None:
                return RecordsAnswer(*store_file.read_page(path, selection, question.after))
            records, _, damaged = store_file.read_running(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            if path.parent.is_dir():
                return RecordsAnswer(problem=f"no agent has saved usage records in {path} yet")
            raise InputError(
                f"there are no usage records at {path}; start the agent, or give its --state-dir"
            ) from error
        except PermissionError as error:
            raise InputError(
                f"no agent is running that keeps usage records, and this user may not read {path}; "
                "try again when it runs, or run as the agent's user"
            ) from error
        except store_file.UnusableFileError as error:
            raise InputError(
                f"cannot use {path}: {error}; run the release that wrote it, or start the agent, "
                "which sets a damaged file aside"
            ) from error
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check its disk") from error
        selected = list(filter(selection.matches, records))
        problem = "no agent is counting, so a running record may have ended" if selected else ""
        return RecordsAnswer(selected, 0, damaged, problem)


def _collect(
    ask: Callable[[Question], RecordsAnswer],
    selections: Sequence[Selection],
    *,
    is_from_agent: bool,
) -> Found:
    answers = [answer for each in selections for answer in _pages(ask, each)]
    # A record that has ended meanwhile comes again, on a later page.
    by_id = {record.id: record for answer in answers for record in answer.records}
    records = sorted(
        by_id.values(), key=lambda e: (e.start, e.gpu.index or 0, e.gpu.instance_id or 0)
    )
    warnings = list(dict.fromkeys(each.problem for each in answers if each.problem))
    if damaged := sum(each.damaged for each in answers):
        warnings.append(f"damaged records are left out: {damaged}")
    return Found(records, warnings, is_from_agent, any(each.has_only_own for each in answers))


def _pages(
    ask: Callable[[Question], RecordsAnswer], selection: Selection
) -> Iterator[RecordsAnswer]:
    after = None
    while True:
        answer = ask(Question(selection, after))
        if answer.refusal:
            raise InputError(answer.refusal)
        yield answer
        if (after := answer.next) is None:
            return


def _file_in(folder: Path) -> Path:
    return store_path(folder, is_simulated=bool(os.environ.get(settings.SIM_VARIABLE)))


def _default_folder() -> Path:
    """Choose the system's state folder, unless this user has an agent of their own."""
    own, system = settings.default_state_dir(os.environ), settings.SYSTEM_STATE_DIR
    if os.path.lexists(own / SOCKET_NAME) and not is_vacant(own / SOCKET_NAME):
        return own
    has_own_file = os.path.lexists(_file_in(own))
    if not os.path.lexists(system) or (has_own_file and is_vacant(system / SOCKET_NAME)):
        return own
    return system
