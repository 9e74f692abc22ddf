"""Reads the API server's replies, for the agent's client and that of `gpuwarden cluster`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from httpx2 import Response

# A Kubernetes object, as decoded from JSON.
Body = Mapping[str, Any]


class ApiError(Exception):
    """The API server refused a request, with the HTTP status `code`."""

    def __init__(self, code: int, message: object) -> None:
        super().__init__(message or f"the API server answered with status {code}")
        self.code = code


@contextlib.contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    """Suppress an ApiError that has one of these HTTP statuses."""
    try:
        yield
    except ApiError as error:
        if error.code not in codes:
            raise


def message_of(refusal: "Response") -> object:
    """Return the message of a refusal whose body has been read."""
    try:
        return refusal.json()["message"]
    except (ValueError, TypeError, KeyError):  # a proxy may have answered
        return refusal.text


def time_of(date: str) -> float | None:
    """Return the Unix time in a reply's header Date, if it has one."""
    from email.utils import parsedate_to_datetime  # few agents need it

    try:
        return parsedate_to_datetime(date).timestamp()
    except ValueError:
        return None


def annotations_of(body: Body) -> dict[str, str]:
    return body["metadata"].get("annotations") or {}


def labels_of(body: Body) -> dict[str, str]:
    return body["metadata"].get("labels") or {}


def owners_of(body: Body) -> dict[str, str]:
    """Return the names of an object's owners, by their kind."""
    references = body["metadata"].get("ownerReferences") or ()
    return {each.get("kind"): each.get("name", "") for each in references}
