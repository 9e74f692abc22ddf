"""Pods under HAMi, whose GPU is in an annotation and not in the kubelet's id."""

import json
import math

import pytest

from gpuwarden.integrations.kubernetes.hami_annotation import DEVICES, SLICES, parse_groups
from gpuwarden.integrations.kubernetes.pod_runs import PodRuns
from gpuwarden.integrations.kubernetes.pods import PodReplacements, reduce_pod
from rigs.node import finish
from rigs.scheduled import owners, plugin, uid_of, unresolved

A, B = (f"GPU-{digit * 8}-1111-2222-3333-444444444444" for digit in "ab")
OWNER, SHARE = "gpuwarden_owner_info", "gpuwarden_owner_share_ratio"
STARTED = "2026-01-01T00:00:05Z"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{A},NVIDIA,3000,30:;", [[(A, 3000, None)]]),
        (f"{A},NVIDIA,3000,0:", [[(A, 3000, None)]]),
        (f"{A},NVIDIA,1,0:{B},NVIDIA,2,100:;", [[(A, 1, None), (B, 2, None)]]),
        (f";{B},NVIDIA,1,0:;;{A},NVIDIA,2,0:;;", [[], [(B, 1, None)], [], [(A, 2, None)]]),
        (f"{A},NVIDIA,1,0:;,,0,0:;", [[(A, 1, None)], []]),
        (f"{A}[1-2],NVIDIA,10240,0:;", [[(A, 10240, 2)]]),
        ("", [[]]),
    ],
)
def test_the_forms_of_the_annotation(text, expected):
    groups = parse_groups(text)
    assert [[(e.gpu_uuid, e.mib, e.slice_index) for e in group] for group in groups] == expected


def slices(*entries):
    keys = ("containerIndex", "deviceIndex", "gpuUUID", "migUUID")
    return json.dumps([dict(zip(keys, each, strict=False)) for each in entries])


@pytest.mark.parametrize(
    ("devices", "mig"),
    [
        (A, None),
        (f"{A},NVIDIA,-5,0:;", None),
        (f"{A},NVIDIA,{'9' * 5000},0:;", None),
        (f"{A},NVIDIA,٣,0:;", None),
        (f"{A}-1,NVIDIA,5,0:;", None),
        (f"{A},NVIDIA,5,0:;" * 1000, None),
        (f"{A},NVIDIA,5,0:;", "{"),
        (f"{A},NVIDIA,5,0:;", '[{"x":' + "[" * 30_000),
        (f"{A},NVIDIA,5,0:;", '["\ud800"]'),
        (f"{A},NVIDIA,5,0:;", slices((0, 0, B))),
        (f"{A},NVIDIA,5,0:;", slices((-1, 0, A))),
        (f"{A},NVIDIA,5,0:;", slices((0, 1, A))),
        (f"{A},NVIDIA,5,0:;", slices((0, 0, A), (0, 0, A))),
    ],
    ids=lambda each: ascii(each)[-24:],
)
def test_a_damaged_annotation_is_refused(devices, mig):
    with pytest.raises(ValueError, match=r"^hami\.io/"):
        parse_groups(devices, mig)


