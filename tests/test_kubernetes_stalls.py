"""Files that hang and tasks that fail, in the Kubernetes source and the device plugin."""

import asyncio
import contextlib
import json
import os
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuwarden.base import sockets
from gpuwarden.base.tasks import Tasks
from gpuwarden.base.threads import SerialIO
from gpuwarden.integrations.kubernetes import source
from gpuwarden.integrations.kubernetes.plugin import endpoint
from gpuwarden.integrations.kubernetes.plugin.plugin import DevicePlugin
from gpuwarden.integrations.kubernetes.pods import watch_pods
from rigs.agent import until
from rigs.api import FakeApi
from rigs.plugin_host import PluginHost
from rigs.scheduled import plugin
from rigs.settings import context_of, kubernetes_of, plugin_of

PODS = "/api/v1/pods"


class Stall:
    """While it is on, Python's file calls on paths with `word` in them hang."""

    def __init__(self, monkeypatch):
        self.word, self.on_the_loop = None, []
        self._over = threading.Event()
        for owner, name in ((os, "stat"), (os, "open"), (os, "unlink"), (Path, "open")):
            monkeypatch.setattr(owner, name, self._wrap(getattr(owner, name)))

    def end(self):
        self.word = None
        self._over.set()

    def _wrap(self, call):
        def wrapped(path, *args, **options):
            if self.word and self.word in str(path):
                if threading.current_thread() is threading.main_thread():
                    self.on_the_loop.append(path)
                else:
                    self._over.wait()
            return call(path, *args, **options)

        return wrapped


@pytest.fixture
def stall(monkeypatch):
    stall = Stall(monkeypatch)
    yield stall
    stall.end()
    assert stall.on_the_loop == []


@contextlib.asynccontextmanager
async def running_tasks():
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as scope, Tasks() as tasks:
            yield tasks
            scope.reschedule(0)
            await asyncio.Event().wait()


def problem(part):
    return "".join(each.problem for each in part.statuses())


@pytest.fixture
def kubernetes(scheduled, kubelet_pods, monkeypatch):
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.kubelet.PERIOD", 0.02)
    kubelet_pods.give("a", plugin("nvidia0"))
    scheduled.machine.create("t4")
    scheduled.start(kubelet_socket=kubelet_pods.socket)
    return kubernetes_of(scheduled.settings)


def test_a_socket_that_cannot_be_examined_takes_the_source_down(kubernetes, stall, monkeypatch):
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.pod_resources.TIMEOUT", 0.5)

    async def scenario():
        async with running_tasks() as tasks:
            found = source.KubernetesSource(kubernetes, context_of(tasks))
            stall.word = "k.sock"
            await found.confirm(0, 0)
            await until(lambda: "k.sock hangs" in problem(found) or stall.on_the_loop)
            stall.end()
            await until(lambda: found.state().kubelet_up)

    asyncio.run(scenario())


def test_a_search_that_hangs_does_not_mean_that_there_is_no_kubelet(kubernetes, stall, monkeypatch):
    monkeypatch.setattr(source, "SEARCH_TIMEOUT", 0.1, raising=False)
    settings = replace(kubernetes, socket_is_configured=False)

    async def scenario():
        async with running_tasks() as tasks:
            found = source.KubernetesSource(settings, context_of(tasks))
            stall.word = "k.sock"
            await found.confirm(0, 0)
            return problem(found), found.state().kubelet_up

    text, is_up = asyncio.run(scenario())
    assert ("k.sock hangs" in text, is_up) == (True, False)


def test_the_kubelet_is_down_while_its_task_is_and_then_asked_again(kubernetes):
    faults = [ZeroDivisionError()]

    def changed():
        if faults:
            raise faults.pop()

    async def scenario():
        async with running_tasks() as tasks:
            found, states = source.KubernetesSource(kubernetes, context_of(tasks, changed)), []
            tasks.changed = lambda: states.append(found.state().kubelet_up)
            await found.confirm(time.monotonic(), 0)
            await until(lambda: states and found.state().kubelet_up)
            return states

    assert asyncio.run(scenario()) == [False]


