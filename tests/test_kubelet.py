"""The kubelet's faults, at its socket."""

import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from gpuwarden.agent.settings import load_settings
from gpuwarden.base.tasks import Tasks
from gpuwarden.integrations.kubernetes import pod_resources, source
from gpuwarden.integrations.kubernetes.kubelet import Kubelet
from gpuwarden.sim import kubelet
from gpuwarden.sim.kubelet import field
from rigs.agent import wait_for
from rigs.scheduled import dra, owners, plugin
from rigs.settings import context_of, kubernetes_of

A = kubelet.pod("ns", "a", main=plugin("nvidia0"))
B = kubelet.pod("ns", "b", main=plugin("nvidia1"))
STATIC = kubelet.pod("ns", "static", main=b"")


class FakeKubelet(contextlib.ExitStack):
    def __init__(self, socket):
        super().__init__()
        self.socket = socket
        self.pods, self.refusals, self.delay, self.calls = [], 0, 0, 0

    def restart(self, *pods):
        self.close()
        self.pods = list(pods)
        self.enter_context(kubelet.running_kubelet(self.socket, self._answer))

    async def _answer(self):
        self.calls += 1
        if self.refusals:
            self.refusals -= 1
            raise GRPCError(Status.RESOURCE_EXHAUSTED, "rejected by rate limit")
        await asyncio.sleep(self.delay)
        return kubelet.reply(self.pods)


@pytest.fixture
def fake():
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as folder, FakeKubelet(Path(folder, "k.sock")) as fake:
        yield fake


@pytest.fixture
def poll(fake):
    """Lets some seconds pass and polls once. Returns the holders, or None while it is down."""
    now = 0

    def poll(seconds=1):
        nonlocal now
        now += seconds
        runner.run(poll.client.refresh())
        return {claim.pod.name for claim in poll.client.listing.since} if poll.client.up else None

    with asyncio.Runner() as runner:
        poll.client = Kubelet(fake.socket, lambda: None, lambda: now)
        yield poll
        poll.client._client.close()


def test_an_absent_kubelet_takes_the_source_down_with_a_remedy(fake, poll):
    assert poll() is None
    assert "check that the kubelet runs" in poll.client.problem
    fake.restart(A)
    assert poll() == {"a"}
    fake.close()
    assert poll() is None


def test_the_last_pod_ending_is_accepted_at_once(fake, poll):
    fake.restart(A)
    poll()
    fake.pods.clear()
    assert poll() == set()


def test_a_restart_takes_the_source_down_until_the_pods_are_back_with_their_times(fake, poll):
    fake.restart(A, B, STATIC)
    poll()
    before = poll.client.listing.since
    fake.restart()
    for more in (STATIC, A, B):
        assert poll() is None
        fake.pods.append(more)
    assert poll() == {"a", "b"}
    assert poll.client.listing.since == before


@pytest.mark.parametrize(
    ("pods", "seconds", "expected"), [((), 15, set()), ((STATIC,), 15, set()), ((A,), 5, {"a"})]
)
def test_pods_that_ended_during_a_restart_are_given_up(fake, poll, pods, seconds, expected):
    fake.restart(A, B)
    poll()
    fake.restart(*pods)
    assert (poll(), poll(seconds - 1), poll()) == (None, None, expected)


@pytest.mark.parametrize("answers_first", [False, True])
def test_a_restart_during_a_call_is_noticed(fake, poll, monkeypatch, answers_first):
    fake.restart(A, B)
    poll()
    real = pod_resources.grpc_messages.call

    async def restart_meanwhile(*args):
        monkeypatch.undo()
        fake.pods = [A, kubelet.pod("ns", "c", main=plugin("nvidia1"))]
        old_answer = answers_first and await real(*args)
        await asyncio.to_thread(fake.restart)
        return old_answer or await real(*args)

    poll.client._client.close()
    monkeypatch.setattr(pod_resources.grpc_messages, "call", restart_meanwhile)
    assert (poll(), poll()) == (None, None)


def test_a_slow_start_does_not_use_up_the_grace_of_a_partial_list(fake, poll):
    fake.restart(A, B)
    poll()
    fake.restart()
    assert (poll(), poll(10)) == (None, None)
    fake.pods.append(A)
    assert poll() is None


def test_a_restart_during_the_first_call_is_noticed(fake, poll, monkeypatch):
    fake.restart(A)
    real = pod_resources.grpc_messages.call

    async def restart_first(*args):
        monkeypatch.undo()
        await asyncio.to_thread(fake.restart)
        return await real(*args)

    monkeypatch.setattr(pod_resources.grpc_messages, "call", restart_first)
    assert poll() is None


@pytest.mark.parametrize(("pods", "names"), [((), set()), ((STATIC,), set()), ((A,), {"a"})])
def test_an_agent_that_starts_during_a_restart_accepts_no_list_at_first(
    fake, poll, monkeypatch, pods, names
):
    fake.restart(*pods)
    os.utime(fake.socket)
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.kubelet.FIRST_GRACE", 1000)
    assert poll() is None
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.kubelet.FIRST_GRACE", 0)
    assert poll() == names


