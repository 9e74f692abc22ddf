"""From a claim's id or name to its device."""

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.integrations.kubernetes.device_names import Address, parse_dra_name, parse_plugin_id
from gpuwarden.integrations.kubernetes.state import DraDevice
from gpuwarden.sim import kubelet
from rigs.scheduled import dra, owners, plugin, unresolved

OWNER = "gpuwarden_owner_info"
ALLOCATED = "gpuwarden_device_allocated"
DEAD = "MIG-00000000-0000-0000-0000-000000000000"


def build(node, privileged=True, **options):
    """Indexes 0, 1, 2 have the minors 1, 2, 0. GPU 1 has instance 7 at 4, and 8 at 1."""
    node.machine.create("h100*3", privileged=privileged)
    node.add_slice(1, "1g.10gb", 4)
    node.add_slice(1, "1g.10gb", 1)
    node.start(**options)
    node.at1, node.at4 = (each["uuid"] for each in node.gpu(1)["slices"])
    return node


@pytest.fixture
def three(scheduled):
    return build(scheduled)


@pytest.mark.parametrize(
    ("shape", "gpu", "gi"),
    [
        ("{gpu0}", "0", ""),
        ("{gpu0}::3", "0", ""),
        ("{at1}", "1", "8"),
        ("{at1}::0", "1", "8"),
        ("MIG-{gpu1}/7/0", "1", "7"),
        ("MIG-{gpu1}/7/0::1", "1", "7"),
        ("nvidia0", "2", ""),
        ("nvidia1/vgpu4", "0", ""),
        ("nvidia2/gi8", "1", "8"),
        ("nvidia2/gi7/vgpu0", "1", "7"),
    ],
)
def test_device_plugin_ids(three, shape, gpu, gi):
    device = shape.format(gpu0=three.gpu(0)["uuid"], gpu1=three.gpu(1)["uuid"], at1=three.at1)
    three.give("a", plugin(device, device, resource="example.com/anything"))
    scrape = three.cycle()
    assert (owners(scrape), unresolved(scrape)) == ([("a", gpu, gi)], {})
    assert {
        (s.labels["gpu"], s.labels.get("GPU_I_ID", "")): s.value for s in scrape.find(ALLOCATED)
    } == {
        ("0", ""): 0,
        ("1", "7"): 0,
        ("1", "8"): 0,
        ("2", ""): 0,
        (gpu, gi): 1,
    }
    assert scrape.names(pod="a") == {OWNER}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpu-0", [("a", "2", "")]),
        ("gpu-2-mig-1g10gb-19-4", [("a", "1", "7")]),
        ("gpu-2-mig-1g10gb-19-1", [("a", "1", "8")]),
        ("gpu-2-mig-19-4-1", [("a", "1", "7")]),
        # Same parent and profile at another place; same place under another profile or size.
        ("gpu-2-mig-1g10gb-19-5", []),
        ("gpu-2-mig-1g10gb-me-20-4", []),
        ("gpu-2-mig-19-4-2", []),
        ("gpu-1-mig-1g10gb-19-4", []),
        ("gpu-9", []),
    ],
)
def test_dra_names(three, name, expected):
    three.give("a", dra("claim", name))
    scrape = three.cycle()
    assert (owners(scrape), unresolved(scrape)) == (expected, {} if expected else {"not_found": 1})


@pytest.mark.parametrize("slug", ["1g24gb-me", "1g24gb-meall", "1g24gb-gfx", "1c3g40gb"])
def test_only_the_id_names_the_profile(slug):
    assert parse_dra_name(f"gpu-3-mig-{slug}-67-2") == Address(minor=3, profile_id=67, start=2)


@given(st.lists(st.sampled_from(["gpu-", "nvidia", "-mig-", "-", "1", "²", "1g5gb", "/gi", "\n"])))
def test_any_name_has_an_address_or_none(parts):
    for parse in (parse_dra_name, parse_plugin_id):
        address = parse("".join(parts))
        assert address is None or address.minor is not None