def test_a_token_is_read_off_the_loop_and_again_once_it_is_refused(tmp_path, stall, monkeypatch):
    monkeypatch.setattr("gpuwarden.integrations.kubernetes.credentials._files", SerialIO(0.5))
    api, states = FakeApi(tmp_path, monkeypatch), []
    watch = watch_pods("node1", [], lambda: states.append(watch.status().problem))
    (token := tmp_path / "bearer").write_text("first\n")

    async def scenario():
        api.list(PODS)
        async with api.running(partial(watch.run, api.kubeconfig)):
            config = json.loads(api.kubeconfig.read_text())
            config["users"][0]["user"] = {"tokenFile": str(token)}
            api.kubeconfig.write_text(json.dumps(config))
            stall.word = "bearer"
            assert "the token hangs" in (await until(lambda: states))[0]
            stall.end()
            await until(lambda: watch.status().up and "watch" in api.queries[-1])
            states.clear()
            api.queries.clear()
            api.token = "second"
            token.write_text("second")
            api.events.put_nowait(None)
            await until(lambda: len(api.queries) == 2)
            assert (states, ["watch" in each for each in api.queries]) == ([], [True, True])

    asyncio.run(scenario())


@pytest.mark.parametrize("word", ["numa_node", "gpuwarden-gpu.sock", "kubelet.sock"])
def test_the_plugin_outlasts_files_that_hang(node, stall, monkeypatch, word):
    monkeypatch.setattr(endpoint, "FILE_TIMEOUT", 0.3, raising=False)
    monkeypatch.setattr(endpoint, "CHECK_PERIOD", 0.02)
    node.machine.create("t4")

    async def scenario(host):
        async with host.running(), running_tasks() as tasks:
            offered = DevicePlugin(plugin_of(node.settings), context_of(tasks))
            devices = node.sample().inventory.devices
            stall.word = word
            offered.devices_changed(devices)
            if word != "numa_node":
                await until(lambda: "hangs" in problem(offered) or stall.on_the_loop)
                stall.end()
            await until(lambda: host.usable() and not problem(offered))

    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's address
        node.start(device_plugin=True, device_plugin_dir=folder)
        asyncio.run(scenario(PluginHost(Path(folder))))


@contextlib.contextmanager
def no_threads(monkeypatch):
    """Yields the threads that could not start."""
    refused = []

    def refuse(thread):
        refused.append(thread)
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        yield refused


@pytest.mark.parametrize("is_configured", [False, True])
def test_the_kubelet_is_down_while_no_thread_can_start(kubernetes, monkeypatch, is_configured):
    settings = replace(kubernetes, socket_is_configured=is_configured)

    async def scenario():
        async with running_tasks() as tasks:
            found = source.KubernetesSource(settings, context_of(tasks))
            with no_threads(monkeypatch):
                await found.confirm(0, 0)
                text = await until(lambda: problem(found))
                assert not found.state().kubelet_up
            await found.confirm(0, 0)
            await until(lambda: found.state().kubelet_up)
            return text

    assert "no thread can be started; check the agent's limits" in asyncio.run(scenario())


@pytest.mark.parametrize("fault", ["no thread", "stall"])
def test_a_registered_plugin_keeps_serving_while_it_cannot_look_at_its_socket(
    node, stall, monkeypatch, fault
):
    monkeypatch.setattr(endpoint, "FILE_TIMEOUT", 0.3)
    monkeypatch.setattr(endpoint, "CHECK_PERIOD", 0.02)
    node.machine.create("t4")

    async def scenario(host, folder):
        async with host.running(), running_tasks() as tasks:
            offered = DevicePlugin(plugin_of(node.settings), context_of(tasks))
            offered.devices_changed(node.sample().inventory.devices)
            await until(lambda: host.usable() and not problem(offered))
            before = sockets.identity(folder / "gpuwarden-gpu.sock")
            with no_threads(monkeypatch) if fault == "no thread" else contextlib.nullcontext():
                stall.word = "gpuwarden-gpu.sock" if fault == "stall" else None
                await until(lambda: problem(offered))
            stall.end()
            await until(lambda: host.usable() and not problem(offered))
            return sockets.identity(folder / "gpuwarden-gpu.sock") == before

    with tempfile.TemporaryDirectory() as folder:
        node.start(device_plugin=True, device_plugin_dir=folder)
        assert asyncio.run(scenario(PluginHost(Path(folder)), Path(folder)))
