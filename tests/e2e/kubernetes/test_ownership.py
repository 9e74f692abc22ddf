"""Owners, on a real kubelet."""

import contextlib
import threading

import pytest

OWNER = "gpuwarden_owner_info"
KUBELET_UP = {"name": "gpuwarden_source_up", "source": "kubelet"}


def activity_by_pod(scrape):
    """Join activity and owners, as users do in their queries."""
    return {
        each.labels["pod"]: scrape.activity(
            UUID=each.labels["UUID"], gi=each.labels.get("GPU_I_ID")
        )
        for each in scrape.find(OWNER, source="kubelet")
    }


def reads(**loads):
    expected = {pod: pytest.approx(load, abs=0.02) for pod, load in loads.items()}
    return lambda scrape: activity_by_pod(scrape) == expected


@contextlib.contextmanager
def recording(agent):
    """Collect every page that the agent serves during the block."""
    scrapes, stop = [], threading.Event()

    def record():
        while not stop.wait(0.03):
            scrapes.append(agent.scrape())

    thread = threading.Thread(target=record)
    thread.start()
    try:
        yield scrapes
        assert thread.is_alive(), "a scrape failed"
    finally:
        stop.set()
        thread.join()
    # The page that ended the wait may be newer than any that the thread saw.
    scrapes.append(agent.scrape())


def test_dynamic_slices_have_the_right_pods_through_a_recreation(serve, machine, dra, pods):
    agent = serve()
    for name in ("first", "second"):
        pods.create(name, claim="named")
    first, second = (dra.slice_for(pods.running(name)) for name in ("first", "second"))
    assert first["profile"] == second["profile"]
    machine.load(f"0:{first['start']}", 0.9)
    machine.load(f"0:{second['start']}", 0.3)
    scrape = agent.until(reads(first=0.9, second=0.3))
    labels = scrape.one(OWNER, pod="first").labels
    assert (labels["dra_mig_device_uuid"], labels["container"]) == (first["uuid"], "main")

    # The third pod waits for the place, so that it is taken again as soon as can be.
    pods.create("third", claim="named")
    with recording(agent) as scrapes:
        pods.delete("first")
        third = dra.slice_for(pods.running("third"))
        machine.load(f"0:{third['start']}", 0.2)
        agent.until(reads(third=0.2, second=0.3))
    assert (third["gi"], third["uuid"]) == (first["gi"], first["uuid"])

    pages = [activity_by_pod(scrape) for scrape in scrapes]
    released = next(number for number, page in enumerate(pages) if "first" not in page)
    assert [page for page in pages[released:] if "first" in page] == []
    for page in pages:
        assert page["second"] == pytest.approx(0.3, abs=0.02)
        assert page.get("first", 0.9) == pytest.approx(0.9, abs=0.02)
        assert (page.get("third") or 0) <= 0.22
    assert any(page.get("third") for page in pages)


def test_names_that_say_nothing_resolve_through_the_api_server(serve, cluster, dra, pods):
    pods.create("by-slice", claim="published")
    pods.create("by-status", claim="reported")
    pods.create("by-name", claim="named")
    for name in ("by-slice", "by-status", "by-name"):
        pods.running(name)

    agent = serve("--kubeconfig", cluster.kubeconfig("nobody"), "--pod-metadata")
    scrape = agent.until(
        lambda scrape: (
            scrape.value("gpuwarden_source_up", source="pods") == 0
            and scrape.value("gpuwarden_unresolved_claims", reason="unknown_name") == 2
            and "grant list and watch on resourceslices" in agent.log
        )
    )
    assert list(activity_by_pod(scrape)) == ["by-name"]
    agent.stop()

    agent = serve("--kubeconfig", cluster.kubeconfig("agent"))
    scrape = agent.until(lambda scrape: len(scrape.find(OWNER)) == 3)
    for pod, start in (("by-slice", 0), ("by-status", 1)):
        assert scrape.value(OWNER, pod=pod, gpu=1, gi=dra.slice_at(1, start)["gi"]) == 1


