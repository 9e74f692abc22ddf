"""The Kubernetes fence and limiter by themselves, against a stand-in for the API server."""

import asyncio
import functools
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.kubernetes import fence as fence_module
from gpuwarden.integrations.kubernetes.node import short_name
from gpuwarden.model.devices import Gpu, Slice
from gpuwarden.model.fencing import Limit, Scope
from gpuwarden.repair.fences import Applied, NoRightsError
from rigs.api import LEASES, NODES, SLICES, TAINT, FakeCluster, refusal
from rigs.kubernetes_parts import parts_for

GPUS = [Gpu(i, f"GPU-{i}", f"00000000:1{i}:00.0", minor=1 - i) for i in range(2)]
WHOLE = {"gpu-1": {"uuid": "GPU-0"}, "gpu-0": {"uuid": "GPU-1"}}
FIRST = Scope((GPUS[0],), reason="quarantine: GPU 0 has xid_48 (a; b)")
BOTH = replace(FIRST, gpus=tuple(GPUS))
RULES = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"


@pytest.fixture
def api(tmp_path, monkeypatch):
    with FakeCluster(tmp_path, monkeypatch).in_background() as api:
        api.serve_rules()
        yield api


def story(test):
    """Run a coroutine, and give it `api.parts(...)`, which makes one node's fence and limiter."""

    @functools.wraps(test)
    def run(api, **arguments):
        async def main():
            api.clock = SimpleNamespace(now=0)
            api.parts = functools.partial(parts_for, api.kubeconfig, lambda: api.clock.now)
            await test(api, **arguments)

        asyncio.run(main())

    return run


def writes(api):
    found = [each for each in api.requests if each[0] != "GET"]
    api.requests.clear()
    return found


@story
async def test_a_taint_that_someone_sets_at_the_same_moment_survives(api):
    others = iter(["first", "second"])

    async def interfere(request):
        if request.method == "PATCH" and api.requests.count(("PATCH", request.path)) % 2:
            taint = {"key": next(others), "effect": "NoExecute"}
            api.node["spec"].setdefault("taints", []).append(taint)
            api.store(NODES, api.node)

    api.handlers[f"{NODES}/node"] = interfere
    fence = api.parts().fence
    assert await fence.apply(FIRST) is Applied.NEW
    assert (api.taints, await fence.find()) == (["first", TAINT], FIRST.reason)
    await fence.lift()
    assert (api.taints, api.annotations, await fence.find()) == (["first", "second"], {}, None)


@pytest.mark.parametrize("devices", [WHOLE, {}])
@story
async def test_a_standing_fence_costs_no_write_and_no_new_connection(api, devices):
    api.offer(devices)
    fence = api.parts().fence
    await fence.apply(FIRST)
    writes(api)
    assert [await fence.apply(FIRST) for _ in range(3)] == [Applied.STANDING] * 3
    assert len(api.requests) == 9
    assert (writes(api), len(api.peers)) == ([], 1)
    await fence.lift()
    writes(api)
    await fence.lift()
    assert writes(api) == []


@story
async def test_the_taint_replaces_a_cordon_of_an_earlier_release_in_one_step(api):
    api.node["spec"]["unschedulable"] = True
    api.node["metadata"]["annotations"] = {"gpuwarden/cordoned-for": "reset of GPU 0"}
    assert await api.parts().fence.apply(FIRST) is Applied.STANDING
    assert (len(writes(api)), list(api.node["spec"])) == (1, ["taints"])
    assert api.annotations == {"gpuwarden/fenced-for": FIRST.reason}


@pytest.mark.parametrize("version", ["v1alpha3", "v1beta2", "v1"])
@story
async def test_rules_follow_the_scope(api, version):
    del api.collections[RULES]
    api.serve_rules(version)
    api.offer(WHOLE)
    fence = api.parts().fence
    assert await fence.apply(FIRST) is Applied.NEW
    (rule,) = api.rules.values()
    assert rule["apiVersion"] == f"resource.k8s.io/{version}"
    assert rule["metadata"]["ownerReferences"][0]["uid"] == api.node["metadata"]["uid"]
    assert (api.tainted_devices, api.taints, await fence.find()) == (["gpu-1"], [], FIRST.reason)
    assert await fence.apply(BOTH) is Applied.NEW
    second = Scope((GPUS[1],), reason="reset of GPU 1")
    await fence.apply(replace(second, is_partial=True))
    assert (api.tainted_devices, await fence.find()) == (["gpu-0", "gpu-1"], FIRST.reason)
    assert await fence.apply(second) is Applied.STANDING
    assert (api.tainted_devices, await fence.find()) == (["gpu-0"], second.reason)
    await api.parts().fence.lift()
    assert api.rules == {}