class Hami:
    """Three GPUs. The kubelet's ids always name GPU 0, which no pod gets."""

    def __init__(self, node):
        self.node, self.bodies, self._ids = node, {}, 0
        node.machine.create("h100*3")
        self.uuids = [node.gpu(index)["uuid"] for index in range(3)]
        node.start()
        self.restart()

    def restart(self):
        self._replacements = PodReplacements()

    def ids(self, count=1):
        self._ids += count
        return plugin(*(f"{self.uuids[0]}-{self._ids - each}" for each in range(count)))

    def text(self, template):
        """Expand {1} to GPU 1's UUID, and a full stop to the rest of an entry."""
        return template.replace(".", ",NVIDIA,1000,0:").format(*self.uuids)

    def place(self, name, annotation, *, init=(), phase="Running", **containers):
        """`init` and `containers` say how many devices each container asks for."""
        containers = containers or {"main": 1}
        limits = [{"limits": {"nvidia.com/gpu": str(n)} if n else {}} for n in init]
        self.bodies[name] = {
            "metadata": {
                "namespace": "ns",
                "name": name,
                "uid": uid_of(name),
                "annotations": {} if annotation is None else {DEVICES: self.text(annotation)},
            },
            "spec": {
                "initContainers": [{"name": f"i{n}", "resources": e} for n, e in enumerate(limits)],
                "containers": [{"name": each} for each in containers],
            },
            "status": {"phase": phase, "startTime": STARTED},
        }
        self.node.give(name, **{e: self.ids(n) if n else b"" for e, n in containers.items()})
        return self.bodies[name]

    def add_slice(self, start):
        self.node.add_slice(1, "1g.10gb", start)
        return next(each for each in self.node.gpu(1)["slices"] if each["start"] == start)

    def look(self):
        pods = self._replacements.mark((reduce_pod(e, ()) for e in self.bodies.values()), ())
        self.node.api = {"pods": pods, "pods_true_until": math.inf}
        return self.node.cycle(2)

    def doubts(self, gpu):
        agent = self.node.agent
        devices = [each for each in agent.snapshot.devices if each.gpu.index == gpu]
        return finish(agent.owners.doubts(devices, agent.snapshot))

    def explained(self):
        (resolver,) = (e for e in self.node.agent.owners.resolvers if e.source == "kubelet")
        steps = [
            (*resolver.explain(e), resolver.remedy(why)) for e, why in resolver.unresolved.items()
        ]
        return "\n".join(step for each in steps for step in each)


@pytest.fixture
def hami(scheduled):
    return Hami(scheduled)


def allocated(scrape):
    return [scrape.value("gpuwarden_device_allocated", gpu=gpu, gi=None) for gpu in range(3)]


def containers(scrape):
    found = scrape.find(OWNER, source="kubelet")
    return sorted((each.labels["container"], int(each.labels["gpu"])) for each in found)


def test_the_annotation_names_the_gpu_and_the_memory_the_share(hami):
    hami.place("small", "{1},NVIDIA,10000,90:;")
    hami.place("large", "{1},NVIDIA,30000,0:;")
    scrape = hami.look()
    assert owners(scrape) == [("large", "1", ""), ("small", "1", "")]
    assert [scrape.value(SHARE, pod=pod) for pod in ("small", "large")] == [0.25, 0.75]
    assert (allocated(scrape), unresolved(scrape)) == ([0, 1, 0], {})

    hami.place("unlimited", "{1},NVIDIA,0,0:;")
    assert [each.value for each in hami.look().find(SHARE)] == [pytest.approx(1 / 3, abs=1e-4)] * 3


@pytest.mark.parametrize(
    ("annotation", "init", "asked", "expected"),
    [
        ("{1}.{2}.;", (), {"z": 2}, [("z", 1), ("z", 2)]),
        ("{2}.;;{1}.;", (), {"z": 1, "log": 0, "a": 1}, [("a", 1), ("z", 2)]),
        # Before 2.9, without init containers, and at times without those that have no GPU.
        ("{1}.;{2}.;", (0,), {"a": 1, "b": 1}, [("a", 1), ("b", 2)]),
        ("{1}.;,,0,0:;", (), {"log": 0, "a": 1, "proxy": 0}, [("a", 1)]),
        (";{1}.;", (0,), {"a": 1}, [("a", 1)]),
        ("{2}.;{1}.;", (1,), {"a": 1}, [("a", 1)]),
    ],
)
def test_each_container_gets_its_own_devices(hami, annotation, init, asked, expected):
    hami.place("pod", annotation, init=init, **asked)
    assert containers(hami.look()) == expected


