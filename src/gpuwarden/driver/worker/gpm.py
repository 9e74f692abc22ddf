"""GPM's sample buffers, and the metrics that two of them give."""

import contextlib
from functools import lru_cache
from typing import Any, NamedTuple

import pynvml
from pynvml import NVMLError

from gpuwarden.driver.worker.layout import Handle

# The first drivers with GPM take 98 metrics in a call.
_MAX_PER_CALL = 96
# These bypass pynvml's slow lookup of attributes.
_code_of = pynvml.c_nvmlGpmMetric_t.nvmlReturn.__get__
_value_of = pynvml.c_nvmlGpmMetric_t.value.__get__
_slots_of = pynvml.c_nvmlGpmMetricsGet_t.metrics.__get__
_set_older = pynvml.c_nvmlGpmMetricsGet_t.sample1.__set__
_set_newer = pynvml.c_nvmlGpmMetricsGet_t.sample2.__set__


class Target(NamedTuple):
    """A GPU, or with an instance id and its MIG handles one of that GPU's slices."""

    gpu: Handle
    instance_id: int | None = None
    mig_handles: tuple[Handle, ...] = ()

    @property
    def handle(self) -> Handle:
        """The compute instances of a slice share its memory, so the first speaks for all."""
        return self.mig_handles[0] if self.mig_handles else self.gpu


class SamplePair:
    """The two latest samples of one device. Methods raise NVMLError."""

    def __init__(self) -> None:
        self._buffers: list[Any] = []

    def take(self, target: Target) -> None:
        """Overwrite the older sample."""
        while len(self._buffers) < 2:
            self._buffers.append(pynvml.nvmlGpmSampleAlloc())
        self._buffers.reverse()
        if target.instance_id is None:
            pynvml.nvmlGpmSampleGet(target.gpu, self._buffers[1])
        else:
            pynvml.nvmlGpmMigSampleGet(target.gpu, target.instance_id, self._buffers[1])

    def compare(self, metrics: list[int]) -> dict[int, tuple[int, float]]:
        """Each metric's return code and value."""
        try:
            results = {}
            for first in range(0, len(metrics), _MAX_PER_CALL):
                results.update(self._ask(metrics[first : first + _MAX_PER_CALL]))
            return results
        except NVMLError as error:
            if error.value != pynvml.NVML_ERROR_INVALID_ARGUMENT:
                raise
            # One id that the driver does not know may have spoiled the call for all.
            results = {}
            for metric in metrics:
                with contextlib.suppress(pynvml.NVMLError_InvalidArgument):
                    results.update(self._ask([metric]))
            if not results:
                raise
            return {metric: results.get(metric, (error.value, 0.0)) for metric in metrics}

    def free(self) -> None:
        while self._buffers:
            with contextlib.suppress(NVMLError):
                pynvml.nvmlGpmSampleFree(self._buffers.pop())

    def _ask(self, metrics: list[int]) -> dict[int, tuple[int, float]]:
        request = pynvml.c_nvmlGpmMetricsGet_t.from_buffer_copy(_blank_request(tuple(metrics)))
        _set_older(request, self._buffers[0])
        _set_newer(request, self._buffers[1])
        pynvml.nvmlGpmMetricsGet(request)
        return {
            metric: (_code_of(slot), _value_of(slot))
            for metric, slot in zip(metrics, _slots_of(request), strict=False)
        }


@lru_cache(maxsize=16)
def _blank_request(metrics: tuple[int, ...]) -> bytes:
    """Copied each time, so that no earlier answer can pass for a new one."""
    request = pynvml.c_nvmlGpmMetricsGet_t()
    request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
    request.numMetrics = len(metrics)
    for slot, metric in zip(request.metrics, metrics, strict=False):
        slot.metricId = metric
    return bytes(request)