@story
async def test_one_means_goes_only_once_the_other_has_stood(api):
    api.offer(WHOLE)
    fence, seen = api.parts().fence, []
    for scope in (FIRST, *[replace(FIRST, is_whole_node=True)] * 2, FIRST, FIRST):
        await fence.apply(scope)
        seen.append((len(api.rules), len(api.taints)))
    assert seen == [(1, 0), (1, 1), (0, 1), (1, 1), (1, 0)]


PART = Slice(3, ("MIG-a",), "1g.10gb")
STATIC = {name: {"uuid": f"MIG-{name}", "parentUUID": "GPU-0"} for name in "ab"}
DYNAMIC = {f"gpu-1-mig-1g10gb-19-{start}": {"parentUUID": "GPU-0"} for start in (0, 1)}
VFIO = {"gpu-vfio-0": {"uuid": "made-up", "resource.kubernetes.io/pciBusID": "0000:10:00.0"}}


@pytest.mark.parametrize(
    ("devices", "scope", "tainted"),
    [
        (STATIC, Scope(slices=((GPUS[0], PART),)), ["a"]),
        (STATIC, FIRST, ["a", "b"]),
        (DYNAMIC | WHOLE, FIRST, ["gpu-1", *DYNAMIC]),
        (DYNAMIC | WHOLE, Scope(slices=((GPUS[0], PART),)), ["gpu-1", *DYNAMIC]),
        (VFIO | WHOLE, FIRST, ["gpu-1", "gpu-vfio-0"]),
        ({"gpu-1": {}, "gpu-0": {}}, FIRST, ["gpu-1"]),
        (WHOLE, Scope((Gpu(-1, "GPU-1"),)), ["gpu-0"]),
        (WHOLE, Scope((Gpu(-1, "GPU-7"),)), []),
        (WHOLE, Scope((Gpu(0),)), []),
        (WHOLE | {"odd": {"uuid": "MIG-x"}}, FIRST, []),
        (STATIC, BOTH, []),
    ],
)
@story
async def test_which_devices_are_tainted_or_else_the_node(api, devices, scope, tainted):
    api.offer(devices)
    await api.parts().fence.apply(scope)
    assert (api.tainted_devices, bool(api.taints)) == (tainted, not tainted)


@pytest.mark.parametrize(
    "obstacle",
    [
        *("not served", "gate", "plugin", "slow"),
        *(("GET", "devicetaintrules"), ("POST", "devicetaintrules")),
        *(("GET", "resourceslices"), ("POST", "resourceslices")),
    ],
    ids=str,
)
@story
async def test_the_node_is_tainted_where_rules_would_not_do(api, obstacle, monkeypatch):
    api.offer(WHOLE)
    api.refused, api.has_taint_gate = {obstacle}, obstacle != "gate"
    if obstacle == "not served":
        del api.collections[RULES]
    elif obstacle == "plugin":
        api.node["status"] = {"capacity": {"nvidia.com/gpu": "2"}}
    elif obstacle == "slow":
        monkeypatch.setattr(fence_module, "RULES_TIMEOUT", 0.1)
        api.handlers[RULES] = lambda _: asyncio.sleep(0.5)
    fence = api.parts().fence
    await fence.apply(FIRST)
    assert (api.taints, api.rules) == ([TAINT], {})
    await fence.lift()
    assert api.taints == []


@story
async def test_rules_stay_while_the_driver_is_away_unless_the_minors_have_changed(api):
    api.offer(WHOLE)
    await api.parts().fence.apply(FIRST)
    api.list(SLICES)
    fence = api.parts().fence
    assert (await fence.apply(FIRST), api.taints) == (Applied.STANDING, [])
    await fence.apply(replace(FIRST, gpus=(replace(GPUS[0], minor=0),)))
    assert api.taints == [TAINT]