@pytest.mark.parametrize("main", [0, 1])
def test_the_gpu_of_an_init_container_is_not_free_until_it_has_ended(hami, main):
    body = hami.place("pod", "{2}.;" + "{1}." * main + ";", init=(1,), phase="Pending", a=main)
    assert allocated(hami.look()) == [0, main, None]
    assert hami.doubts(2)
    assert "init container i0 of pod ns/pod" in hami.explained()
    ended = {"name": "i0", "state": {"terminated": {"exitCode": 0}}}
    body["status"]["initContainerStatuses"] = [ended]
    assert (allocated(scrape := hami.look()), unresolved(scrape)) == ([0, main, 0], {})


def test_a_sidecar_that_the_kubelet_lists_is_an_owner(hami):
    body = hami.place("pod", "{2}.;{1}.;", init=(1,), a=1)
    body["spec"]["initContainers"][0]["restartPolicy"] = "Always"
    hami.node.pods["pod"]["i0"] = hami.ids()
    assert (containers(scrape := hami.look()), unresolved(scrape)) == ([("a", 1), ("i0", 2)], {})


def test_without_pod_metadata_no_gpu_is_free_or_owned(hami):
    hami.place("pod", "{1}.;")
    scrape = hami.node.cycle(2)
    assert (owners(scrape), allocated(scrape)) == ([], [None] * 3)
    assert unresolved(scrape) == {"no_pod_metadata": 1}
    assert all(hami.doubts(gpu) for gpu in range(3))
    assert "give --pod-metadata" in hami.explained()


@pytest.mark.parametrize(
    ("annotation", "reason", "cause"),
    [
        (None, "bad_annotation", "has no annotation"),
        ("", "bad_annotation", "other numbers of devices"),
        ("\x1b[2J<b>", "bad_annotation", "an entry that is not"),
        ("{1}.{2}.;", "bad_annotation", "other numbers of devices"),
        ("{1}.;{2}.;", "bad_annotation", "other numbers of devices"),
        (A + ".;", "not_found", f"it has {A}"),
    ],
)
def test_a_pod_with_a_bad_annotation_may_be_on_any_gpu(hami, annotation, reason, cause):
    hami.place("good", "{2}.;")
    hami.place("bad", annotation)
    scrape = hami.look()
    assert (owners(scrape), allocated(scrape)) == ([("good", "2", "")], [None, None, 1])
    assert unresolved(scrape) == {reason: 1}
    assert hami.doubts(0)
    assert cause in hami.explained()
    assert "\x1b" not in hami.explained()


def test_a_pod_that_is_still_being_admitted_is_not_blamed(hami):
    body = hami.place("pod", "{1}.;{2}.;", phase="Pending", a=1, b=0)
    del body["status"]["startTime"]
    assert (owners(scrape := hami.look()), unresolved(scrape)) == ([], {"unconfirmed": 1})


def test_an_annotation_alone_takes_no_gpu(hami):
    hami.place("without-gpu", "{1}.;{1}.;", init=(0,), a=0)
    hami.place("finished", "{1}.;", phase="Succeeded")
    hami.place("other-vendor", None, a=0)["metadata"]["annotations"] = {
        "hami.io/dcu-devices-allocated": "DCU-0,DCU,100,0:;"
    }
    hami.node.give("other-vendor", a=plugin("DCU-0-fake-1", resource="hygon.com/dcunum"))
    assert (allocated(scrape := hami.look()), unresolved(scrape)) == ([0, 0, 0], {})

    hami.place("other-plugin", "{1}.;{1}.;", init=(1,), phase="Pending", a=1)
    hami.node.give("other-plugin", a=plugin(hami.uuids[2]))
    assert (owners(scrape := hami.look()), unresolved(scrape)) == ([("other-plugin", "2", "")], {})


def written(key, at):
    return {"time": at, "fieldsV1": {"f:metadata": {"f:annotations": {f"f:{key}": {}}}}}


