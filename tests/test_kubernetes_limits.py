"""Replies of the kubelet and the API server that are too large, or never end."""

import asyncio
import gzip
import itertools
import json
from functools import partial

import pytest
from aiohttp import web

from gpuwarden.base.errors import InputError
from gpuwarden.integrations.kubernetes.api import connect, read_config_map
from gpuwarden.integrations.kubernetes.kubelet import Kubelet
from gpuwarden.integrations.kubernetes.pods import watch_pods
from gpuwarden.sim import kubelet
from gpuwarden.sim.kubelet import field
from rigs.agent import until
from rigs.api import FakeApi

MIB = 2**20
PODS = "/api/v1/pods"


@pytest.fixture
def api(tmp_path, monkeypatch):
    return FakeApi(tmp_path, monkeypatch)


def pod(name, note=""):
    names = {"name": name, "namespace": "ns", "uid": name, "resourceVersion": "2"}
    return {"metadata": names | {"annotations": {"note": note}}}


def watch_until(api, condition):
    watch = watch_pods("node1", [], lambda: None)

    async def scenario():
        async with api.running(partial(watch.run, api.kubeconfig)):
            await until(lambda: condition(watch))

    asyncio.run(scenario())
    return watch


def problem_of_a_watch(api):
    return (
        watch_until(api, lambda watch: watch.status() and watch.status().problem).status().problem
    )


def answering(body, *, compressed=False, status=200, watch=False):
    async def handler(request):
        if ("watch" in request.query) != watch:
            return None
        headers = {"Content-Encoding": "gzip"} if compressed else {}
        sent = gzip.compress(body, 1) if compressed else body
        return web.Response(body=sent, headers=headers, status=status)

    return handler


def test_the_kubelets_list_is_taken_up_to_16_mib(kubelet_pods):
    def padded_to(size):
        def with_padding(length):
            return kubelet.pod("ns", "big", main=b"") + field(15, bytes(length))

        return with_padding(2 * size - 100 - len(kubelet.reply([with_padding(size - 100)])))

    async def scenario():
        client, problems = Kubelet(kubelet_pods.socket, lambda: None), []
        for size in (16 * MIB + 1, 16 * MIB):
            kubelet_pods[:] = [padded_to(size)]
            assert len(kubelet.reply(kubelet_pods)) == size
            await client.refresh()
            problems.append(client.problem.partition(";")[0])
        return problems

    assert asyncio.run(scenario()) == ["the kubelet's list of pods is over 16 MiB", ""]


@pytest.mark.parametrize("compressed", [False, True])
def test_a_list_is_taken_up_to_16_mib(api, compressed):
    api.list(PODS)
    body = json.dumps({"metadata": {"resourceVersion": "1"}, "items": [pod("a")]}).encode()
    api.handlers[PODS] = answering(body.ljust(16 * MIB + 1), compressed=compressed)
    assert "a reply of the API server is over 16 MiB" in problem_of_a_watch(api)
    api.handlers[PODS] = answering(body.ljust(16 * MIB), compressed=compressed)
    assert watch_until(api, lambda watch: watch.items).items.keys() == {"a"}


@pytest.mark.parametrize("compressed", [False, True])
def test_a_watch_event_is_taken_up_to_4_mib(api, compressed):
    api.list(PODS)
    # U+0085 ends a line for Python, and the API server does not escape it.
    event = {"type": "ADDED", "object": pod("a", "one\x85two")}
    line = json.dumps(event, ensure_ascii=False).encode()
    api.handlers[PODS] = answering(line.ljust(4 * MIB + 1), compressed=compressed, watch=True)
    assert "a watch event of the API server is over 4 MiB" in problem_of_a_watch(api)
    lines = (line.ljust(4 * MIB) + b"\n") * 5 + line.replace(b'"a"', b'"b"') + b"\n"
    api.handlers[PODS] = answering(lines, compressed=compressed, watch=True)
    assert watch_until(api, lambda watch: "b" in watch.items).items.keys() == {"a", "b"}


def test_an_error_without_end_is_cut_and_keeps_its_meaning(api):
    async def endless(request):
        response = web.StreamResponse(status=403)
        await response.prepare(request)
        await response.write(bytes(MIB))
        await asyncio.Event().wait()

    api.handlers[PODS] = endless
    assert "grant list and watch on pods" in problem_of_a_watch(api)


def test_a_refusal_without_end_does_not_hold_up_a_new_token(api, tmp_path):
    async def refuse_once(request):
        del api.handlers[PODS]
        response = web.StreamResponse(status=401)
        await response.prepare(request)
        await response.write(bytes(MIB))
        await asyncio.Event().wait()

    async def scenario():
        async with api.running(asyncio.Event().wait):
            config = json.loads(api.kubeconfig.read_text())
            config["users"][0]["user"] = {"tokenFile": str(token)}
            api.kubeconfig.write_text(json.dumps(config))
            async with connect(api.kubeconfig) as client:
                return await client.get(PODS)

    (token := tmp_path / "token").write_text("first")
    api.list(PODS)
    api.handlers[PODS] = refuse_once
    assert asyncio.run(scenario())["items"] == []


def test_a_list_in_pages_is_read_whole(api):
    async def page(request):
        if "watch" in request.query:
            return None
        name = request.query.get("continue", "first")
        metadata = {"resourceVersion": "7", "continue": "second" if name == "first" else ""}
        return web.json_response({"metadata": metadata, "items": [pod(name)]})

    api.list(PODS)
    api.handlers[PODS] = page
    watch = watch_until(api, lambda _: len(api.queries) == 3)
    assert watch.items.keys() == {"first", "second"}
    assert api.queries[1] == {
        "limit": "250",
        "fieldSelector": "spec.nodeName=node1",
        "continue": "second",
    }
    assert api.queries[2]["resourceVersion"] == "7"


def test_a_list_whose_pages_never_end(api):
    numbers = itertools.count()

    async def page(request):
        items = [pod(str(next(numbers))) for _ in range(2500)]
        metadata = {"resourceVersion": "1", "continue": "more"}
        return web.json_response({"metadata": metadata, "items": items})

    api.handlers[PODS] = page
    assert "lists over 20,000 pods" in problem_of_a_watch(api)


def test_a_list_that_trickles_has_a_deadline(api, monkeypatch):
    async def trickle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(b" ")
            await asyncio.sleep(0.02)

    monkeypatch.setattr("gpuwarden.integrations.kubernetes.watch.LIST_TIMEOUT", 0.3)
    api.handlers[PODS] = trickle
    assert "takes too long" in problem_of_a_watch(api)


def test_a_single_object_has_the_limit_too(api):
    body = b'{"data": {"key": "text"}}'.ljust(17 * MIB)
    api.handlers["/api/v1/namespaces/ns/configmaps/map"] = answering(body, compressed=True)

    async def scenario():
        async with api.running(asyncio.Event().wait):
            await read_config_map(api.kubeconfig, "ns", "map", "key")

    with pytest.raises(InputError, match=r"ConfigMap ns:map: a reply .* over 16 MiB"):
        asyncio.run(scenario())
