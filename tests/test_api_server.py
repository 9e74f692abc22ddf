"""The API server's faults and versions, at its socket."""

import asyncio
import math
from functools import partial

import pytest

from gpuwarden.agent.settings import load_settings
from gpuwarden.base.errors import InputError
from gpuwarden.integrations.kubernetes.claim_status import ClaimStatuses, reported_uuid
from gpuwarden.integrations.kubernetes.pods import PodReplacements, reduce_pod, watch_pods
from gpuwarden.integrations.kubernetes.resource_slices import (
    published_uuids,
    reduce_slice,
    watch_slices,
)
from gpuwarden.integrations.kubernetes.state import DraDevice
from rigs.agent import until
from rigs.api import FakeApi

GPU, MIG, OTHER = (
    f"{kind}0000000-0000-0000-0000-000000000000" for kind in ("GPU-1", "MIG-2", "MIG-3")
)
DEVICE = DraDevice("ns", "claim", "pool", "dev")


def pod(name, **metadata):
    return {
        "metadata": {"name": name, "namespace": "ns", "uid": name, "resourceVersion": "2"}
        | metadata
    }


def resource_slice(generation, count, version="v1", **uuids):
    def device(name, uuid):
        facts = {"attributes": {"uuid": {"string": uuid}} if uuid else {}}
        return {"name": name} | ({"basic": facts} if version == "v1beta1" else facts)

    pool = {"name": "pool", "generation": generation, "resourceSliceCount": count}
    devices = [device(*each) for each in uuids.items()] or None
    return {"metadata": {"uid": "s"}, "spec": {"pool": pool, "devices": devices}}


def claim(data, device="dev"):
    entry = {"driver": "gpu.nvidia.com", "pool": "pool", "device": device, "data": data}
    return {"status": {"devices": [entry]}}


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.watch.FIRST_RETRY", 0.02)
    return FakeApi(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[" + "a," * 30_000 + "]", "over 20000 items"), ("a: b", "not a kubeconfig")],
    ids=["large", "other"],
)
def test_an_unusable_kubeconfig_takes_the_source_down_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "kubeconfig").write_text(text)
    watch = watch_pods("node1", [], lambda: None)

    async def scenario():
        running = asyncio.create_task(watch.run(path))
        status = await until(watch.status)
        running.cancel()
        return status

    assert cause in asyncio.run(scenario()).problem


def test_the_pod_watch_survives_expiry_rotation_and_missing_rights(api, monkeypatch):
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.api.WATCH_PAUSE", 0.05)
    watch = watch_pods("node1", [], lambda: None)

    async def scenario():
        api.list("/api/v1/pods", pod("a"))
        async with api.running(partial(watch.run, api.kubeconfig)):
            api.events.put_nowait(("ADDED", pod("b")))
            api.events.put_nowait(("DELETED", pod("a")))
            await until(lambda: watch.items.keys() == {"b"})
            assert api.queries[1] == {
                "fieldSelector": "spec.nodeName=node1",
                "resourceVersion": "1",
                "watch": "true",
            }

            api.list("/api/v1/pods", pod("after-expiry"))
            api.events.put_nowait(("ERROR", {"kind": "Status", "code": 410, "message": "too old"}))
            await until(lambda: watch.items.keys() == {"after-expiry"})

            api.list("/api/v1/pods", pod("after-rotation"))
            api.issue_token("second")
            api.events.put_nowait(None)
            await until(lambda: watch.items.keys() == {"after-rotation"} and watch.status().up)

            api.forbidden = True
            api.events.put_nowait(None)
            await until(lambda: not watch.status().up)
            assert "grant list and watch on pods" in watch.status().problem
            assert watch.true_until < math.inf
            api.forbidden = False
            await until(lambda: watch.status().up)

    asyncio.run(scenario())


@pytest.mark.parametrize("version", ["v1", "v1beta2", "v1beta1"])
def test_slices_and_claims_come_in_the_version_that_the_server_has(api, version):
    base = f"/apis/resource.k8s.io/{version}"
    watch, statuses = watch_slices("node1", lambda: None), ClaimStatuses(lambda: None)

    async def scenario():
        api.list(f"{base}/resourceslices", resource_slice(1, 1, version, dev=MIG, dynamic=None))
        async with api.running(partial(watch.run, api.kubeconfig)):
            await until(lambda: watch.items)
        assert published_uuids(watch.items.values()) == {("pool", "dev"): MIG}
        assert api.queries[0]["fieldSelector"] == "spec.nodeName=node1,spec.driver=gpu.nvidia.com"

        api.queries.clear()
        async with api.running(partial(statuses.run, api.kubeconfig)):
            statuses.want({DEVICE})
            await until(lambda: api.queries)
            api.bodies[f"{base}/namespaces/ns/resourceclaims/claim"] = claim({"uuid": MIG})
            await until(lambda: statuses.uuids == {DEVICE: MIG})
            statuses.want(set())
            assert statuses.uuids == {}

    asyncio.run(scenario())