@pytest.mark.parametrize("edit", ["{2}.;", "{1},NVIDIA,1,0:;", "damaged", None])
def test_an_edit_after_the_start_moves_no_pod_and_no_bill(hami, edit):
    hami.place("other", "{1}.;")
    metadata = hami.place("pod", "{1}.;")["metadata"]
    hami.look()
    metadata["annotations"] = {} if edit is None else {DEVICES: hami.text(edit)}
    scrape = hami.look()
    assert (scrape.value(SHARE, pod="pod", gpu=1), allocated(scrape)) == (0.5, [0, 1, 0])

    hami.restart()
    assigned = written("hami.io/vgpu-time", "2026-01-01T00:00:00Z")
    metadata["managedFields"] = [
        {"fieldsV1": {"f:metadata": 1}},
        assigned,
        written(DEVICES, STARTED),
    ]
    scrape = hami.look()
    assert (owners(scrape), allocated(scrape)) == ([("other", "1", "")], [None, 1, None])


def test_a_copied_annotation_that_hami_has_confirmed_counts(hami):
    """The scheduler takes over no field to which it writes the same value."""
    entries = [written(DEVICES, "2026-01-01T00:00:00Z"), written("hami.io/vgpu-time", STARTED)]
    hami.place("pod", "{1}.;")["metadata"]["managedFields"] = entries
    assert owners(hami.look()) == [("pod", "1", "")]


def test_a_gpu_on_which_a_pod_works_against_its_annotation_is_not_free(hami):
    hami.place("pod", "{1}.;")
    hami.node.process(100, "pod")
    hami.node.machine.load("2", 0.5, pid=100)
    scrape = hami.look()
    assert allocated(scrape) == [0, 1, None]
    assert scrape.value(OWNER, source="process", pod="pod", gpu=2) == 1


def test_slices_in_both_forms(hami):
    first, second = hami.add_slice(5), hami.add_slice(2)
    hami.place("by-index", "{1}[0-1].;")
    annotations = hami.place("by-uuid", "{1}.;")["metadata"]["annotations"]
    annotations[SLICES] = slices((0, 0, hami.uuids[1], first["uuid"]))
    scrape = hami.look()
    expected = [("by-index", "1", str(second["gi"])), ("by-uuid", "1", str(first["gi"]))]
    assert (owners(scrape), unresolved(scrape)) == (expected, {})

    # Like DRA, HAMi makes slices again in the same place.
    hami.node.kubelet_up = False
    assert owners(hami.look()) == []


def test_a_slice_that_is_not_there_leaves_its_gpu_in_doubt(hami):
    part = hami.add_slice(0)
    hami.place("gone", "{1}[0-3].;")
    annotations = hami.place("not-yet", "{1}.;")["metadata"]["annotations"]
    annotations[SLICES] = slices((0, 0, hami.uuids[1]))
    annotations = hami.place("elsewhere", "{2}.;")["metadata"]["annotations"]
    annotations[SLICES] = slices((0, 0, hami.uuids[2], part["uuid"]))
    scrape = hami.look()
    assert (owners(scrape), unresolved(scrape)) == ([], {"not_found": 2, "unconfirmed": 1})
    assert scrape.value("gpuwarden_device_allocated", gpu=1, gi=part["gi"]) is None
    assert allocated(scrape) == [0, None, None]


def test_a_pod_that_no_agent_saw_gets_a_record_without_a_gpu_or_seconds(hami):
    body = hami.place("pod", "{1}.;", phase="Succeeded")
    body["spec"]["containers"][0]["resources"] = {"limits": {"a/gpu": "1", "a/gpumem": "1000"}}
    times = {"startedAt": STARTED, "finishedAt": "2026-01-01T00:01:00Z"}
    body["status"]["containerStatuses"] = [{"name": "main", "state": {"terminated": times}}]
    hami.look()
    node, offers = hami.node, {"a/gpu": [f"{each}-0" for each in hami.uuids]}
    runs = PodRuns(0, (), node.clock, lambda: 0)
    runs.take(node.api["pods"])
    (run,) = runs.runs(node.kubernetes_state(), node.seen.inventory, offers)
    assert [(gpu.uuid, gpu.model, part) for gpu, part in run.devices] == [
        ("", "NVIDIA H100 80GB HBM3", None)
    ]
