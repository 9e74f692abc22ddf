"""HAMi's annotations, which a pod's author can write."""

from fuzz.parser import KIB, Parser, cases, printed, refused
from gpuwarden.integrations.kubernetes import hami
from gpuwarden.integrations.kubernetes.hami_annotation import DEVICES, SLICES
from gpuwarden.integrations.kubernetes.pods import reduce_pod
from gpuwarden.integrations.kubernetes.state import Assignment
from test_hami import A, B, slices, test_the_forms_of_the_annotation

_THREE = f"{A},NVIDIA,1,0:;{A},NVIDIA,1,0:{B},NVIDIA,1,0:;"
_SPEC = {
    "initContainers": [{"name": "init", "resources": {"limits": {"nvidia.com/gpu": "1"}}}],
    "containers": [{"name": "a"}, {"name": "b"}],
}


def _is_usable(annotations: dict[str, str]) -> bool:
    metadata = {"namespace": "ns", "name": "pod", "uid": "1", "annotations": annotations}
    pod = reduce_pod({"metadata": metadata, "spec": _SPEC}, ())
    assert pod.hami
    for names in ("a", "aa", "ab"):
        listed = [Assignment(pod.name, name, f"{A}-{n}") for n, name in enumerate(names)]
        found = hami.match(listed, pod, is_watching=True)
        if isinstance(found, hami.Unproven):
            refused(found.cause)
            continue
        # No annotation gets a pod more devices than the kubelet has given it.
        assert list(found) == listed
        assert all(e.gpu_uuid in annotations[DEVICES] and e.mib >= 0 for e in found.values())
    assert len(hami.init_devices(pod, ())) <= 1
    return not pod.hami.problem


def devices_annotation(data: bytes) -> bool:
    return _is_usable({DEVICES: printed(data)})


def slices_annotation(data: bytes) -> bool:
    return _is_usable({DEVICES: _THREE, SLICES: printed(data)})


_SLICES = (slices((1, 1, B, "MIG-" + B[4:]), (0, 0, A)), "[]")
# The API server takes 256 KiB of annotations.
PARSERS = [
    Parser(devices_annotation, (_THREE, *cases(test_the_forms_of_the_annotation)), 256 * KIB),
    Parser(slices_annotation, _SLICES, 256 * KIB),
]