def test_the_right_to_list_alone_does_not_flap(api):
    states = []
    watch = watch_pods("node1", [], lambda: states.append(watch.status().up))

    async def scenario():
        api.list("/api/v1/pods", pod("a"))
        api.denied_verbs = {"watch"}
        async with api.running(partial(watch.run, api.kubeconfig)):
            await until(lambda: states.count(False) == 3)

    asyncio.run(scenario())
    assert states[states.index(False) :] == [False] * 3


def test_an_unusable_kubeconfig_takes_only_the_watch_down(tmp_path):
    (tmp_path / "kubeconfig").write_text("just: words")
    watch = watch_pods("node1", [], lambda: None)

    async def scenario():
        task = asyncio.create_task(watch.run(tmp_path / "kubeconfig"))
        await until(watch.status)
        assert not task.done()

    asyncio.run(scenario())
    assert "credentials" in watch.status().problem


@pytest.mark.parametrize(
    ("slices", "expected"),
    [
        ([resource_slice(2, 1, dev=OTHER), resource_slice(1, 1, dev=MIG)], OTHER),
        ([resource_slice(2, 2, dev=OTHER), resource_slice(1, 1, dev=MIG)], MIG),
        ([resource_slice(2, 2, dev=OTHER), resource_slice(2, 2)], OTHER),
        ([resource_slice(2, 2, dev=OTHER)], None),
    ],
)
def test_the_newest_complete_generation_counts(slices, expected):
    assert published_uuids(map(reduce_slice, slices)).get(("pool", "dev")) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (claim({"uuid": GPU}), GPU),
        (claim({"gpu": GPU, "mig": {"ids": [MIG]}}), MIG),
        (claim({"parentUUID": GPU}), None),
        (claim([MIG, OTHER]), None),
        (claim({"uuid": MIG}, device="another"), None),
        ({"status": None}, None),
    ],
)
def test_a_claims_status_counts_only_where_it_is_plain(body, expected):
    assert reported_uuid(body, DEVICE) == expected


def test_deeply_nested_data_in_a_claims_status_is_read():
    data = GPU
    for _ in range(600):
        data = {"a": data}
    assert reported_uuid(claim(data), DEVICE) == GPU


def test_only_allowed_labels_are_kept():
    labels = {"team": "a", "teams": "b", "app.kubernetes.io/name": "c"}
    kept = reduce_pod(pod("a", labels=labels), ["team", "app.kubernetes.io/*"]).labels
    assert dict(kept) == {"team": "a", "app.kubernetes.io/name": "c"}


@pytest.mark.parametrize(("owner", "cgroup_uid"), [("Node", "hash"), ("Job", "a")])
def test_only_a_static_pod_goes_by_its_hash(owner, cgroup_uid):
    annotations = {"kubernetes.io/config.mirror": "hash"}
    body = pod("a", annotations=annotations, ownerReferences=[{"kind": owner}])
    assert reduce_pod(body, []).cgroup_uid == cgroup_uid


def test_pod_metadata_without_credentials_is_refused_with_the_remedy():
    with pytest.raises(InputError, match="give --kubeconfig"):
        load_settings({"pod-labels": "team"}, {})


def test_a_server_that_ends_each_watch_at_once_is_not_flooded(api):
    async def scenario():
        api.list("/api/v1/pods")
        for _ in range(1000):
            api.events.put_nowait(None)
        async with api.running(partial(watch_pods("node1", [], lambda: None).run, api.kubeconfig)):
            await until(lambda: len(api.queries) > 2)
            await asyncio.sleep(0.2)

    asyncio.run(scenario())
    assert len(api.queries) < 10


def test_a_name_that_passes_to_another_pod_is_noticed():
    old, new = (reduce_pod(pod("web", uid=uid), []) for uid in "12")
    successions = PodReplacements()
    assert successions.mark([old], [old.name])[0].replaced_at == -math.inf
    successions.mark([], [old.name])
    marked = successions.mark([new], [old.name])
    assert marked[0].replaced_at > -math.inf
    assert successions.mark([new], [old.name]) == marked


def test_a_silent_watch_outlasts_the_timeout_of_other_calls(api, monkeypatch):
    states = []
    watch = watch_pods("node1", [], lambda: states.append(watch.status().up))

    async def scenario():
        api.list("/api/v1/pods")
        async with api.running(partial(watch.run, api.kubeconfig)):
            await until(lambda: len(api.queries) == 2)
            monkeypatch.setattr("gpuwarden.integrations.kubernetes.api.CALL_TIMEOUT", 0.05)
            api.events.put_nowait(None)
            await until(lambda: len(api.queries) == 3)
            await asyncio.sleep(0.3)
            api.events.put_nowait(("ADDED", pod("a")))
            await until(lambda: watch.items)

    asyncio.run(scenario())
    assert (all(states), len(api.queries)) == (True, 3)