@pytest.mark.usefixtures("device_plugins")
def test_pods_that_share_have_their_own_use_and_an_unallocated_pod_is_named(
    serve, cluster, machine, pods, tmp_path
):
    """The pods are real. Their cgroups are files of ours, since the rig may create none."""
    options = ("--pod-labels", "team", "--host-root", tmp_path)
    agent = serve("--kubeconfig", cluster.kubeconfig("agent"), *options)
    pods.create("heavy", resource="example.com/share", labels={"team": "a", "secret": "b"})
    pods.create("light", resource="example.com/share")
    pods.create("uninvited")
    for pid, (name, load) in enumerate({"heavy": 0.6, "light": 0.1, "uninvited": 0.2}.items(), 100):
        pod = pods.running(name)
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        (tmp_path / f"proc/{pid}").mkdir(parents=True)
        (tmp_path / f"proc/{pid}/cgroup").write_text(
            f"0::/kubepods/besteffort/pod{pod['metadata']['uid']}/{container}\n"
        )
        machine.load("3", load, pid=pid, memory=pid)
    scrape = agent.until(
        lambda scrape: scrape.value(OWNER, source="process", pod="uninvited", container="main")
    )
    use = {
        name: [
            scrape.value(f"gpuwarden_owner_{family}", pod=name, gpu=3)
            for family in ("utilization_ratio", "memory_bytes", "share_ratio")
        ]
        for name in ("heavy", "light")
    }
    assert use == {"heavy": [0.6, 100, 0.5], "light": [0.1, 101, 0.5]}
    uid = pods.running("heavy")["metadata"]["uid"]
    assert scrape.value(OWNER, pod_uid=uid, label_team="a", label_secret=None) == 1
    machine.load("3", 0)


@pytest.mark.usefixtures("device_plugins")
def test_a_pod_replaced_under_its_name_inherits_nothing(serve, cluster, machine, pods):
    agent = serve("--kubeconfig", cluster.kubeconfig("agent"), "--pod-metadata", "--interval", "2s")
    pods.create("web", resource="nvidia.com/gpu")
    pods.running("web")
    machine.load("2", 0.9)
    agent.until(reads(web=0.9))
    with recording(agent) as scrapes:
        machine.load("2", 0)
        pods.delete("web", force=True)
        pods.create("web", resource="nvidia.com/gpu")
        uid = pods.running("web")["metadata"]["uid"]
        agent.until(
            lambda _: any(each.find(OWNER, pod_uid=uid) and reads(web=0)(each) for each in scrapes)
        )
    assert {each.activity(gpu=2) for each in scrapes if each.find(OWNER, pod_uid=uid)} <= {None, 0}


@pytest.mark.usefixtures("device_plugins")
def test_a_device_plugin_pod_stays_the_owner_through_a_kubelet_restart(
    serve, cluster, machine, dra, pods
):
    agent = serve()
    pods.create("whole", resource="nvidia.com/gpu")
    pods.create("sliced", claim="named")
    pods.running("whole")
    machine.load("2", 0.7)
    machine.load(f"0:{dra.slice_for(pods.running('sliced'))['start']}", 0.4)
    agent.until(reads(whole=0.7, sliced=0.4))
    with recording(agent) as scrapes:
        cluster.restart_kubelet()
        agent.until(lambda _: any(each.value(**KUBELET_UP) == 0 for each in scrapes))
        agent.until(
            lambda scrape: scrape.value(**KUBELET_UP) and reads(whole=0.7, sliced=0.4)(scrape)
        )
    for scrape in scrapes:
        assert activity_by_pod(scrape)["whole"] == pytest.approx(0.7, abs=0.02)
        assert scrape.value("gpuwarden_device_allocated", gpu=2) == 1
        if scrape.value(**KUBELET_UP) == 0:
            assert "sliced" not in activity_by_pod(scrape)