def test_dra_labels_beside_a_device_plugin(three):
    three.give("a", dra("claim", "gpu-2-mig-1g10gb-19-4"))
    three.give("b", plugin("nvidia0"))
    scrape = three.cycle()
    assert scrape.one(OWNER, pod="a").labels == {
        "gpu": "1",
        "UUID": three.gpu(1)["uuid"],
        "GPU_I_ID": "7",
        "node_name": "node",
        "source": "kubelet",
        "namespace": "ns",
        "pod": "a",
        "container": "main",
        "dra_claim_name": "claim",
        "dra_claim_namespace": "ns",
        "dra_pool_name": "pool",
        "dra_driver_name": "gpu.nvidia.com",
        "dra_device_name": "gpu-2-mig-1g10gb-19-4",
        "dra_mig_profile": "1g.10gb",
        "dra_mig_device_uuid": three.at4,
    }
    assert owners(scrape, pod="b") == [("b", "2", "")]


def test_an_unchanged_claim_gets_the_labels_of_the_slice_that_is_there_now(three):
    three.give("a", dra("claim", "gpu-2-mig-1g10gb-19-4"))
    assert three.cycle(2).one(OWNER).labels["dra_mig_device_uuid"] == three.at4

    def rename(_, text, __):
        if text.value.decode() == three.at4:
            text.value = DEAD.encode()

    three.tap.bend("nvmlDeviceGetUUID", rename)
    assert three.cycle().one(OWNER).labels["dra_mig_device_uuid"] == DEAD


def test_what_is_not_nvidias_is_ignored_silently(three, caplog):
    three.give("a", plugin("card0", "0000:3b:00.1", "GPU-1a2b", resource="amd.com/gpu"))
    three.give("b", kubelet.dra_claim("ns", "c", ("compute-domain.nvidia.com", "pool", "gpu-0")))
    three.give("c", dra("vm", "gpu-vfio-0") + dra("not prepared yet"))
    scrape = three.cycle()
    assert (owners(scrape), unresolved(scrape)) == ([], {})
    assert {each.value for each in scrape.find(ALLOCATED)} == {0}
    assert "owner" not in caplog.text


def test_assignments_of_unwatched_devices_are_no_problem(scheduled):
    node = build(scheduled, devices="g:0")
    node.give("a", plugin(node.gpu(2)["uuid"], node.at1, "nvidia2/gi7"))
    scrape = node.cycle()
    assert (owners(scrape), unresolved(scrape), scrape.value(ALLOCATED)) == ([], {}, 0)


def test_without_placements_there_is_no_owner_and_no_slice_is_reported_free(scheduled, caplog):
    node = build(scheduled, privileged=False)
    node.give("a", dra("claim", "gpu-2-mig-1g10gb-19-4"))
    scrape = node.cycle(3)
    assert (owners(scrape), unresolved(scrape)) == ([], {"no_placement": 1})
    assert scrape.devices(ALLOCATED) == {("0", None), ("2", None)}
    assert caplog.text.count("the owner of gpu-2-mig-1g10gb-19-4 is not shown") == 1
    node.api["slice_uuids"] = {("pool", "gpu-2-mig-1g10gb-19-4"): node.at4}
    assert owners(node.cycle()) == [("a", "1", "7")]


@pytest.mark.parametrize(
    ("name", "published", "reported", "outcome"),
    [
        ("opaque", "at4", None, "7"),
        ("opaque", None, "at1", "8"),
        ("opaque", None, None, "unknown_name"),
        ("opaque", "dead", None, "not_found"),
        ("opaque", "at4", "at1", "conflict"),
        ("opaque", None, "parent", "not_found"),
        ("gpu-2-mig-1g10gb-19-4", "at4", "at4", "7"),
        ("gpu-2-mig-1g10gb-19-4", "dead", "parent", "7"),
        ("gpu-2-mig-1g10gb-19-4", "at1", None, "conflict"),
        ("gpu-2-mig-1g10gb-19-4", None, "at1", "conflict"),
        ("gpu-2-mig-1g10gb-19-6", "at1", None, "conflict"),
        ("gpu-0", "gpu0", None, "conflict"),
    ],
)
def test_uuids_from_the_api_server(three, name, published, reported, outcome):
    uuids = {"at1": three.at1, "at4": three.at4, "dead": DEAD}
    uuids |= {"parent": three.gpu(1)["uuid"], "gpu0": three.gpu(0)["uuid"]}
    three.give("a", dra("claim", name))
    if published:
        three.api["slice_uuids"] = {("pool", name): uuids[published]}
    if reported:
        three.api["status_uuids"] = {DraDevice("ns", "claim", "pool", name): uuids[reported]}
    scrape = three.cycle()
    expected = ([("a", "1", outcome)], {}) if outcome.isdigit() else ([], {outcome: 1})
    assert (owners(scrape), unresolved(scrape)) == expected