@story
async def test_an_edited_rule_is_put_right_and_one_that_cannot_be_lifted_is_an_error(api):
    api.offer(WHOLE)
    fence = api.parts().fence
    await fence.apply(FIRST)
    (rule,) = api.rules.values()
    rule["spec"]["taint"]["effect"] = "None"
    assert await fence.apply(FIRST) is Applied.NEW
    assert rule["spec"]["taint"]["effect"] == "NoSchedule"
    api.refused = {("GET", "devicetaintrules")}
    with pytest.raises(ActionError, match="devicetaintrules"):
        await fence.lift()


@story
async def test_beside_the_agents_own_plugin_the_driver_is_seldom_looked_for(api):
    fence = api.parts(has_own_plugin=True).fence
    assert await fence.is_needed(Scope(is_whole_node=True))
    assert not await fence.is_needed(FIRST)
    api.offer(WHOLE)
    api.requests.clear()
    assert (await fence.is_needed(FIRST), api.requests) == (False, [])
    api.clock.now += 30
    assert await fence.is_needed(FIRST)


async def fleet_of(api, count):
    names = [api.add_node(f"n{number}")["metadata"]["name"] for number in range(count)]
    limiters = [api.parts(name).limiter for name in names]
    await asyncio.gather(*(each.release() for each in limiters))
    return limiters


async def admitted(api, limiters, limit):
    api.clock.now += 600
    answers = await asyncio.gather(*(each.hold(limit, FIRST) for each in limiters))
    return [each for each, answer in zip(limiters, answers, strict=True) if answer is None]


@story
async def test_faults_at_once_get_no_more_places_than_the_share(api):
    limiters, limit = await fleet_of(api, 12), Limit(30, is_percentage=True)
    winners = await admitted(api, limiters, limit)
    assert len(winners) == len(api.places) == 3
    loser = next(each for each in limiters if each not in winners)
    assert await loser.hold(limit, FIRST) == f"3 allowed, held by {', '.join(api.places)}"
    await winners[0].release()
    others = [each for each in limiters if each is not winners[0]]
    assert len(await admitted(api, others, limit)) == len(api.places) == 3


@story
async def test_places_from_a_higher_limit_are_kept_and_count(api):
    limiters = await fleet_of(api, 8)
    await admitted(api, limiters, Limit(8))
    for number in range(6):
        del api.collections[LEASES][f"gpuwarden-place-{number}"]
    kept = api.places
    restarted = [api.parts(f"n{number}").limiter for number in range(8)]
    assert (len(await admitted(api, restarted, Limit(1))), api.places) == (2, kept)
    assert len(await admitted(api, restarted, Limit(4))) == len(api.places) == 4


@story
async def test_a_place_whose_answer_was_lost_is_found_again(api):
    (limiter,) = await fleet_of(api, 1)

    async def land_and_fail(request):
        if request.method == "POST":
            await api.answer(request, LEASES)
            return refusal(504)
        return None

    api.handlers[LEASES] = land_and_fail
    with pytest.raises(ActionError) as caught:
        await limiter.hold(Limit(1), FIRST)
    assert not isinstance(caught.value, NoRightsError)
    assert (await limiter.hold(Limit(1), FIRST), api.places) == (None, ["n0"])
    await limiter.release()
    assert api.places == []


@pytest.mark.parametrize("words", ["on leases in gpuwarden", "no namespace gpuwarden", "NODE_NAME"])
@story
async def test_a_setup_from_before_the_limit_has_no_rights(api, words):
    api.forbidden = "leases" in words
    del api.collections[NODES if words == "NODE_NAME" else LEASES]
    with pytest.raises(NoRightsError, match=words):
        await api.parts().limiter.hold(Limit(1), FIRST)


def test_long_names_of_nodes_fit_in_a_label_and_stay_apart():
    names = {short_name("a" * 45 + ".b" * 50 + end) for end in "xy"}
    assert [(len(each) <= 63, ".-" in each) for each in names] == [(True, False)] * 2
