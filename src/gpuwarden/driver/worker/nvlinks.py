"""Reads which NVLinks of a GPU are up, and where they lead."""

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.batch import field_values
from gpuwarden.driver.worker.errors import permanent_item_reason
from gpuwarden.driver.worker.library import Handle
from gpuwarden.model import nvlinks

_LINKS = range(pynvml.NVML_NVLINK_MAX_LINKS)
_STATE_ITEMS = tuple((pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link) for link in _LINKS)


class LinkReader:
    """The getter of one GPU's links. It asks for a link's far end only when the link comes up."""

    def __init__(self) -> None:
        self._ends: dict[int, int] = {}

    def __call__(self, gpu: Handle) -> dict[int, int]:
        states = _states_in_one_call(gpu) or _states_one_by_one(gpu)
        if not states:
            raise NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self._ends = {
            link: self._ends[link] if link in self._ends else _far_end(gpu, link)
            for link, is_up in states.items()
            if is_up
        }
        return self._ends


def _states_in_one_call(gpu: Handle) -> dict[int, bool]:
    """Return nothing on a driver that lacks the field. A link that sleeps counts as up."""
    try:
        answers = field_values(gpu, _STATE_ITEMS)
    except NVMLError as error:
        _raise_unless_refused(error.value)
        return {}
    states = {}
    for link, answer in enumerate(answers):
        if answer.nvmlReturn == pynvml.NVML_SUCCESS:
            states[link] = answer.value.uiVal != pynvml.NVML_NVLINK_STATE_INACTIVE
        else:
            _raise_unless_refused(answer.nvmlReturn)
    return states


def _states_one_by_one(gpu: Handle) -> dict[int, bool]:
    states = {}
    for link in _LINKS:
        try:
            states[link] = bool(pynvml.nvmlDeviceGetNvLinkState(gpu, link))
        except pynvml.NVMLError_InvalidArgument:  # past the last link
            break
        except NVMLError as error:
            _raise_unless_refused(error.value)
    return states


def _far_end(gpu: Handle, link: int) -> int:
    try:
        kind = pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return nvlinks.SWITCH
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_GPU:
            return nvlinks.end_at(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu, link).busId)
    except NVMLError as error:
        _raise_unless_refused(error.value)
    return nvlinks.UNKNOWN_END


def _raise_unless_refused(code: int) -> None:
    """Fail the whole reading, since a link that could not be read would look down."""
    if not permanent_item_reason(code):
        raise NVMLError(code)