def test_the_rate_limit_is_retried_a_few_times(fake, poll):
    fake.restart(A)
    fake.refusals = 3
    assert poll() == {"a"}
    fake.refusals, fake.calls = 100, 0
    assert (poll(), fake.calls) == (None, 5)
    assert "rate limit" in poll.client.problem


def test_a_hang_ends_and_the_next_call_works(fake, poll, monkeypatch):
    fake.restart(A)
    with monkeypatch.context() as patch:
        patch.setattr(pod_resources, "TIMEOUT", 0.1)
        fake.delay = 100
        assert poll() is None
    fake.delay = 0
    assert poll() == {"a"}


def test_a_reply_of_16_mib(fake, poll):
    padding = field(1, "big") + field(3, field(1, "main") + field(4, b"\0" * (16 * 2**20 - 200)))
    fake.restart(padding, A)
    assert poll() == {"a"}


def test_a_broken_reply_takes_the_source_down(fake, poll, monkeypatch):
    async def end_without_a_message(stream, _message):
        await stream.send_initial_metadata()

    fake.restart(b"\x1a\x7f")
    assert poll() is None
    fake.restart(A)
    monkeypatch.setattr("grpclib.server.Stream.send_message", end_without_a_message)
    assert poll() is None


def test_the_usual_socket_is_no_source_until_it_appears(fake, monkeypatch):
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.settings.DEFAULT_SOCKET", fake.socket)
    settings = kubernetes_of(load_settings({}, {}))

    async def watch():
        changed = asyncio.Event()
        async with Tasks() as tasks:
            kubernetes = source.KubernetesSource(settings, context_of(tasks, changed.set))
            await kubernetes.confirm(0, 0)
            assert (kubernetes.state(), kubernetes.statuses()) == (None, ())
            fake.restart(A)
            await kubernetes.confirm(0, 0)
            await changed.wait()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        return kubernetes.state()

    assert len(asyncio.run(watch()).listing.since) == 1


@pytest.fixture
def agent_on_fake(serve, machine, fake):
    machine.create("h100*2")
    machine.add_slice("0", "1g.10gb", 0)
    fake.restart(A, kubelet.pod("ns", "sliced", main=dra("claim", "gpu-1-mig-1g10gb-19-0")))
    return lambda *args: serve("--kubelet-socket", fake.socket, *args)


def test_scrapes_never_ask_the_kubelet(agent_on_fake, fake):
    agent = agent_on_fake("--interval", "1h")
    agent.until(lambda scrape: len(owners(scrape)) == 2)
    fake.calls = 0
    for _ in range(200):
        assert agent.status("/metrics") == 200
    assert fake.calls < 50


def test_a_hanging_kubelet_costs_dra_owners_and_no_hardware_metric(agent_on_fake, fake, machine):
    agent = agent_on_fake()
    agent.until(lambda scrape: len(owners(scrape)) == 2)
    fake.delay = 100
    machine.load("1", 1)
    scrape = agent.until(lambda scrape: scrape.activity(gpu=1) == 1 and len(owners(scrape)) == 1)
    assert owners(scrape) == [("a", "1", "")]
    scrape = agent.until(lambda scrape: scrape.value("gpuwarden_source_up", source="kubelet") == 0)
    assert (owners(scrape), agent.status("/ready")) == ([("a", "1", "")], 200)
    fake.delay = 0
    agent.until(lambda scrape: len(owners(scrape)) == 2)
    assert "Traceback" not in agent.log


def test_a_kubelet_slower_than_the_interval_still_confirms(agent_on_fake, fake):
    fake.delay = 0.25
    agent = agent_on_fake("--interval", "200ms")
    agent.until(lambda scrape: len(owners(scrape)) == 2)
    calls = fake.calls
    wait_for(lambda: fake.calls > calls + 3)
    agent.until(lambda scrape: len(owners(scrape)) == 2)


def test_a_confirmation_that_misses_its_cycle_still_counts(agent_on_fake, fake):
    fake.delay = 0.9
    agent = agent_on_fake("--interval", "3s")
    agent.until(lambda scrape: scrape.value("gpuwarden_unresolved_claims", reason="slow_kubelet"))
    agent.until(lambda scrape: len(owners(scrape)) == 2)
    assert "confirms it too late" in agent.log


def test_a_kubelet_that_dies_during_a_call_is_survived(agent_on_fake, fake):
    agent = agent_on_fake()
    agent.until(lambda scrape: len(owners(scrape)) == 2)
    fake.delay, calls = 100, fake.calls
    wait_for(lambda: fake.calls > calls)
    fake.close()
    wait_for(lambda: "cannot connect" in agent.log)
    assert "kubelet again" not in agent.log
    fake.delay = 0
    fake.restart(B)
    agent.until(lambda scrape: owners(scrape) == [("b", "0", "")])
