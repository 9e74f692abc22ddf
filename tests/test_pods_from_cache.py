"""Pods are listed from the API server's cache, and never from an older state than the last."""

import asyncio
import json
from functools import partial

import pytest
from aiohttp import web

from gpuwarden.integrations.kubernetes.api import MAX_REPLY
from gpuwarden.integrations.kubernetes.pods import watch_pods
from rigs.agent import until
from rigs.api import FakeApi, refusal

PODS = "/api/v1/pods"
OWN = {"fieldSelector": "spec.nodeName=node1"}
FROM_ETCD = OWN | {"limit": "250"}


def from_cache(version):
    return OWN | {"resourceVersion": version, "resourceVersionMatch": "NotOlderThan"}


def pod(name, version="1"):
    return {"metadata": {"name": name, "namespace": "ns", "uid": name, "resourceVersion": version}}


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.watch.FIRST_RETRY", 0.01)
    return FakeApi(tmp_path, monkeypatch)


def list_twice(api, *events):
    """End the first watch after the `events`. Return the lists' queries, and the pods' names."""
    watch = watch_pods("node1", [], lambda: None)

    async def scenario():
        for event in (*events, ("ERROR", {"code": 410})):
            api.events.put_nowait(event)
        async with api.running(partial(watch.run, api.kubeconfig)):
            await until(lambda: sum("watch" in each for each in api.queries) == 2)

    asyncio.run(scenario())
    assert not watch.status().problem
    return [each for each in api.queries if "watch" not in each], set(watch.items)


@pytest.mark.parametrize(("events", "version"), [((), "1"), ([("DELETED", pod("a", "9"))], "9")])
def test_a_later_list_asks_for_at_least_the_last_version_seen(api, events, version):
    api.list(PODS, pod("a"))
    assert list_twice(api, *events)[0] == [from_cache("0"), from_cache(version)]


@pytest.mark.parametrize(
    "answer",
    [
        partial(refusal, 504, "Too large resource version: 9, current: 1"),
        partial(refusal, 410),
        lambda: web.Response(text=json.dumps({"items": []}).ljust(MAX_REPLY + 1)),
    ],
    ids=["behind", "expired", "too large"],
)
def test_etcd_answers_when_the_cache_cannot(api, answer):
    async def cache(request):
        is_later = "resourceVersionMatch" in request.query and len(api.queries) > 1
        return answer() if is_later else None

    api.list(PODS, pod("a"))
    api.handlers[PODS] = cache
    queries, names = list_twice(api, ("ADDED", pod("b", "9")))
    assert (queries, names) == ([from_cache("0"), from_cache("9"), FROM_ETCD], {"a"})


def test_a_node_with_very_many_pods_goes_on_in_pages(api):
    api.list(PODS, *(pod(str(number)) for number in range(501)))
    assert list_twice(api)[0] == [from_cache("0"), FROM_ETCD]