@pytest.mark.parametrize(
    ("devices", "containers", "expected"),
    [
        (["gpu-0", "gpu-1"], "x", [("0", "x"), ("2", "x")]),
        (["gpu-0"], "xy", [("2", "x"), ("2", "y")]),
        (["gpu-0", "gpu-1"], "xy", [("0", None), ("2", None)]),
    ],
)
def test_a_container_is_named_only_where_it_is_proven(three, devices, containers, expected):
    three.give("a", **dict.fromkeys(containers, dra("claim", *devices)))
    found = three.cycle().find(OWNER)
    assert [(each.labels["gpu"], each.labels.get("container")) for each in found] == expected


def test_another_drivers_device_in_the_claim_makes_the_container_unproven_too(three):
    devices = (("gpu.nvidia.com", "pool", "gpu-0"), ("nic.example.com", "pool", "eth"))
    three.give("a", **dict.fromkeys("xy", kubelet.dra_claim("ns", "claim", *devices)))
    assert "container" not in three.cycle().one(OWNER).labels


def test_a_minor_is_looked_up_again_each_cycle(scheduled):
    scheduled.machine.create("h100*2", unstable_minors=True)
    scheduled.start()
    scheduled.cycle()
    gi = scheduled.add_slice(0, "7g.80gb", 0)
    scheduled.give("a", dra("claim", "gpu-2-mig-7g80gb-0-0"))
    scheduled.give("b", plugin("nvidia2/gi0"))
    assert owners(scheduled.cycle()) == [("a", "0", str(gi)), ("b", "0", str(gi))]


def test_owner_labels_give_dcgm_exporters_shape(scheduled, promtool):
    node = build(scheduled, owner_labels=True)
    node.give("a", dra("claim", "gpu-2-mig-1g10gb-19-4"))
    node.give("b", plugin("nvidia0/vgpu0"))
    node.give("c", plugin("nvidia0/vgpu1"))
    scrape = node.cycle(2)
    memory = scrape.find("DCGM_FI_DEV_FB_USED")
    assert [each.labels.get("pod") for each in memory] == [None, "a", None, "b", "c"]
    assert scrape.activity(dra_claim_name="claim") == 0
    assert "pod" not in scrape.one("gpuwarden_device_memory_used_bytes", gpu=2).labels
    assert not [line for line in promtool(scrape.text) if line.startswith("gpuwarden_")]


def test_pod_labels_are_sanitised_and_clash_with_nothing(three):
    three.give("a", plugin("nvidia0"))
    three.watch("a", labels=(("gpu", "x"), ("a.b/c", "1"), ("a-b.c", "2"), ("9", 'q"')))
    assert three.cycle().value(
        OWNER, gpu=2, label_gpu="x", label_a_b_c=2, label_a_b_c_conflict1=1, label_9='q"'
    )


def test_the_slices_of_a_gpu_that_was_allocated_whole_are_not_reported_free(three):
    three.give("a", plugin(three.gpu(1)["uuid"]))
    scrape = three.cycle()
    assert (owners(scrape), scrape.find(ALLOCATED, gpu=1)) == ([("a", "1", "")], [])


def test_an_unknown_form_of_id_around_a_known_uuid_is_neither_an_owner_nor_free(three):
    three.give("a", plugin(three.gpu(0)["uuid"] + "-_-3"))
    scrape = three.cycle()
    assert (unresolved(scrape), scrape.find(ALLOCATED, gpu=0)) == ({"unknown_name": 1}, [])


def test_a_gpu_whose_minor_is_unreadable_is_not_reported_free(three):
    three.tap.fail("nvmlDeviceGetMinorNumber", pynvml.NVML_ERROR_UNKNOWN)
    three.give("a", plugin("nvidia0"))
    scrape = three.cycle()
    assert (owners(scrape), scrape.find(ALLOCATED)) == ([], [])
